"""Scores, and weights on their way back."""

import json
import subprocess

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load

import rollserve
from rollserve.proto.convert import from_message
from tests.support.models import (
    CONTEXT,
    TOLERANCE,
    VOCAB,
    assert_exact,
    assert_scored,
    logits_for,
    with_adapter,
)
from tests.support.service import COMMAND

FULL = [3 + at * 7 % 400 for at in range(CONTEXT)]


def test_scores_fill_the_context_at_a_temperature(each_client, base, name):
    version = each_client.push(name, model := with_adapter(base, seed=1))
    sequences = [FULL, {"id": "one", "token_ids": [7]}, [7, 8], [*FULL, 1]]
    *scores, over = each_client.score(sequences, policy=name, temperature=0.7, logprobs=128)
    assert [(each.id, each.version) for each in scores] == [(None, 1), ("one", 1), (None, version)]
    for score in scores:
        assert_scored(model, score.token_ids, score.logprobs, 0.7)
    wanted = (logits_for(model, FULL[:1], FULL[1:])[-1] / 0.7).log_softmax(-1).topk(128)
    last = scores[0].top_logprobs[-1]
    assert last.token_ids[:5] == wanted.indices[:5].tolist()
    assert torch.allclose(torch.tensor(last.logprobs), wanted.values, atol=TOLERANCE)
    assert (scores[0].token_ids, over.error.code) == (FULL, "context_length")


def test_scoring_draws_nothing_and_leaves_rollouts_beside_it_alone(service, client, base, pool):
    def drawn():
        return sum(each.generated_tokens for each in service.wait_until_idle().replicas)

    before = drawn()
    options = {"max_tokens": 40, "ignore_eos": True, "prompt_logprobs": 0, "temperature": 0.5}
    running = pool.submit(client.rollout, [[5, 6, 7]] * 4, **options)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for score in client.score([chat, "The quick"] * 4, temperature=2):
        assert_scored(base, score.token_ids, score.logprobs, 2)
    for group in running.result():
        assert_scored(base, group.prompt_token_ids, group.prompt_logprobs)
    assert drawn() == before + 160


def test_the_route_and_the_rpc_for_scores(service, http, base):
    body = {"sequences": [[5, 6, 7], "a dog", [VOCAB]], "temperature": 0.5, "logprobs": 1}
    *scores, bad = http.post("/v1/scores", json=body).json()["scores"]
    with service.client("grpc") as client:
        asked = {"sequences": [{"token_ids": [5, 6, 7]}], "temperature": 0.5}

        async def over_grpc():
            return await client._client._transport._start("Score", asked, None, False)

        scores += from_message(client._run(over_grpc()))["scores"]
    for score in scores:
        assert_scored(base, score["token_ids"], score["logprobs"], 0.5)
    assert (len(scores), bad["error"]["code"]) == (3, "bad_request")
    for wrong in ({"logprobs": 129}, {"temperature": 0}, {"sequences": [{"text": "a", "n": 2}]}):
        assert http.post("/v1/scores", json=body | wrong).status_code == 400


def test_a_pulled_adapter_loads_however_it_was_pushed(each_client, base, name, tmp_path):
    model = with_adapter(base, seed=2, target_modules=["q_proj", "up_proj"])
    wrapped = {f"module.{key}": each for key, each in model.state_dict().items() if "lora_" in key}
    each_client.push(name, wrapped, {"r": 8, "lora_alpha": 16}, metadata={"step": 3})
    each_client.push(name, other := with_adapter(base, seed=3, rank_pattern={"q_proj": 2}))
    for reference, wanted in ((f"{name}@1", model), (name, other)):
        found = each_client.pull(reference, tmp_path / "out")
        loaded = PeftModel.from_pretrained(with_adapter(base, 0).unload(), tmp_path / "out")
        assert torch.equal(logits_for(loaded, [5], FULL[:9]), logits_for(wanted, [5], FULL[:9]))
        assert found.metadata == ({"step": 3} if wanted is model else {})
    with pytest.raises(rollserve.NotFoundError):
        each_client.pull(f"{name}@3", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_the_route_gives_the_file_and_the_command_a_folder(
    service, client, http, base, name, tmp_path
):
    client.push(name, model := with_adapter(base, seed=2))
    reply = http.get(f"/admin/policies/{name}/versions/1/weights")
    tensors = load(reply.content)
    wanted = get_peft_model_state_dict(model)
    assert all(
        torch.equal(each, wanted[key.replace(".default", "")]) for key, each in tensors.items()
    )
    assert http.get(f"/admin/policies/{name}/versions/1/weights?part=1").status_code == 400
    output = subprocess.check_output(
        [COMMAND, "pull", name, tmp_path, "--url", service.url, "--json"]
    )
    assert json.loads(output)["version"] == 1
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_a_rollback_to_the_base(each_client, base, name, tmp_path):
    each_client.push(name, with_adapter(base, seed=2))
    assert each_client.rollback(name, 0) == 2
    assert_exact(base, each_client.rollout([[5, 6]], policy=name, max_tokens=4), 2)
    assert each_client.pull(name, tmp_path).rollback_of == 0
    loaded = PeftModel.from_pretrained(with_adapter(base, 0).unload(), tmp_path)
    assert torch.equal(logits_for(loaded, [5], [6, 7]), logits_for(base, [5], [6, 7]))
