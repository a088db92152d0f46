"""Runs groups on an engine: gives them their version, and hands them back when told to.

A sample is handed back only at the end of an output. Cutting it at any other moment would favour
short samples, since an ending leaves the engine at once and other tokens wait for their chunk.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

from rollserve import logs
from rollserve.core.columns import Columns
from rollserve.core.jobs import (
    Awaited,
    Chunk,
    ChunkBatch,
    GroupJob,
    HandBack,
    PauseNotice,
    SampleJob,
)
from rollserve.core.messages import DesiredState
from rollserve.core.pacing import breathe
from rollserve.core.policies import VersionId
from rollserve.core.status import ReplicaStatus
from rollserve.core.tasks import spawn
from rollserve.core.updates import WeightState
from rollserve.errors import EngineDiedError, ReplicaLostError
from rollserve.registry.metrics import Family, flatten
from rollserve.replica.activity import Activity
from rollserve.replica.backend import Backend
from rollserve.replica.cache_room import CacheRoom, Turn
from rollserve.replica.queue_order import QueueOrder
from rollserve.replica.slots import Slots
from rollserve.replica.stopwatch import Stopwatch

# A message to the ingress costs about as much as a hundred tokens do. Very many groups send less
# often, or their news would keep the ingress from taking requests.
_SEND_SECONDS, _SLOWEST_SEND_SECONDS, _MESSAGES_PER_SECOND = 0.25, 0.5, 200
# Live groups send this often, until together they would send more than Serve can pass on.
_LIVE_SECONDS, _LIVE_MESSAGES_PER_SECOND = 0.02, 800


class RunningGroup:
    turn: Turn

    def __init__(self, job: GroupJob) -> None:
        self.job = job
        self.outbox: dict[int, Chunk] = {}
        self.hand_back: HandBack | None = None
        self.stopwatch = Stopwatch()
        self.unfinished = {each.index: job.max_tokens - len(each.generated) for each in job.samples}
        """By sample, the most tokens that it may yet get."""
        self.unstarted: dict[int, asyncio.Task[None]] = {}
        self.waiting: asyncio.Task[None] | None = None
        """The whole group's task, until it has room in the cache and its version is loaded."""
        self.awaits: Awaited = "cache"

    def tokens_left(self) -> int:
        return max(self.unfinished.values(), default=0)

    def put(self, chunk: Chunk) -> None:
        self.unstarted.pop(chunk.index, None)
        self.stopwatch.note_chunk(chunk)
        self.turn.note(chunk.index, chunk.columns.token_ids, chunk.cached_tokens)
        self.unfinished[chunk.index] -= len(chunk.columns)
        if chunk.ending is not None:
            del self.unfinished[chunk.index]
        if (unsent := self.outbox.setdefault(chunk.index, chunk)) is not chunk:
            unsent.columns.extend(chunk.columns)
            unsent.ending = chunk.ending

    def take(self) -> list[Chunk]:
        chunks, self.outbox = list(self.outbox.values()), {}
        return chunks

    def stop(self, cause: HandBack) -> None:
        self.hand_back = cause
        if cause is not HandBack.UPDATE or not self.job.terms.generates_first:
            for task in [self.waiting] if self.waiting else self.unstarted.values():
                task.cancel()


