"""NeMo Gym's own vLLM model server, driven in-process for three turns and an overflow."""

import json
import sys
from unittest.mock import MagicMock

import nemo_gym.server_utils
from fastapi.testclient import TestClient
from nemo_gym.server_utils import ServerClient
from responses_api_models.vllm_model.app import VLLMModel, VLLMModelConfig

url, key, model = sys.argv[1:]
nemo_gym.server_utils.get_global_config_dict = lambda **_: {}
config = VLLMModelConfig(
    host="127.0.0.1",
    port=1,
    entrypoint="",
    name="",
    base_url=f"{url}/v1",
    api_key=key,
    model=model,
    return_token_id_information=True,
    uses_reasoning_parser=False,
)
server = VLLMModel(config=config, server_client=MagicMock(spec=ServerClient, global_config_dict={}))

with TestClient(server.setup_webserver()) as gym:

    def ask(messages):
        reply = gym.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 12})
        return reply.raise_for_status().json()["choices"][0]

    messages, turns = [], []
    for turn in range(3):
        messages.append({"role": "user", "content": f"UpdatePlan {turn}"})
        turns.append(ask(messages)["message"])
        messages.append({name: value for name, value in turns[-1].items() if value is not None})
    overflow = ask([{"role": "user", "content": " 1" * 2000}])
print(json.dumps({"turns": turns, "overflow": overflow["finish_reason"]}))
