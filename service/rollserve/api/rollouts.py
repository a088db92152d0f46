"""The one rollout function. Every protocol translates to it."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from rollserve.api.tokenizer import Tokenizer
from rollserve.core.admission import admit
from rollserve.core.continuation import GroupProgress
from rollserve.core.jobs import Chunk, GroupJob
from rollserve.core.policies import VersionId, check_identifier
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import (
    Aborted,
    ErrorInfo,
    Group,
    RolloutEvent,
    RolloutResult,
    RolloutStart,
)
from rollserve.core.tasks import spawn
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    ReplicaLostError,
    RollserveError,
    UnavailableError,
)
from rollserve.settings import Settings
from rollserve.store.registry import Grant, Registry

Generate = Callable[[GroupJob], AsyncGenerator[list[Chunk]]]
"""Runs a job on some replica. Raises ReplicaLostError if that replica dies."""

_HEARTBEAT_SECONDS = 10.0
# A group that has lost this many replicas may be what kills them.
_TRIES = 3
# Long enough for a replica with a dead engine to leave the fleet.
_RETRY_SECONDS = 1.5

_log = logging.getLogger(__name__)


@dataclass
class _Running:
    started_at: float = field(default_factory=time.monotonic)
    version: VersionId | None = None
    tasks: dict[asyncio.Task[None], GroupProgress] = field(default_factory=dict)
    interruption: str | RollserveError | None = None
    """An abort's cause, or the error for the groups that are left."""

    def interrupt(self, interruption: str | RollserveError) -> None:
        if self.interruption is None:
            self.interruption = interruption
            for task in self.tasks:
                task.cancel()


