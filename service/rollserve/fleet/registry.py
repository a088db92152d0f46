"""The registry as a named actor, passing weights on through Ray's object store."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import ray

from rollserve.fleet.links import RegistryLink
from rollserve.settings import Settings
from rollserve.store.registry import Registry

# Every replica and ingress keeps a long poll open, and every rollout makes two calls.
_CONCURRENT_CALLS = 100_000


def _share(parts: Sequence[Any]) -> list[Any]:
    # Replicas read arrays in place, and would get a copy of bytes.
    return [ray.put(np.frombuffer(part, np.uint8)) for part in parts]


def connect(settings: Settings) -> Registry:
    """Finds the cluster's registry, or starts it."""
    actor = (
        ray.remote(Registry)
        .options(
            name="registry",
            namespace="rollserve",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources={"node:__internal_head__": 0.001},
            max_restarts=-1,
            max_task_retries=-1,
            max_concurrency=_CONCURRENT_CALLS,
        )
        .remote(settings, _share)
    )
    return cast(Registry, RegistryLink(actor))
