"""The README's examples, in a new environment outside the clone."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from rollserve import keys
from tests.support import wheel
from tests.support.manual import python_examples

pytestmark = pytest.mark.long

SCRIPT = """
import sys
import rollserve
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

def rewards(completion_ids, **_):
    return [sum(each) / 1000 for each in completion_ids]

prompts = Dataset.from_dict({{"prompt": ["The fox"]}})
on_cpu = GRPOConfig(use_cpu=True, bf16=False, max_completion_length=6, learning_rate=0.01)
for run in ("first", "second"):
    base = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    model = peft_model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    exec({trl!r})
    model.save_pretrained(run)
exec({sdk!r})
assert len(batch.input_ids) == 8
"""


@pytest.mark.parametrize("source", [wheel.build_wheel, wheel.git_url])
def test_two_trl_runs_and_the_sdk_example(service, model_folder, tmp_path, source):
    uv, python = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "venv/bin/python"
    wanted = [
        f"rollserve[trl] @ {source(tmp_path / 'source')}",
        f"torch=={torch.__version__.partition('+')[0]}",
    ]
    subprocess.run([*uv, "venv", "--python", sys.executable, python.parents[1]], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, *wanted], check=True, cwd=tmp_path)
    trl = python_examples(on_service=False)["README.md-0"]
    sdk = python_examples(on_service=True)["README.md-1"].replace("=512", "=16")
    script = SCRIPT.format(
        trl=trl.replace("train_dataset=", "on_cpu, train_dataset="),
        sdk=sdk.replace("http://127.0.0.1:8000", service.url),
    )
    variables = {"ROLLSERVE_URL": service.url, "ROLLSERVE_ADMIN_KEY": keys.find("admin_key")}
    with service.client() as client:
        before = {each.name for each in client.policies()} | {"math"}
        command = [python, "-c", script, model_folder]
        subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | variables)
        made = [each for each in client.policies() if each.name not in before]
        made.sort(key=lambda each: each.versions[-1].created_at)
        for run, policy in zip(("first", "second"), made, strict=True):
            client.pull(policy.name, tmp_path / "pulled")
            torch.testing.assert_close(
                *(
                    load_file(tmp_path / each / "adapter_model.safetensors")
                    for each in ("pulled", run)
                )
            )
