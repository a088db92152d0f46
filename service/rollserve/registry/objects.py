"""The store, for ingresses and replicas. With the chart's volume, only the registry reaches it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rollserve.core.sharing import FairThreads
from rollserve.store.bucket import Bucket
from rollserve.store.layout import Store, reach

T = TypeVar("T")

_THREADS = 16


class Objects:
    """In the registry."""

    def __init__(self, store: Store, where: str) -> None:
        self._store = store
        self._where = where

    async def find(self) -> tuple[str, float | None]:
        return self._where, await asyncio.to_thread(self._store.stamp)

    async def read_range(self, key: str, start: int, size: int) -> bytes | None:
        data = await asyncio.to_thread(self._store.bucket.read_range, key, start, size)
        return None if data is None else bytes(data)

    async def create(self, key: str, data: Any) -> bool:
        return await asyncio.to_thread(self._store.bucket.create, key, memoryview(data))


class RemoteBucket:
    """In another process. Calls block, and go through the registry on the loop that made this."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry
        self._loop = asyncio.get_running_loop()

    def read_range(self, key: str, start: int, size: int) -> bytes | None:
        data: bytes | None = self.wait(self._registry.objects.read_range(key, start, size))
        return data

    def create(self, key: str, data: Any) -> bool:
        return bool(self.wait(self._registry.objects.create(key, data)))

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


async def open_bucket(registry: Any) -> Bucket | RemoteBucket:
    found = await asyncio.to_thread(reach, *await registry.objects.find())
    return found or RemoteBucket(registry)


class StoreThreads:
    """Runs blocking work that is given the store, beside an ingress's loop."""

    def __init__(self, registry: Any, name: str) -> None:
        self._registry = registry
        self._bucket: Bucket | RemoteBucket | None = None
        self._threads = FairThreads(_THREADS, name)

    async def run(self, work: Callable[..., T], *given: Any) -> T:
        self._bucket = self._bucket or await open_bucket(self._registry)
        return await self._threads.run(work, self._bucket, *given)
