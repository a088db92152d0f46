"""verl's own machinery on a tiny model, and loops that must really learn on a small one."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import pytest

from rollserve import keys
from rollserve.fleet.local import private_environment
from tests.support.service import Service

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_verl_samples_from_what_it_pushed(mode, base, model_folder, tmp_path, run_in):
    flags = ["--full-weights"] * (mode == "full")
    with (
        Service(model_folder, tmp_path / "store", *flags) as service,
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,
    ):
        url = service.wait_until_ready().url
        variables = os.environ | private_environment(Path(folder)) | {"PYTHONPATH": str(ROOT)}
        variables["ROLLSERVE_ADMIN_KEY"] = keys.find("admin_key")
        run_in("verl", ROOT / "tests/clients/run_verl.py", url, model_folder, mode, env=variables)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(SMALL, allow_patterns=["*.json", "*.safetensors"])
    flags = ["--max-model-len", 256, "--max-lora-rank", 8, "--max-loras", 2]
    with Service(folder, tmp_path_factory.mktemp("small") / "store", *flags) as started:
        yield started.wait_until_ready()


@pytest.mark.parametrize("example", ["trl_grpo.py", "async_grpo.py"])
def test_an_example_learns(small, example):
    variables = os.environ | {"ROLLSERVE_URL": small.url}
    command = [sys.executable, ROOT / "examples" / example]
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    rewards = list(map(float, re.findall(r"\breward'?:? '?([0-9.e-]+)", output.stdout)))
    print(example, rewards)
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2
