"""The one rollout function. Every protocol translates to it."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from rollserve import logs
from rollserve.core import limits
from rollserve.core.messages import IngressReport, Lease
from rollserve.core.model import ModelCard
from rollserve.core.policies import check_identifier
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
    OverloadedError,
    RollserveError,
    UnavailableError,
)
from rollserve.ingress.admission import admit
from rollserve.ingress.metrics import RolloutMetrics
from rollserve.ingress.postprocess import Postprocessor
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.registry_client import RegistryClient
from rollserve.ingress.rollout import Delta, Fleet, Rollout, Shared
from rollserve.ingress.tokenizer import Tokenizer
from rollserve.ingress.version_queues import VersionQueues
from rollserve.logs import for_caller
from rollserve.registry.registry import Registry
from rollserve.settings import Settings

_HEARTBEAT_SECONDS = 10.0
_GLANCE_SECONDS = 0.5
# Replicas hand samples back sooner than this, with every token that they drew.
_PAUSE_GRACE_SECONDS = 5.0


class Rollouts:
    def __init__(
        self, settings: Settings, registry: Registry, fleet: Fleet, tokenizer: Tokenizer
    ) -> None:
        self.registry_client = RegistryClient(registry, self._report)
        self._settings = settings
        self._registry = registry
        self._tokenizer = tokenizer
        self._wording = Postprocessor(settings, tokenizer, fleet)
        # A replica may first have to start, and then to finish its rollouts on older weights.
        patience = settings.capacity_timeout_seconds + settings.longest_rollout_seconds
        lanes = VersionQueues(fleet.replicas, self.registry_client, patience)
        self._shared = Shared(self.registry_client, fleet, lanes, RolloutMetrics())
        self._running: dict[str, Rollout] = {}

    @property
    def ready(self) -> bool:
        serving = self._shared.fleet.replicas() or self.registry_client.news.may_sleep
        return bool(serving) and self._tokenizer.loaded

    @property
    def busy(self) -> bool:
        return bool(self._running)

    async def card(self) -> ModelCard:
        if self.registry_client.news.card is None:
            await self.registry_client.heard.wait(
                _GLANCE_SECONDS
            )  # This ingress may have just started.
        if self.registry_client.news.card is None:
            raise UnavailableError("the first replica is still starting")
        return self.registry_client.news.card

    async def stream(self, request: RolloutRequest) -> AsyncGenerator[RolloutEvent]:
        """The start, then groups as they finish. Closing it aborts the rollout.

        If every prompt fails it raises the first one's error, where possible before the start.
        """
        async with aclosing(self.events(request, live=False)) as events:
            async for event in events:
                assert isinstance(event, RolloutEvent)
                yield event

    async def events(
        self, request: RolloutRequest, live: bool
    ) -> AsyncGenerator[RolloutEvent | Delta]:
        """As `stream`. With `live`, tokens also come as they are drawn."""
        drawing = self._open(request, live)
        outcome, deadline = "disconnected", None
        if request.timeout_seconds is not None:
            loop = asyncio.get_running_loop()
            deadline = loop.call_later(request.timeout_seconds, drawing.interrupt, "deadline")
        try:
            async with aclosing(self._events(request, drawing)) as events:
                async for event in events:
                    yield event
            outcome = drawing.interruption if isinstance(drawing.interruption, str) else "finished"
        except Exception as error:
            outcome = error.code if isinstance(error, RollserveError) else RollserveError.code
            raise
        finally:
            if deadline is not None:
                deadline.cancel()
            self._close(request, drawing, outcome)

    async def run(self, request: RolloutRequest) -> RolloutResult:
        start, groups = None, []
        async with aclosing(self.stream(request)) as events:
            async for event in events:
                start = start or event.start
                if start is not None and event.metadata:
                    start.metadata |= event.metadata
                if event.group is not None:
                    groups.append(event.group)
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
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.registry_client.report_for_good())
            tasks.create_task(self._end_the_overdue())
            while True:
                for request_id in await self.registry_client.next_aborts() & self._running.keys():
                    self._running[request_id].interrupt("aborted")

    def _open(self, request: RolloutRequest, live: bool) -> Rollout:
        request_id = request.request_id or uuid.uuid4().hex
        if request_id in self._running:
            raise ConflictError(f"the rollout {request_id!r} is still running")
        if len(self._running) >= limits.ROLLOUTS_PER_INGRESS:
            raise OverloadedError(f"this ingress has {len(self._running)} rollouts open")
        self._running[request_id] = Rollout(request_id, request, self._shared, live)
        return self._running[request_id]

    def _close(self, request: RolloutRequest, drawing: Rollout, outcome: str) -> None:
        drawing.interrupt("disconnected")
        del self._running[drawing.id]
        self.registry_client.release(drawing.id)
        seconds = time.monotonic() - drawing.started_at
        self._shared.meters.note_ended(outcome, seconds)
        version = drawing.grant and drawing.grant.version
        logs.tell(
            "rollout",
            request_id=drawing.id,
            policy=str(version) if version else request.policy,
            outcome=outcome,
            samples=request.samples,
            tokens=drawing.tokens,
            seconds=round(seconds, 3),
        )

    async def _events(
        self, request: RolloutRequest, drawing: Rollout
    ) -> AsyncGenerator[RolloutEvent | Delta]:
        await drawing.ask()
        async for heartbeat in self._hold(drawing, lambda: self.registry_client.news.card is None):
            yield heartbeat
        admitted, failed = await self._admit(request)
        _raise_if_all_failed(failed, request)
        while self.registry_client.news.pause.mode and drawing.interruption is None:
            async for heartbeat in self._hold(
                drawing, lambda: self.registry_client.news.pause.mode
            ):
                yield heartbeat
            await drawing.ask()  # It starts on what was pushed during the pause.
        drawing.launch(admitted)
        assert drawing.grant is not None
        policy = drawing.grant.version.policy if drawing.grant.version else None
        start = RolloutStart(
            request_id=drawing.id, policy=policy, metadata=_metadata(drawing.grant)
        )
        yield RolloutEvent(start=start)
        for group in failed:
            yield RolloutEvent(group=group)
        while drawing.tasks:
            try:
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    event = await drawing.events.get()
            except TimeoutError:
                yield RolloutEvent()
                continue
            if isinstance(event, Delta):
                yield event
            elif isinstance(event, Lease):
                yield RolloutEvent(metadata=_metadata(event))
            else:
                group = await self._conclude(event, drawing, request)
                if group.error is not None:
                    failed.append(group)
                    _raise_if_all_failed(failed, request)
                yield RolloutEvent(group=group)

    async def _hold(
        self, drawing: Rollout, holding: Callable[[], object]
    ) -> AsyncGenerator[RolloutEvent]:
        beat_at = time.monotonic()
        while holding() and drawing.interruption is None:
            drawing.held = True
            await self.registry_client.heard.wait(_GLANCE_SECONDS)
            if time.monotonic() - beat_at > _HEARTBEAT_SECONDS:
                beat_at = time.monotonic()
                yield RolloutEvent()
        drawing.held = False

    async def _admit(self, request: RolloutRequest) -> tuple[list[GroupProgress], list[Group]]:
        card = self.registry_client.news.card
        admitted, failed = [], []
        for index, prompt in enumerate(request.prompts):
            sampling, n = request.sampling_for(prompt), prompt.n or request.n
            if card is None:  # It was interrupted before the first replica had started.
                admitted.append(GroupProgress(index, prompt.token_ids or [], n, sampling, 0))
                continue
            try:
                tokens, continuation_start = await self._tokenizer.encode(prompt, card)
                max_tokens = admit(tokens, sampling, card)
            except BadRequestError as error:
                failed.append(Group(index=index, error=ErrorInfo.of(error)))
            else:
                admitted.append(GroupProgress(index, tokens, n, sampling, max_tokens))
                admitted[-1].continuation_start = continuation_start
        return admitted, failed

    async def _conclude(
        self, task: asyncio.Task[None], drawing: Rollout, request: RolloutRequest
    ) -> Group:
        progress, card = drawing.tasks.pop(task), self.registry_client.news.card
        outcome = drawing.interruption or "aborted" if task.cancelled() else task.exception()
        if isinstance(outcome, BaseException):
            error = for_caller(outcome)
            logs.warn("group failed", request_id=drawing.id, prompt=progress.index, code=error.code)
            return Group(index=progress.index, error=ErrorInfo.of(error))
        if outcome is not None:
            progress.abort(outcome)
        group = progress.result()
        try:
            if card is not None:
                await self._wording.add(
                    group, request.prompts[group.index], progress.sampling, card
                )
        except RollserveError as error:
            return Group(index=group.index, error=ErrorInfo.of(error))
        return group

    def _report(self) -> IngressReport:
        running = self._running.values()
        return IngressReport(
            claims={each.id: each.claim() for each in running if each.grant is not None},
            drawing=any(each.drawing for each in running),
            pause=self.registry_client.news.pause,
            waiting_samples=self._shared.lanes.waiting_samples,
            metrics=list(self._shared.meters.registry.collect()),
        )

    async def _end_the_overdue(self) -> None:
        """Ends rollouts that no replica came for, or that outlast a pause which aborts."""
        timeout = self._settings.capacity_timeout_seconds
        served_at = unpaused_at = time.monotonic()
        loading: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(_GLANCE_SECONDS)
            now, news = time.monotonic(), self.registry_client.news
            if news.card and not self._tokenizer.loaded and (not loading or loading.done()):
                loading = spawn(self._tokenizer.load(news.card.identity))
            served_at = now if self._shared.fleet.replicas() else served_at
            unpaused_at = unpaused_at if news.pause.mode == "abort" else now
            for drawing in self._running.values():
                if now - max(served_at, drawing.started_at) > timeout:
                    drawing.interrupt(
                        UnavailableError(f"no replica was ready within {timeout:g} s")
                    )
                elif drawing.tasks and now - unpaused_at > _PAUSE_GRACE_SECONDS:
                    drawing.interrupt("paused")


def _metadata(grant: Lease) -> dict[str, dict[str, object]]:
    return {str(grant.version.version): grant.metadata} if grant.version else {}


def _raise_if_all_failed(failed: list[Group], request: RolloutRequest) -> None:
    if len(failed) == len(request.prompts):
        error = min(failed, key=lambda group: group.index).error
        assert error is not None
        raise error.exception()