class Rollouts:
    def __init__(self, settings: Settings, registry: Registry, generate: Generate) -> None:
        self._settings = settings
        self._registry = registry
        self._generate = generate
        self._tokenizer = Tokenizer(settings)
        self._id = uuid.uuid4().hex
        self._running: dict[str, _Running] = {}
        self._ready_replicas = 0

    @property
    def ready(self) -> bool:
        return self._ready_replicas > 0 and self._tokenizer.loaded

    async def stream(self, request: RolloutRequest) -> AsyncGenerator[RolloutEvent]:
        """The start, then groups as they finish. Closing it aborts the rollout.

        If every prompt fails it raises the first one's error, where possible before the start.
        """
        request_id = request.request_id or uuid.uuid4().hex
        if request_id in self._running:
            raise ConflictError(f"the rollout {request_id!r} is still running")
        running = self._running[request_id] = _Running()
        granting = spawn(self._registry.begin_rollout(self._id, request_id, request.policy))
        try:
            grant = await asyncio.shield(granting)
            running.version = grant.version
            admitted, failed = await self._admit(request, grant)
            _raise_if_all_failed(failed, request)
            finished = self._launch(running, admitted)
            yield RolloutEvent(start=_start(request_id, grant))
            for group in failed:
                yield RolloutEvent(group=group)
            while running.tasks:
                try:
                    async with asyncio.timeout(_HEARTBEAT_SECONDS):
                        task = await finished.get()
                except TimeoutError:
                    yield RolloutEvent()
                    continue
                group = await self._conclude(task, running, request, grant)
                if group.error is not None:
                    failed.append(group)
                    _raise_if_all_failed(failed, request)
                yield RolloutEvent(group=group)
        finally:
            running.interrupt("disconnected")
            del self._running[request_id]
            spawn(self._release(request_id, granting))

    async def run(self, request: RolloutRequest) -> RolloutResult:
        async with aclosing(self.stream(request)) as events:
            start = (await anext(events)).start
            groups = [event.group async for event in events if event.group]
        assert start is not None
        return RolloutResult(**dict(start), groups=sorted(groups, key=lambda group: group.index))

    async def abort(self, request_id: str) -> Aborted:
        if check_identifier(request_id) in self._running:
            self._running[request_id].interrupt("aborted")
        else:
            await self._registry.abort_rollout(request_id)
        return Aborted(request_id=request_id)

    async def follow_registry(self) -> None:
        """Renews this ingress's leases, and acts on what the registry knows. Never returns."""
        served_at = time.monotonic()
        loading: asyncio.Task[None] | None = None
        while True:
            versions = {key: running.version for key, running in self._running.items()}
            try:
                news = await self._registry.poll_news(self._id, versions)
            except UnavailableError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for request_id in self._running.keys() & news.aborts:
                self._running[request_id].interrupt("aborted")
            if news.identity and not self._tokenizer.loaded and (not loading or loading.done()):
                loading = spawn(self._tokenizer.load(news.identity))
            self._ready_replicas = news.ready_replicas
            if news.ready_replicas:
                served_at = time.monotonic()
            else:
                self._give_up_waiting(served_at)

    async def _release(self, request_id: str, granting: asyncio.Task[Grant]) -> None:
        # A caller can leave before its lease is granted, and the end must not overtake that.
        with suppress(RollserveError):
            await granting
            await self._registry.end_rollout(self._id, request_id)

    def _give_up_waiting(self, served_at: float) -> None:
        timeout = self._settings.capacity_timeout_seconds
        for running in self._running.values():
            if time.monotonic() - max(served_at, running.started_at) > timeout:
                running.interrupt(UnavailableError(f"no replica was ready within {timeout:g} s"))

    async def _admit(
        self, request: RolloutRequest, grant: Grant
    ) -> tuple[list[GroupProgress], list[Group]]:
        admitted, failed = [], []
        for index, prompt in enumerate(request.prompts):
            sampling = request.sampling_for(prompt)
            try:
                tokens = await self._tokenizer.encode(prompt, grant.card)
                max_tokens = admit(tokens, sampling, grant.card)
            except BadRequestError as error:
                failed.append(Group(index=index, error=ErrorInfo.of(error)))
            else:
                n = prompt.n or request.n
                admitted.append(GroupProgress(index, tokens, n, sampling, max_tokens))
        return admitted, failed

    def _launch(
        self, running: _Running, groups: list[GroupProgress]
    ) -> asyncio.Queue[asyncio.Task[None]]:
        finished: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        for progress in groups:
            task = spawn(self._draw(progress, running.version))
            task.add_done_callback(finished.put_nowait)
            running.tasks[task] = progress
            if running.interruption is not None:
                task.cancel()
        return finished

    async def _draw(self, progress: GroupProgress, version: VersionId | None) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                async with aclosing(self._generate(progress.next_job(version))) as replies:
                    async for chunks in replies:
                        for chunk in chunks:
                            progress.add(chunk, version.version if version else 0)
            except ReplicaLostError as error:
                _log.warning("a group lost its replica: %s", error)
            if progress.finished:
                return
            if tries_left:
                await asyncio.sleep(_RETRY_SECONDS)
        raise RollserveError(f"{_TRIES} replicas in a row died while running this prompt")

    async def _conclude(
        self, task: asyncio.Task[None], running: _Running, request: RolloutRequest, grant: Grant
    ) -> Group:
        progress = running.tasks.pop(task)
        outcome = running.interruption or "aborted" if task.cancelled() else task.exception()
        if isinstance(outcome, BaseException):
            return Group(index=progress.index, error=ErrorInfo.of(for_caller(outcome)))
        group = progress.result(abort_cause=outcome)
        wants_text = progress.sampling.detokenize
        if wants_text or (wants_text is None and request.prompts[group.index].token_ids is None):
            await self._tokenizer.add_text(group, progress.sampling, grant.card)
        return group


def for_caller(error: BaseException) -> RollserveError:
    """Our own errors are written for callers. Any other goes to the log, not into a reply."""
    if isinstance(error, RollserveError):
        return error
    _log.error("unexpected error", exc_info=error)
    return RollserveError("internal error; the service's log has the details")


def _start(request_id: str, grant: Grant) -> RolloutStart:
    if grant.version is None:
        return RolloutStart(request_id=request_id, metadata={})
    policy, version = grant.version
    return RolloutStart(
        request_id=request_id, policy=policy, metadata={str(version): grant.metadata}
    )


def _raise_if_all_failed(failed: list[Group], request: RolloutRequest) -> None:
    if len(failed) == len(request.prompts):
        error = min(failed, key=lambda group: group.index).error
        assert error is not None
        raise error.exception()
