"""verl's own machinery on a tiny model, and loops that must really learn on a small one."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import pytest
import torch

from rollserve import keys
from rollserve.fleet.local import private_environment
from rollserve.settings import Settings
from rollserve.weights.checkpoint import locate
from tests.support.kernels import ON_GPU
from tests.support.service import Service

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["lora", "full"])
def for_verl(request, base, model_folder, tmp_path):
    """A service's URL, what it is trained with, and the variables of verl's processes."""
    flags = ["--full-weights"] * (request.param == "full")
    if ON_GPU:
        arguments = {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.05}
        flags += ["--dtype", "bfloat16", "--engine-args", json.dumps(arguments)]
    with (
        Service(model_folder, tmp_path / "store", *flags) as service,
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,
    ):
        url = service.wait_until_ready().url
        variables = private_environment(Path(folder))
        variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        yield url, request.param, variables | {"ROLLSERVE_ADMIN_KEY": keys.find("admin_key")}


def test_verl_samples_from_what_it_pushed(for_verl, model_folder, run_in):
    url, mode, variables = for_verl
    run_in("verl", ROOT / "tests/clients/run_verl.py", url, model_folder, mode, env=variables)


@pytest.mark.skipif(not ON_GPU, reason="verl trains only on a GPU")
def test_verls_trainer_sees_no_gap_until_pushes_are_withheld(
    for_verl, model_folder, tmp_path, run_in
):
    url, mode, variables = for_verl
    row = {"data_source": "letters", "reward_model": {"ground_truth": ""}}
    rows = [row | {"prompt": [{"role": "user", "content": f"Say {at}"}]} for at in range(64)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = f"""
        algorithm.adv_estimator=grpo data.train_files={data} data.val_files={data}
        data.train_batch_size=8 data.max_prompt_length=32 data.max_response_length=64
        data.dataloader_num_workers=0 reward.num_workers=1
        reward.custom_reward_function.path=pkg://tests.clients.verl_task
        @model.path={model_folder} @model.lora_rank={8 * (mode == "lora")}
        @model.external_lib=tests.clients.verl_task @model.use_remove_padding=False
        +@model.override_config.attn_implementation=sdpa
        @actor.optim.lr={1e-2 if mode == "lora" else 1e-3} @actor.use_torch_compile=False
        @actor.fsdp_config.use_torch_compile=False
        @actor.ppo_mini_batch_size=8 @actor.ppo_micro_batch_size_per_gpu=32
        @rollout.name=rollserve +@rollout.custom.url='{url}' @rollout.n=8
        @rollout.tensor_model_parallel_size=1 @rollout.agent.num_workers=1
        @rollout.log_prob_micro_batch_size_per_gpu=32
        transfer_queue.backend.SimpleStorage.num_data_storage_units=1
        trainer.n_gpus_per_node=1 trainer.total_training_steps=8 trainer.val_before_train=False
        trainer.logger=[file] ray_kwargs.ray_init.num_cpus=8
        +ray_kwargs.ray_init.address=local +ray_kwargs.ray_init.include_dashboard=False
    """.replace("@", "actor_rollout_ref.")
    variables["VERL_FILE_LOGGER_PATH"] = str(log := tmp_path / "metrics.jsonl")
    run_in("verl", "-m", "verl.trainer.main_ppo", *settings.split(), env=variables)
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    gaps = [each["training/rollout_probs_diff_mean"] for each in steps]
    print(mode, "gaps", gaps, "rewards", [each["critic/score/mean"] for each in steps])
    pushed, withheld = gaps[:5], gaps[5:]
    assert len(withheld) == 3
    assert max(pushed) < torch.finfo(torch.bfloat16).eps
    assert min(withheld) > 5 * max(pushed)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = locate(Settings(model=SMALL), None).folder
    flags = ["--max-model-len", 256, "--max-lora-rank", 8, "--max-loras", 2]
    with Service(folder, tmp_path_factory.mktemp("small") / "store", *flags) as started:
        yield started.wait_until_ready()


@pytest.mark.parametrize("example", ["trl_grpo.py", "async_grpo.py", "train_agent.py"])
def test_an_example_learns(small, example):
    variables = os.environ | {"ROLLSERVE_URL": small.url}
    command = [sys.executable, ROOT / "examples" / example]
    output = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True)
    rewards = list(map(float, re.findall(r"\breward'?:? '?([0-9.e-]+)", output.stdout)))
    print(example, rewards)
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2
