"""What verl takes for one of its own engines. It starts an actor that calls the service."""

from typing import Any

import ray
from verl.workers.rollout.replica import RolloutReplica

from rollserve.core.status import Status
from rollserve.errors import BadRequestError
from rollserve.integrations.verl.run import find_run, start_keeper
from rollserve.integrations.verl.server import Server

# Calls only wait here. The service does the queueing.
_CONCURRENT_CALLS = 100_000


class Replica(RolloutReplica):
    def __init__(self, replica_rank: int, config: Any, *given: Any, **named: Any) -> None:
        super().__init__(replica_rank, config, *given, **named)
        # Only here is the rollout's config still a node of verl's whole one.
        trainer = config._get_root().get("trainer") if hasattr(config, "_get_root") else None
        self._keeper = start_keeper(self.config.custom, trainer)

    async def launch_servers(self) -> None:
        run = await find_run()
        async with run.connect() as client:
            status = await client.status()
        if problem := _find_problem(self.config, self.model_config, status):
            raise BadRequestError(f"rollserve cannot serve this run: {problem}")
        actor = ray.remote(Server).options(num_cpus=0, max_concurrency=_CONCURRENT_CALLS)
        self._server_handle = actor.remote(run, self.config)
        self.servers = [self._server_handle]
        self._server_address = f"rollserve-{self.replica_rank}{self.name_suffix}"

    async def init_standalone(self, *_: Any) -> None:
        raise BadRequestError(
            "rollserve serves the actor's rollouts, with trainer_mode sync or colocate_async. "
            "separate_async, reward models and teachers need another rollout.name."
        )

    init_colocated = init_standalone


def _find_problem(config: Any, model: Any, status: Status) -> str | None:
    lora = model.get("lora") or {}
    rank = 0 if lora.get("merge") else lora.get("rank") or model.get("lora_rank") or 0
    length, limits = config.prompt_length + config.response_length, status.limits
    problems = {
        "it sends weights by itself, so checkpoint_engine.backend must be naive, which rules out "
        "separate_async": config.checkpoint_engine.backend != "naive",
        "full_determinism needs an engine to itself": config.full_determinism,
        "verl's MTP drafts are not served": config.mtp
        and config.mtp.enable_rollout
        and config.mtp.enable,
        "it trains all weights, so start the service with --full-weights": not rank
        and not status.full_weights,
        "it trains LoRA, so start the service without --full-weights": rank and status.full_weights,
        f"its LoRA rank of {rank} is above the service's max_lora_rank": limits
        and rank > limits.max_lora_rank,
        f"its {length} tokens of prompt and response are above the service's max_model_len": limits
        and length > limits.max_model_len,
    }
    return next((problem for problem, found in problems.items() if found), None)
