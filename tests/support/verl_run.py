"""verl's real manager, client and plug-in loading, around a trainer that is only a name."""

import os
from pathlib import Path
from types import SimpleNamespace

import verl
from hydra import compose, initialize_config_dir
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.llm_server import LLMServerManager


def configure(url, model, *overrides):
    given = [
        "rollout.name=rollserve",
        "rollout.tensor_model_parallel_size=1",
        f"model.path={model}",
    ]
    given = [f"actor_rollout_ref.{each}" for each in (*given, *overrides)]
    with initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer/config"), version_base=None
    ):
        return compose("ppo_trainer", [*given, f"+actor_rollout_ref.rollout.custom.url='{url}'"])


async def start_manager(config, gpus=1):
    workers = SimpleNamespace(world_size=gpus, workers=[None] * gpus)
    return await LLMServerManager.create(config, workers)


def make_pusher(config, rank=0):
    os.environ["RANK"] = str(rank)
    return get_rollout_class("rollserve")(config.actor_rollout_ref.rollout, None, None)
