"""An ingress's view of episodes. The store has the last word, so any ingress may take any turn.

A log's entry is written only if its number is free. So of two that race, in any cluster, the second
reads the first and then decides again. What is here is a cache, and holds only ids.
"""

import asyncio
import hashlib
import hmac
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache

from rollserve.core import calls, columns, limits
from rollserve.core.caller import Caller
from rollserve.core.episodes import KEY_PREFIX, EpisodeDetail, EpisodeInfo, Turn
from rollserve.core.experts import RoutedExperts
from rollserve.core.results import Sample, TopLogprobs
from rollserve.errors import (
    ExpiredError,
    NotFoundError,
    TooLargeError,
    UnauthorizedError,
)
from rollserve.ingress.episode_tree import Tree
from rollserve.registry.objects import StoreThreads
from rollserve.registry.registry import Registry
from rollserve.store import episodes as stored
from rollserve.store.bucket import Bucket
from rollserve.store.episodes import Entry, Head, StoredTurn, entry_key

_KEY = re.compile(re.escape(KEY_PREFIX) + "([0-9a-f]{32})-[0-9a-f]+")
_CACHED_BYTES, _TURN_BYTES = 512 * limits.MIB, 1024
# Of stored turns. Their reply is encoded in one call, which holds the loop.
_PAGE_BYTES = limits.MIB


@dataclass
class Log:
    tree: Tree = field(default_factory=Tree)
    size: int = 0
    """As stored."""
    ended: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def add(self, entry: Entry, size: int) -> None:
        self.size, self.ended = self.size + size, entry.turn is None
        if entry.turn is not None:
            self.tree.add(entry.turn)

    def memory(self) -> int:
        return 4 * self.tree.tokens + _TURN_BYTES * (1 + len(self.tree.nodes))


class Episodes:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._store = StoreThreads(registry, "episodes")
        self._logs: LRUCache[str, Log] = LRUCache(_CACHED_BYTES, Log.memory)

    async def authenticate(self, key: str) -> Head:
        head = (
            await self._store.run(stored.read_head, found[1])
            if (found := _KEY.fullmatch(key))
            else None
        )
        digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
        if head is None or not hmac.compare_digest(head.key_digest, digest):
            raise UnauthorizedError("the key is no episode's, or its episode has been deleted")
        _check_goes_on(head, ended=head.closed_at is not None)
        return head

    async def log(self, episode_id: str) -> Log:
        """With all that the store has."""
        log = self._logs.setdefault(episode_id, Log())
        async with log.lock:
            await self._catch_up(episode_id, log)
        return log

    async def record(
        self, head: Head, log: Log, turn: StoredTurn, earlier: Callable[[], int | None]
    ) -> int | None:
        """Once it is durable. If `earlier` finds that it is there already, gives that number."""
        data = (entry := Entry(turn=turn)).model_dump_json().encode()
        async with log.lock:
            while (number := earlier()) is None:
                _check_goes_on(head, log.ended)
                check_room(log, len(data))
                if await self._append(head.episode_id, log, entry, data):
                    break
        return number

    async def read_turn(self, episode_id: str, number: int) -> StoredTurn:
        return (await self._store.run(_read_turn, episode_id, number))[0]

    async def close(self, call: calls.CloseEpisode, caller: Caller) -> EpisodeDetail:
        await self._own_head(call.episode_id, caller)
        log = await self.log(call.episode_id)
        async with log.lock:
            while not log.ended:
                await self._append(call.episode_id, log, Entry(), b"{}")
        return await self._detail(await self._registry.episodes.close(call), log, 0)

    async def get(self, call: calls.GetEpisode, caller: Caller) -> EpisodeDetail:
        head = await self._own_head(call.episode_id, caller)
        return await self._detail(head, await self.log(call.episode_id), call.first_turn)

    async def delete(self, call: calls.DeleteEpisode, caller: Caller) -> EpisodeInfo:
        head = await self._own_head(call.episode_id, caller)
        await self._registry.episodes.delete(call.episode_id)
        self._logs.pop(call.episode_id, None)
        return EpisodeInfo(**head.info())

    async def _own_head(self, episode_id: str, caller: Caller) -> Head:
        head = await self._store.run(stored.read_head, episode_id)
        if head is None or not caller.may_see(head.caller):
            raise NotFoundError(f"there is no episode {episode_id!r}")
        return head

    async def _detail(self, head: Head, log: Log, first: int) -> EpisodeDetail:
        count = len(log.tree.nodes)
        turns = await self._store.run(_read_page, head.episode_id, range(first, count))
        if log.ended and first + len(turns) >= count:
            self._logs.pop(head.episode_id, None)
        return EpisodeDetail(**head.info(), turn_count=count, turns=turns)

    async def _append(self, episode_id: str, log: Log, entry: Entry, data: bytes) -> bool:
        key = entry_key(episode_id, len(log.tree.nodes))
        if written := await self._store.run(lambda bucket: bucket.create(key, data)):
            log.add(entry, len(data))
            self._logs[episode_id] = log  # That counts its size anew.
        else:
            await self._catch_up(episode_id, log)
        return bool(written)

    async def _catch_up(self, episode_id: str, log: Log) -> None:
        while not log.ended:
            key = entry_key(episode_id, len(log.tree.nodes))
            entry, size = await self._store.run(stored.read, Entry, key)
            if entry is None:
                break
            log.add(entry, size)
        self._logs[episode_id] = log