class GroupRunner:
    def __init__(self, backend: Backend, replica: str) -> None:
        self.backend = backend
        self.replica = replica
        self.weight_state: WeightState | None = None
        self.slots = Slots(backend.record.card.max_loras, self._load, backend.unload)
        self.generated_tokens = 0
        self._groups: set[RunningGroup] = set()
        self._order = QueueOrder()
        self._room = CacheRoom(backend.build.cache_tokens, backend.build.cache_tokens_per_sample)
        self._activity = Activity()
        self._newest: list[VersionId] = []
        self._pause = PauseNotice()
        self._leaving = False
        self._live_groups = 0
        self._switch_to: dict[str, int] = {}
        self._meters = CollectorRegistry()
        self._tokens = Counter(
            "rollserve_generated_tokens", "Tokens generated.", registry=self._meters
        )
        self._load_seconds = Histogram(
            "rollserve_load_seconds",
            "A replica's time to fetch and load a version.",
            buckets=(0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300),
            registry=self._meters,
        )

    @property
    def running_samples(self) -> int:
        return sum(len(group.unfinished) for group in self._groups)

    def metrics(self) -> list[Family]:
        self._activity.note_engine(of_engine := self.backend.metrics())
        return flatten([*self._meters.collect(), *of_engine])

    def describe(self, status: ReplicaStatus) -> None:
        status.running_samples = self.running_samples
        status.generated_tokens = self.generated_tokens
        status.loaded_versions = [str(version) for version in self.slots.loaded()]
        status.cache_wanted = self._room.demand()
        self._activity.describe(status)

    def obey(self, desired: DesiredState) -> None:
        if desired.pause.supersedes(self._pause):
            self._pause = desired.pause
            self._review()
        self._follow(desired)

    def leave(self) -> None:
        """Hands back all that can go on elsewhere, and takes nothing new."""
        self._leaving = True
        for group in self._groups:
            if group.hand_back is None and group.job.sampling.can_continue:
                group.stop(HandBack.DRAINED)

    def recall(self, job_ids: set[str]) -> None:
        for group in self._groups:
            if group.hand_back is None and group.job.id in job_ids:
                group.stop(HandBack.BALANCED)

    async def generate(self, job: GroupJob) -> AsyncGenerator[ChunkBatch]:
        if self.backend.dead:
            raise ReplicaLostError("the engine is dead")
        group = RunningGroup(job)
        # A task of its own is cancelled just once, so its clean-up is never cut short.
        group.waiting = running = spawn(self._run_group(group))
        self._groups.add(group)
        running.add_done_callback(lambda _: self._groups.discard(group))
        if self._leaving:
            group.stop(HandBack.DRAINED)
        self._check(group)
        told, began = None, time.monotonic()
        self._live_groups += job.terms.live
        try:
            while not (await asyncio.wait([running], timeout=self._send_seconds(group)))[0]:
                waits = group.waiting and time.monotonic() - began >= _SEND_SECONDS
                if (awaits := group.awaits if waits else None) != told or group.outbox:
                    told = awaits
                    yield ChunkBatch(self.replica, group.take(), awaits, group.stopwatch.read())
            failure = None if running.cancelled() else running.exception()
            last = group.take()
            if failure is None and group.hand_back is not None:
                last += [Chunk(index, Columns(), group.hand_back) for index in group.unfinished]
            if last:
                yield ChunkBatch(self.replica, last, spent=group.stopwatch.read())
            if failure is not None:
                raise failure
        finally:
            self._live_groups -= job.terms.live
            running.cancel()

    def _send_seconds(self, group: RunningGroup) -> float:
        if group.job.terms.live:
            wanted = self._live_groups / _LIVE_MESSAGES_PER_SECOND
            return min(max(_LIVE_SECONDS, wanted), _SEND_SECONDS)
        wanted = 0 if group.waiting or group.unstarted else len(self._groups) / _MESSAGES_PER_SECOND
        return min(max(_SEND_SECONDS, wanted), _SLOWEST_SEND_SECONDS)

    def _follow(self, desired: DesiredState) -> None:
        """Loads new versions ahead of need. Samples yield to one only once it is loaded."""
        known, self._newest = set(self._newest), desired.newest
        for place, version in enumerate(reversed(desired.newest)):
            if version not in known:
                fits = place < self.backend.record.card.max_loras
                spawn(self._offer(version, self.slots.prefetch(version) if fits else None))

    def _use(self, group: RunningGroup) -> AbstractAsyncContextManager[Any]:
        version = group.job.terms.version
        return (
            self.slots.use(version, group.tokens_left, group.job.terms.flow)
            if version
            else nullcontext()
        )

    def _outdated(self, group: RunningGroup) -> HandBack | None:
        terms = group.job.terms
        if not terms.yields_to_update or terms.version is None:
            return None
        newer = self._switch_to.get(terms.version.policy, 0) > terms.version.version
        return HandBack.UPDATE if newer else None

    async def _load(self, version: VersionId) -> Any:
        with self._timing_load(version):
            return await self.backend.load(version)

    @contextmanager
    def _timing_load(self, version: VersionId) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._load_seconds.observe(seconds := time.monotonic() - began)
        logs.tell("loaded", **version._asdict(), seconds=round(seconds, 3))

    async def _offer(self, version: VersionId, loading: asyncio.Task[Any] | None) -> None:
        if loading is not None:
            await asyncio.wait([loading])
        self._switch_to[version.policy] = max(
            version.version, self._switch_to.get(version.policy, 0)
        )
        self._review()

    def _review(self) -> None:
        for group in self._groups:
            self._check(group)

    def _check(self, group: RunningGroup) -> None:
        paused = self._pause.stops(group.job.terms.cleared_pause, group.job.sampling)
        cause = paused or self._outdated(group)
        if cause is not None and group.hand_back is None:
            group.stop(cause)

    async def _run_group(self, group: RunningGroup) -> None:
        try:
            async with self._room.turn(group.job) as group.turn:
                group.awaits = "version"
                group.stopwatch.note_loading()
                async with self._use(group) as loaded:
                    group.waiting = None
                    group.stopwatch.note_loaded()
                    await self._run_samples(group, loaded)
        except Exception as error:
            if self.backend.dead:
                raise EngineDiedError("the engine died") from None
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None

    async def _run_samples(self, group: RunningGroup, loaded: Any) -> None:
        prefix, ranks = uuid.uuid4().hex, self._order.open(group.job)
        samples = {f"{prefix}-{sample.index}": sample for sample in group.job.samples}
        try:
            async with asyncio.TaskGroup() as tasks:
                for (request_id, sample), rank in zip(samples.items(), ranks, strict=True):
                    running = self._run_sample(request_id, group, sample, loaded, rank)
                    group.unstarted[sample.index] = tasks.create_task(running)
        finally:
            self._order.close(group.job)
            # vLLM misses a request that is cancelled while it is being added, and the version must
            # not be evicted under it.
            if group.unfinished:
                await self.backend.abort(samples)

    async def _run_sample(
        self, request_id: str, group: RunningGroup, sample: SampleJob, loaded: Any, rank: int
    ) -> None:
        await breathe()
        chunks = self.backend.generate(request_id, group.job, sample, loaded, rank)
        async with aclosing(chunks):
            async for chunk in chunks:
                if sample.index in group.unstarted:
                    self._order.note_started(rank)
                self.generated_tokens += len(chunk.columns)
                self._tokens.inc(len(chunk.columns))
                group.put(chunk)
                if chunk.ending is None and group.hand_back is not None:
                    return
