"""Opens, closes and frees episodes. Their turns go from the ingresses straight to the store.

It knows the open ones, also those of another cluster on the store, and keeps their versions.
"""

import asyncio
import hashlib
import heapq
import secrets
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath
from weakref import WeakValueDictionary

from rollserve import logs
from rollserve.core import limits
from rollserve.core.caller import Caller
from rollserve.core.calls import CloseEpisode, OpenEpisode
from rollserve.core.episodes import KEY_PREFIX, OpenedEpisode
from rollserve.core.policies import VersionId
from rollserve.errors import CorruptError, NotFoundError, OverloadedError
from rollserve.settings import Settings
from rollserve.store import episodes as stored
from rollserve.store.bucket import Bucket
from rollserve.store.episodes import CLOSED, LOGS, OPEN, Head, head_key

_READERS = 32


class Episodes:
    def __init__(self, settings: Settings, bucket: Bucket) -> None:
        self._settings = settings
        self._bucket = bucket
        self._open: dict[str, Head] = {}
        self._counts: Counter[str] = Counter()
        """Of the open ones, by caller."""
        self._opening: set[str] = set()
        self._closing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._closed: dict[str, Head] = {}
        """Those of the last listing."""
        for head in self._read(OPEN, self._list(OPEN)):
            self._add(head)

    def versions(self) -> set[VersionId]:
        heads, now = self._open.values(), time.time()
        return {
            VersionId(e.policy, e.version)
            for e in heads
            if e.policy and e.version and now < e.expires_at
        }

    async def open(
        self, call: OpenEpisode, caller: Caller, version: VersionId | None
    ) -> OpenedEpisode:
        """`version` is what the call's policy stands for now."""
        if self._counts[caller.name] >= limits.OPEN_EPISODES:
            raise OverloadedError(f"this key has {limits.OPEN_EPISODES} episodes open")
        key = f"{KEY_PREFIX}{(episode_id := uuid.uuid4().hex)}-{secrets.token_hex(24)}"
        follows = call.on_update == "switch" or self._settings.full_weights
        head = Head(
            **call.model_dump(exclude={"policy", "sampling"}, exclude_none=True),
            episode_id=episode_id,
            caller=caller.name,
            policy=version.policy if version else None,
            version=0 if version is None else None if follows else version.version,
            opened_at=time.time(),
            expires_at=time.time() + call.seconds,
            key_digest=hashlib.sha256(key.encode()).hexdigest(),
            sampling=call.sampling.model_dump(mode="json", exclude_defaults=True, by_alias=True),
            switches=call.on_update == "switch",
        )
        self._add(head)  # Retention spares its version from here on.
        self._opening.add(episode_id)
        try:
            await asyncio.to_thread(self._bucket.keep_reserve)
            await self._write(OPEN, head)
        except BaseException:
            self._forget(episode_id)
            raise
        finally:
            self._opening.discard(episode_id)
        return OpenedEpisode(**head.info(), key=key, port=self._settings.port)

    async def close(self, call: CloseEpisode) -> Head:
        """Closing it again can only change its reward."""
        async with self._closing.setdefault(call.episode_id, asyncio.Lock()):
            return await self._close(call)

    async def _close(self, call: CloseEpisode) -> Head:
        head = await asyncio.to_thread(stored.read_head, self._bucket, call.episode_id)
        if head is None:
            raise NotFoundError(f"there is no episode {call.episode_id!r}")
        head.reward = head.reward if call.reward is None else call.reward
        if head.closed_at is None:
            head.closed_at = time.time()
            head.aborted = call.aborted or head.closed_at > head.expires_at
        await self._write(CLOSED, head)
        await asyncio.to_thread(self._bucket.delete, head_key(OPEN, head.episode_id))
        self._forget(head.episode_id)
        return head

    async def delete(self, episode_id: str) -> None:
        for folder in (OPEN, CLOSED):
            await asyncio.to_thread(self._bucket.delete, head_key(folder, episode_id))
        self._forget(episode_id)
        await asyncio.to_thread(self._bucket.delete_folder, f"{LOGS}/{episode_id}")

    async def heads(self) -> list[Head]:
        """Of all that are open, and of those that were closed last."""
        await self._hear_of_others()
        found = await asyncio.to_thread(self._list, CLOSED)
        newest = heapq.nlargest(limits.LISTED_EPISODES, found, key=found.__getitem__)
        known = {each: self._closed[each] for each in newest if each in self._closed}
        more = await asyncio.to_thread(self._read, CLOSED, set(newest) - known.keys())
        self._closed = known | {head.episode_id: head for head in more}
        return sorted((self._open | self._closed).values(), key=lambda head: head.opened_at)

    async def sweep(self) -> None:
        """Listings go in the order in which objects are made, so none in use looks abandoned."""
        logged = await asyncio.to_thread(self._bucket.folders, LOGS)
        still_open = await self._hear_of_others()
        closed = await asyncio.to_thread(self._list, CLOSED)
        for head in [each for each in self._open.values() if each.expires_at < time.time()]:
            with suppress(NotFoundError):
                await self.close(CloseEpisode(episode_id=head.episode_id))
        oldest = time.time() - self._settings.keep_episode_seconds
        old = {each for each, closed_at in closed.items() if closed_at < oldest}
        for episode_id in old | set(logged).difference(still_open, closed):
            await self.delete(episode_id)

    async def _hear_of_others(self) -> Iterable[str]:
        """Gives the ids of the open ones, readable or not."""
        before = self._open.keys() - self._opening
        found = await asyncio.to_thread(self._list, OPEN)
        for episode_id in before - found.keys():
            self._forget(episode_id)
        for head in await asyncio.to_thread(self._read, OPEN, found.keys() - self._open.keys()):
            self._add(head)
        return found

    def _add(self, head: Head) -> None:
        self._counts[head.caller] += head.episode_id not in self._open
        self._open[head.episode_id] = head

    def _forget(self, episode_id: str) -> None:
        self._closed.pop(episode_id, None)
        if (head := self._open.pop(episode_id, None)) is not None:
            self._counts[head.caller] -= 1

    async def _write(self, folder: str, head: Head) -> None:
        key, data = head_key(folder, head.episode_id), head.model_dump_json().encode()
        write = self._bucket.create if folder == OPEN else self._bucket.replace
        await asyncio.to_thread(write, key, data)

    def _list(self, folder: str) -> dict[str, float]:
        """By id, when its head was written."""
        entries = self._bucket.entries(folder).items()
        return {PurePosixPath(key).stem: entry.modified_at for key, entry in entries}

    def _read(self, folder: str, ids: Iterable[str]) -> list[Head]:
        def read(episode_id: str) -> Head | None:
            try:
                return stored.read(self._bucket, Head, head_key(folder, episode_id))[0]
            except CorruptError as error:
                logs.warn("an episode cannot be read", error=error)
                return None

        with ThreadPoolExecutor(_READERS) as pool:
            return list(filter(None, pool.map(read, ids)))
