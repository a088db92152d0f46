"""What all of a verl run's processes agree on."""

from dataclasses import dataclass
from typing import Any, Self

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
    policy: str = "verl"


@dataclass(frozen=True)
class Run:
    url: str | None
    policy: str
    name: str
    """Goes with each push, so that two runs on one policy notice each other."""

    @classmethod
    def of(cls, config: Any) -> Self:
        custom, context = parse(_Custom, dict(config.custom or {})), ray.get_runtime_context()
        name = f"{context.gcs_address}/{context.get_job_id()}"
        return cls(custom.url, check_name(custom.policy), name)

    def connect(self) -> AsyncClient:
        return AsyncClient(self.url, retry_seconds=_RETRY_SECONDS)