def _check_goes_on(head: Head, ended: bool) -> None:
    if ended or time.time() > head.expires_at:
        raise ExpiredError("the episode has been closed, or has expired")


def check_room(log: Log, more: int = 0) -> None:
    for used, most, what in (
        (len(log.tree.nodes), limits.EPISODE_TURNS, "turns"),
        (log.tree.tokens, limits.EPISODE_TOKENS, "tokens"),
        (log.size + more, limits.EPISODE_BYTES, "stored bytes"),
    ):
        if used >= most:
            raise TooLargeError(f"the episode has reached its limit of {most} {what}")


def _read_turn(bucket: Bucket, episode_id: str, number: int) -> tuple[StoredTurn, int]:
    entry, size = stored.read(bucket, Entry, entry_key(episode_id, number))
    if entry is None or entry.turn is None:
        raise NotFoundError(f"the episode {episode_id!r} has been deleted")
    return entry.turn, size


def _read_page(bucket: Bucket, episode_id: str, numbers: range) -> list[Turn]:
    turns, total = [], 0
    for number in numbers:
        turn, size = _read_turn(bucket, episode_id, number)
        fields = turn.model_dump(include={"parent", "kept", "continues", "trainable", "images"})
        ids = np.frombuffer(turn.token_ids, np.int32).tolist()
        turns.append(
            Turn(number=number, **fields, token_ids=ids, sample=_sample(turn), timing=turn.timing)
        )
        if (total := total + size) > _PAGE_BYTES:
            break
    return turns


def _sample(turn: StoredTurn) -> Sample:
    run = columns.from_named(turn.columns)
    fields = turn.model_dump(include={*Sample.model_fields} - {"token_ids"})
    sample = Sample(**fields, token_ids=run.token_ids.tolist(), logprobs=run.logprobs.tolist())
    sample.untruncated_logprobs = run.untruncated.tolist() or None
    sample.sampling_mask = run.masks() or None
    if run.top_ids:
        sample.top_logprobs = [TopLogprobs(token_ids=ids, logprobs=own) for ids, own in run.tops()]
    if run.experts and turn.routing_shape:
        ids = np.frombuffer(turn.prompt_experts + run.experts.tobytes(), np.int16)
        sample.routed_experts = RoutedExperts(ids.reshape(-1, *turn.routing_shape))
    return sample
