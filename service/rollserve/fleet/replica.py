"""The Serve deployment that wraps one engine."""

import asyncio
import gc
import importlib
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import ray
from ray import serve

from rollserve import logs
from rollserve.core.jobs import ChunkBatch, Format, GroupJob, GroupReply, ParseJob
from rollserve.core.limits import MIB
from rollserve.core.messages import DesiredState
from rollserve.core.pacing import INLINE_SIZE, offload
from rollserve.core.status import ReplicaStatus
from rollserve.core.tasks import collect_rarely, spawn, wait_at_most
from rollserve.engine import processes
from rollserve.errors import RollserveError, UnavailableError
from rollserve.fleet import registry
from rollserve.fleet.leaving import leave_with_node
from rollserve.replica.backend import Backend
from rollserve.replica.full_weight_runner import FullWeightRunner
from rollserve.replica.group_runner import GroupRunner
from rollserve.replica.source import Source
from rollserve.settings import Settings
from rollserve.weights.checkpoint import locate

_PULSE_SECONDS = 0.5
_REPORT_SECONDS = 1.0
_RETIRE_SECONDS = 2.0
# The groups of one call have their news at about the same time.
_GATHER_SECONDS = 0.002
# A message is packed and unpacked in one go, and a chunk takes as long as this many of its bytes.
_MESSAGE_BYTES, _CHUNK_BYTES = 4 * MIB, 4096


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        logs.start(settings, "replica")
        context = serve.get_replica_context()
        self._registry = registry.connect(settings)
        self._runner: GroupRunner | None = None
        self._status = ReplicaStatus(
            id=context.replica_id.unique_id,
            state="starting",
            node=ray.util.get_node_ip_address(),
            pid=os.getpid(),
        )
        self._running: dict[str, asyncio.Task[None]] = {}
        self._desired = DesiredState()
        self._reports_without_metrics = 0
        self._report_due = asyncio.Event()
        self.source = await Source.open(self._registry, self._status.id, self._status.node)
        self._reporting = spawn(logs.repeat(self._report, 0))
        try:
            backend = await self.start_backend(settings, context.rank.rank if context.rank else 0)
            await self._registry.record_model(backend.record)
        except Exception as error:
            self._reporting.cancel()
            kind = "" if isinstance(error, RollserveError) else f"{type(error).__name__}: "
            self._status.state, self._status.error = "failed", f"{kind}{error}"
            self._status.phase = None
            logs.warn("start failed", replica=self._status.id, error=self._status.error)
            await self._registry.report(self._status)
            raise
        self._runner = runner = (
            FullWeightRunner(backend, self._status.id, self.source.reader, self._report_due.set)
            if settings.full_weights
            else GroupRunner(backend, self._status.id)
        )
        self._status.state, self._status.phase, self._status.engine = "ready", None, backend.build
        leaving = leave_with_node(runner.leave, lambda: runner.running_samples)
        obeying = logs.repeat(partial(self._obey, runner), 0)
        self._watching = list(map(spawn, [obeying, _exit_when_dead(backend), leaving]))
        logs.tell("ready", replica=self._status.id)
        # Keeps full collections from walking everything that the imports built.
        gc.freeze()
        collect_rarely()

    async def generate(
        self, _replica: str, jobs: list[GroupJob]
    ) -> AsyncGenerator[list[tuple[str, GroupReply]]]:
        """Runs groups. The first argument is for the router."""
        unsent: deque[tuple[str, GroupReply]] = deque()
        arrived, left = asyncio.Event(), len(jobs)

        def reply(group_id: str, news: GroupReply) -> None:
            nonlocal left
            left -= not isinstance(news, ChunkBatch)
            unsent.append((group_id, news))
            arrived.set()

        for job in jobs:
            self._running[job.id] = task = spawn(self._run(job, partial(reply, job.id)))
            task.add_done_callback(partial(_tell_end, partial(reply, job.id)))
        try:
            while left or unsent:
                await arrived.wait()
                await asyncio.sleep(_GATHER_SECONDS if left else 0)
                arrived.clear()
                while unsent:
                    yield list(_next_message(unsent))
                    await asyncio.sleep(0)
        finally:
            for job in jobs:
                self._running.pop(job.id).cancel()

    async def cancel(self, _replica: str, group_ids: set[str]) -> None:
        for group_id in group_ids & self._running.keys():
            self._running[group_id].cancel()

    async def recall(self, _replica: str, job_ids: set[str]) -> None:
        if self._runner is not None:
            self._runner.recall(job_ids)

    async def _run(self, job: GroupJob, reply: Callable[[ChunkBatch], None]) -> None:
        assert self._runner is not None
        async with aclosing(self._runner.generate(job)) as batches:
            async for batch in batches:
                reply(batch)

    async def parse(self, _replica: None, job: ParseJob) -> list[dict[str, Any]]:
        assert self._runner is not None
        tokens = sum(len(ids) for ids, _ in job.samples)
        return await offload(INLINE_SIZE + 1 + tokens, self._runner.backend.parse, job)

    async def describe_format(self, _replica: None, *asked: Any) -> Format:
        assert self._runner is not None
        return await offload(INLINE_SIZE + 1, self._runner.backend.describe_format, *asked)

    async def check_health(self) -> None:
        """Serve replaces a replica that does not answer this, whichever part of it hangs."""
        if self._runner is not None:
            await asyncio.shield(spawn(self._runner.backend.ping()))

    async def __del__(self) -> None:
        if self._runner is not None:
            runner, self._runner = self._runner, None
            for task in (self._reporting, *self._watching):
                task.cancel()
            with suppress(UnavailableError, TimeoutError):
                retiring = self._registry.retire(self._status.id, runner.metrics())
                await asyncio.wait_for(retiring, _RETIRE_SECONDS)
            runner.backend.stop()

    async def start_backend(self, settings: Settings, rank: int) -> Backend:
        # Ray empties it for a replica on a CPU, and vLLM then expects a GPU to come, for Triton.
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if settings.engine_log_file:
            logs.redirect_output(settings.engine_log_file)
        if ray.get_gpu_ids():
            processes.preload()
        # Only replicas pay for importing vLLM, and they go on reporting meanwhile.
        importing = spawn(asyncio.to_thread(importlib.import_module, "rollserve.engine.engine"))
        self._enter("fetching the model")
        checkpoint = await asyncio.to_thread(locate, settings, await self._registry.identity())
        self._enter("importing vLLM")
        await importing
        from rollserve.engine.engine import Engine

        fetch = self.source.fetch
        return await Engine.start(settings, checkpoint, rank, fetch, self._registry, self._enter)

    def _enter(self, phase: str) -> None:
        self._status.phase = phase
        logs.tell("starting", replica=self._status.id, phase=phase)

    async def _report(self) -> None:
        """Returns when the next one is due."""
        self._report_due.clear()
        if (runner := self._runner) is not None:
            runner.describe(self._status)
        skips = self._reports_without_metrics
        metrics = runner.metrics() if runner and not skips else None
        state = runner.weight_state if runner else None
        allowed = await self._registry.report(self._status, metrics, state, self.source.port)
        self._reports_without_metrics = skips - 1 if skips else allowed
        await wait_at_most(self._report_due, _REPORT_SECONDS if runner else _PULSE_SECONDS)

    async def _obey(self, runner: GroupRunner) -> None:
        self._desired = await self._registry.poll_desired_state(self._desired)
        runner.obey(self._desired)


def _next_message(unsent: deque[tuple[str, GroupReply]]) -> Iterator[tuple[str, GroupReply]]:
    size = 0
    while unsent and size < _MESSAGE_BYTES:
        if isinstance(news := unsent[0][1], ChunkBatch):
            size += sum(
                _CHUNK_BYTES + chunk.columns.nbytes + 2 * len(chunk.prompt_experts or ())
                for chunk in news.chunks
            )
        yield unsent.popleft()


def _tell_end(reply: Callable[[GroupReply], None], task: asyncio.Task[None]) -> None:
    error = None if task.cancelled() else task.exception()
    reply(None if error is None else logs.for_caller(error))


async def _exit_when_dead(backend: Backend) -> None:
    """Serve stops routing to a crashed replica at once, but to an unhealthy one only later."""
    while not backend.dead:  # noqa: ASYNC110
        await asyncio.sleep(_PULSE_SECONDS)
    logs.warn("engine died")
    await asyncio.sleep(_PULSE_SECONDS)  # Its groups hear of it first.
    os._exit(1)
