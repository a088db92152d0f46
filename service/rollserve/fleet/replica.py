"""The Serve deployment that wraps one engine."""

import asyncio
import gc
import importlib
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from rollserve.checkpoint import locate
from rollserve.core.jobs import Chunk, GroupJob
from rollserve.core.policies import VersionId
from rollserve.core.status import ReplicaStatus
from rollserve.core.tasks import spawn
from rollserve.errors import ReplicaLostError, RollserveError, UnavailableError
from rollserve.fleet import registry
from rollserve.fleet.links import own_errors
from rollserve.settings import Settings

if TYPE_CHECKING:
    from rollserve.engine.engine import Engine

_PULSE_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._registry = registry.connect(settings)
        self._engine: Engine | None = None
        self._status = ReplicaStatus(
            id=context.replica_id.unique_id,
            state="starting",
            node=ray.util.get_node_ip_address(),
            pid=os.getpid(),
        )
        following = spawn(self._follow_registry())
        try:
            self._engine = await self._start_engine(
                settings, context.rank.rank if context.rank else 0
            )
        except Exception as error:
            following.cancel()
            kind = "" if isinstance(error, RollserveError) else f"{type(error).__name__}: "
            self._status.state, self._status.error = "failed", f"{kind}{error}"
            await self._registry.report(self._status)
            raise
        self._status.state = "ready"
        spawn(_exit_when_dead(self._engine))
        # Keeps full collections from walking everything that the imports built.
        gc.freeze()

    async def generate(self, job: GroupJob) -> AsyncGenerator[list[Chunk]]:
        assert self._engine is not None
        async with aclosing(self._engine.generate(job)) as replies:
            async for chunks in replies:
                yield chunks

    def __del__(self) -> None:
        if self._engine is not None:
            self._engine.stop()

    async def _start_engine(self, settings: Settings, rank: int) -> "Engine":
        checkpoint = await asyncio.to_thread(locate, settings, await self._registry.identity())
        # Only replicas pay for importing vLLM, and they go on reporting meanwhile.
        await asyncio.to_thread(importlib.import_module, "rollserve.engine.engine")
        from rollserve.engine.engine import Engine

        engine = await Engine.start(settings, checkpoint, rank, self._fetch)
        await self._registry.record_model(engine.record)
        return engine

    async def _fetch(self, version: VersionId) -> tuple[dict[str, Any], list[Any]]:
        config, handles = await self._registry.fetch(version)
        # They are lost with the registry that made them. The next try gets new ones.
        with own_errors(ReplicaLostError(f"the weights of {version} were lost on their way")):
            return config, list(await asyncio.gather(*handles))

    async def _follow_registry(self) -> None:
        """Reports this replica's state, and loads new versions ahead of need."""
        known: list[VersionId] = []
        while True:
            try:
                if self._engine is None:
                    await self._registry.report(self._status)
                    await asyncio.sleep(_PULSE_SECONDS)
                else:
                    known = await self._prefetch(self._engine, known)
            except UnavailableError:
                await asyncio.sleep(_PULSE_SECONDS)

    async def _prefetch(self, engine: "Engine", known: list[VersionId]) -> list[VersionId]:
        self._status.running_samples = engine.running_samples
        self._status.generated_tokens = engine.generated_tokens
        self._status.loaded_versions = [str(version) for version in engine.slots.loaded()]
        newest = await self._registry.poll_newest(self._status, known)
        for version in newest[::-1][: engine.record.card.max_loras]:
            if version not in known:
                engine.slots.prefetch(version)
        return newest


async def _exit_when_dead(engine: "Engine") -> None:
    """Serve stops routing to a crashed replica at once, but to an unhealthy one only later."""
    while not engine.dead:  # noqa: ASYNC110
        await asyncio.sleep(_PULSE_SECONDS)
    _log.error("the engine died, so this replica exits and Serve replaces it")
    os._exit(1)
