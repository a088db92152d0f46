"""Where a replica reads weights: in the store if it can reach that, and else from its peers."""

import asyncio
import threading
from contextlib import suppress
from typing import Any, Self

from cachetools import TTLCache, cached

from rollserve import logs
from rollserve.core import limits
from rollserve.core.data_port import Access, DataPort, NoAnswerError
from rollserve.core.policies import VersionId
from rollserve.errors import NotFoundError, RollserveError
from rollserve.registry.objects import RemoteBucket, open_bucket
from rollserve.registry.registry import Registry
from rollserve.store.weights import Objects, Reader

# Replicas fetch a version at about the same time. One that is further behind costs another copy.
_KEPT_BYTES, _KEPT_SECONDS = 512 * limits.MIB, 60
_PARENT_SECONDS = 5


class Source:
    def __init__(self, registry: Registry, objects: Objects) -> None:
        self.port = objects.port if isinstance(objects, Peers) else None
        """Where other replicas may read from this one."""
        self._registry = registry
        self._objects = objects

    @classmethod
    async def open(cls, registry: Registry, replica: str, node: str) -> Self:
        bucket = await open_bucket(registry)
        is_remote = isinstance(bucket, RemoteBucket)
        return cls(registry, Peers(registry, replica, node) if is_remote else bucket)

    async def reader(self, version: VersionId) -> Reader:
        return (await self._open(version))[1]

    async def fetch(self, version: VersionId) -> tuple[dict[str, Any], list[Any]]:
        """An adapter's config and parts."""
        try:
            config, reader = await self._open(version)
            return config, await asyncio.to_thread(list, reader.parts())
        except RollserveError as error:
            logs.warn("weights cannot be read", **version._asdict(), error=error)
            raise

    async def _open(self, version: VersionId) -> tuple[dict[str, Any], Reader]:
        found = await self._registry.catalog.manifest(version)
        assert found.weights is not None
        return found.config, await asyncio.to_thread(Reader, self._objects, version, found.weights)


class Peers:
    """Reads the store's objects from its parent, and keeps them a while for its two children."""

    def __init__(self, registry: Registry, replica: str, node: str) -> None:
        self._registry = registry
        self._replica = replica
        self._root = RemoteBucket(registry)
        kept = TTLCache[Any, bytes](_KEPT_BYTES, _KEPT_SECONDS, getsizeof=len)
        self._read = cached(kept, condition=threading.Condition())(self._pull)
        found = TTLCache[Any, Access | None](1, _PARENT_SECONDS)
        self._parent = cached(found, condition=threading.Condition())(self._find_parent)
        self.port = DataPort(node, [0], self._serve).access(node, "weights")

    def read_range(self, key: str, start: int, size: int) -> Any:
        with suppress(NotFoundError):
            return self._read(key, start, size)
        return None

    def _serve(self, _scope: str, name: str, _body: Any) -> bytes:
        start, size, key = name.split("/", 2)
        return self._read(key, int(start), int(size))

    def _pull(self, key: str, start: int, size: int) -> bytes:
        if (parent := self._parent()) is not None:
            with suppress(NoAnswerError):
                return parent.call(f"{start}/{size}/{key}")
        if (data := self._root.read_range(key, start, size)) is None:
            raise NotFoundError(f"the store has no {key}")
        return data

    def _find_parent(self) -> Access | None:
        if (parent := self._root.wait(self._registry.find_parent(self._replica))) is not None:
            with suppress(NoAnswerError):
                parent.greet()
                return parent
        return None
