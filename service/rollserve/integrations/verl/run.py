"""What all of a verl run's processes agree on. The trainer decides it, and its workers ask."""

import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from rollserve.client.asynchronous import AsyncClient
from rollserve.core.policies import check_name
from rollserve.core.schema import Input, parse

# Long enough for the service's head to restart.
_RETRY_SECONDS = 600


class _Custom(Input):
    """verl's `rollout.custom`, which may hold others' settings too."""

    model_config = {"extra": "ignore"}

    url: str | None = None
    policy: str | None = None
    check_base: bool = True


@dataclass(frozen=True)
class Run:
    url: str | None
    policy: str
    check_base: bool
    name: str
    """Goes with each push, so that two runs on one policy notice each other."""

    def connect(self) -> AsyncClient:
        return AsyncClient(self.url, retry_seconds=_RETRY_SECONDS)


def new_run(custom: Any, trainer: Any) -> Run:
    """A made policy is noted beside the checkpoints, so a resumed run has the same."""
    given, name = parse(_Custom, dict(custom or {})), uuid.uuid4().hex
    policy = given.policy or f"verl-{name[:8]}"
    if given.policy is None and trainer is not None:
        note = Path(trainer["default_local_dir"], "rollserve-policy")
        resumes = note.with_name("latest_checkpointed_iteration.txt").exists()
        if resumes and trainer["resume_mode"] != "disable" and note.exists():
            policy = note.read_text().strip()
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(policy + "\n")
    print(f"rollserve: this run's policy is {policy}", file=sys.stderr)
    return Run(given.url, check_name(policy), given.check_base, name)


class _Keeper:
    def __init__(self, run: Run) -> None:
        self._run = run

    def run(self) -> Run:
        return self._run


def start_keeper(custom: Any, trainer: Any) -> Any:
    """The job's one actor that knows its run. It lives while its handle does."""
    try:
        return ray.get_actor(_keeper_name())
    except ValueError:
        keeper = ray.remote(_Keeper).options(name=_keeper_name(), num_cpus=0)
        return keeper.remote(new_run(custom, trainer))


async def find_run() -> Run:
    run: Run = await ray.get_actor(_keeper_name()).run.remote()
    return run


def _keeper_name() -> str:
    return f"rollserve-run-{ray.get_runtime_context().get_job_id()}"
