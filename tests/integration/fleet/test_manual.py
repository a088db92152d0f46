"""Each example of the manual, run as it stands, but for its address, keys, policy and sizes."""

import asyncio
import os
import re
from types import SimpleNamespace

import anthropic
import openai
import pytest
from peft import get_peft_model_state_dict

import rollserve
from rollserve import keys
from tests.support.manual import python_examples, run_example
from tests.support.models import with_adapter

EXAMPLES = python_examples(on_service=True)


def ask(url, key):
    with openai.OpenAI(base_url=url, api_key=key) as api:
        api.responses.create(model="any", input="Hello")


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, service, client, base, name, tmp_path):
    (model := with_adapter(base, seed=1)).save_pretrained(tmp_path)
    code, chat, steps = EXAMPLES[example], [{"role": "user", "content": "Hello"}], []
    for shown, own in {
        r'"(math|agent|teacher)(@7)?"': f'"{name}"',
        r"http://(HOST|127\.0\.0\.1):8000": service.url,
        r"\b(api|admin)_key=\.\.\.": r"\1_key=KEY",
        r"\bn=8\b": "n=2",
        "max_tokens=512": "max_tokens=16",
        "path/to/adapter": str(tmp_path),
    }.items():
        code = re.sub(shown, own, code)
    names = {
        "rollserve": rollserve,
        "openai": openai,
        "anthropic": anthropic,
        "url": service.url,
        "client": rollserve.AsyncClient(service.url) if "await" in code else client,
        "version": client.push(name, model),
        "peft_model": model,
        "state_dict": get_peft_model_state_dict(model),
        "lora_config": model.peft_config["default"],
        "prompts": ["2+2=", "3+3="],
        "token_ids": [5, 6],
        "tools": [{"type": "function", "function": {"name": "times", "parameters": {}}}],
        "teaches": bool,
        "os": os,
        "subprocess": SimpleNamespace(
            run=lambda _, env: ask(env["OPENAI_BASE_URL"], env["OPENAI_API_KEY"])
        ),
        "run_agent": lambda url, key, _: asyncio.to_thread(ask, url, key),
        "task": "2+2=",
        "run_tests": lambda: 1,
        "step": lambda groups: steps.append(groups) or model,
    }
    names |= dict.fromkeys(["chat", "messages"], chat)
    names |= dict.fromkeys(["KEY", "ROLLSERVE_API_KEY"], keys.find("admin_key"))
    before = service.generated()
    run_example(code, names)
    service.wait_until_idle()
    assert service.generated() > before or len(names["scores"]) == 3
    assert steps or "step(groups)" not in code
