"""Shares the disk of a store in a folder among keys. A bucket has no end to share."""

import asyncio
import math
import shutil
import time
from collections import Counter
from contextlib import suppress

from rollserve.core.caller import ADMIN, ANYONE
from rollserve.core.sharing import has_room
from rollserve.errors import CorruptError, OverloadedError
from rollserve.store import episodes
from rollserve.store.bucket import Bucket
from rollserve.store.catalog import Catalog

# The rest is for the parts that `has_room` allows beyond a limit, and for open episodes to grow.
_SHARED = 0.75
_MEASURE_SECONDS = 10.0


class Space:
    def __init__(self, bucket: Bucket, catalog: Catalog) -> None:
        self._bucket, self._catalog = bucket, catalog
        self._owners: dict[str, str] = {}
        """By episode."""
        self._episode_bytes: Counter[str] = Counter()
        self._measured_at = -math.inf
        self._measuring = asyncio.Lock()

    async def admit(self, caller: str, size: int) -> None:
        """The admin key may fill the disk."""
        if self._bucket.folder is None or caller in (ADMIN.name, ANYONE.name):
            return
        disk = await asyncio.to_thread(shutil.disk_usage, self._bucket.folder)
        if disk.free - size > (1 - _SHARED) * disk.total:
            return
        async with self._measuring:
            if time.monotonic() - self._measured_at > _MEASURE_SECONDS:
                self._episode_bytes = await asyncio.to_thread(self._measure_episodes)
                self._measured_at = time.monotonic()
        used = self._episode_bytes + self._catalog.bytes_by_caller()
        if not has_room(used, caller, size, int(_SHARED * (used.total() + disk.free))):
            raise OverloadedError(
                f"the store is nearly full, and this key has {used[caller]} bytes of it. Delete "
                "some of its policies or episodes, or make room."
            )

    def _measure_episodes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for key, entry in self._bucket.entries(episodes.LOGS).items():
            sizes[key.split("/")[-2]] += entry.size
        self._owners = {each: self._owners.get(each) or self._owner(each) for each in sizes}
        used: Counter[str] = Counter()
        for episode_id, size in sizes.items():
            used[self._owners[episode_id]] += size
        return used

    def _owner(self, episode_id: str) -> str:
        with suppress(CorruptError):
            if head := episodes.read_head(self._bucket, episode_id):
                return head.caller
        return ""
