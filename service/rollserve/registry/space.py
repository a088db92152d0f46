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

# Of the disk. The rest is for the parts that `has_room` allows beyond a limit.
_FOR_NEW, _FOR_OPEN_EPISODES = 0.75, 0.875
_MEASURE_SECONDS = 10.0


class Space:
    def __init__(self, bucket: Bucket, catalog: Catalog) -> None:
        self._bucket, self._catalog = bucket, catalog
        self.crowding: frozenset[str] = frozenset()
        """The keys whose open episodes may grow no further."""
        self._owners: dict[str, str] = {}
        """By episode."""
        self._episode_bytes: Counter[str] = Counter()
        self._measured_at = -math.inf
        self._measuring = asyncio.Lock()

    async def admit(self, caller: str, size: int) -> None:
        used, limit = await self._usage(_FOR_NEW, size)
        if _is_over(used, caller, size, limit):
            raise out_of_space()

    async def watch(self) -> None:
        used, limit = await self._usage(_FOR_OPEN_EPISODES, 0)
        self.crowding = frozenset(each for each in used if _is_over(used, each, 0, limit))

    async def _usage(self, share: float, more: int) -> tuple[Counter[str], int]:
        """Bytes by key, and their shared limit. Nothing is counted while the disk has room."""
        if self._bucket.folder is None:
            return Counter(), more
        disk = await asyncio.to_thread(shutil.disk_usage, self._bucket.folder)
        if disk.free - more > (1 - share) * disk.total:
            return Counter(), more
        async with self._measuring:
            if time.monotonic() - self._measured_at > _MEASURE_SECONDS:
                self._episode_bytes = await asyncio.to_thread(self._measure_episodes)
                self._measured_at = time.monotonic()
        used = self._episode_bytes + self._catalog.bytes_by_caller()
        return used, int(share * (used.total() + disk.free))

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


def _is_over(used: Counter[str], caller: str, size: int, limit: int) -> bool:
    """The admin key may fill the disk."""
    return caller not in (ADMIN.name, ANYONE.name) and not has_room(used, caller, size, limit)


def out_of_space() -> OverloadedError:
    return OverloadedError(
        "the store is nearly full, and this key has more than its part. Delete some of its "
        "policies or episodes, or make room."
    )
