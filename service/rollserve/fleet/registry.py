"""The registry as a named actor."""

from operator import attrgetter
from typing import Any, cast

import ray

from rollserve import logs
from rollserve.fleet.links import RegistryLink
from rollserve.registry.registry import Registry
from rollserve.settings import Settings

# Every replica and ingress keeps a long poll open.
_CONCURRENT_CALLS = 100_000


class RegistryActor(Registry):
    def __init__(self, settings: Settings) -> None:
        logs.start(settings, "registry")
        super().__init__(settings)
        logs.tell("ready")

    async def call(self, path: str, *given: Any) -> Any:
        """Ray knows only an actor's own methods. `path` may name one of a part."""
        return await attrgetter(path)(self)(*given)


def connect(settings: Settings, actor_class: type[RegistryActor] = RegistryActor) -> Registry:
    """Finds the cluster's registry, or starts it. Tests bring their own class."""
    actor = (
        ray.remote(actor_class)
        .options(
            name="registry",
            namespace="rollserve",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources={"node:__internal_head__": 0.001},
            max_restarts=-1,
            enable_task_events=False,  # The head would keep a record of each call.
            max_task_retries=-1,
            max_concurrency=_CONCURRENT_CALLS,
        )
        .remote(settings)
    )
    return cast(Registry, RegistryLink(actor))
