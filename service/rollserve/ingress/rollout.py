"""The one rollout function. Every protocol translates to it.

A task of its own does the work, and the caller only reads its events. So heartbeats and the
deadline hold whatever that work is waiting for.
"""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple

from rollserve import logs
from rollserve.core.caller import Caller
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk, PauseNotice
from rollserve.core.messages import LeaseId, Origin, as_given
from rollserve.core.pacing import breathe
from rollserve.core.requests import Prompt, RolloutRequest
from rollserve.core.results import RolloutStart
from rollserve.core.tasks import spawn
from rollserve.errors import BadRequestError, RollserveError, TooLargeError
from rollserve.ingress import admission
from rollserve.ingress.dispatcher import Dispatcher
from rollserve.ingress.ingress import Ingress
from rollserve.ingress.lease import RolloutLease
from rollserve.ingress.postprocess import postprocess
from rollserve.ingress.progress import GroupProgress

HEARTBEAT_SECONDS = 10.0
# Past the deadline, prompts are tokenized for this long, so that their groups have their ids.
_TOKENIZING_GRACE_SECONDS = 0.5
_UNREAD_EVENTS = 64


class Switched(NamedTuple):
    """The metadata of a further version. It comes before any group that used it."""

    metadata: dict[str, dict[str, Any]]


class Delta(NamedTuple):
    """Tokens of a sample that is still running, for callers that want them early."""

    group: GroupProgress
    chunk: Chunk


Event = RolloutStart | Switched | GroupProgress | Delta | None
"""None is a heartbeat."""


class Rollout:
    def __init__(
        self,
        ingress: Ingress,
        request: RolloutRequest,
        caller: Caller,
        received_at: float,
        live: bool = False,
        outlasts_pauses: bool = False,
    ) -> None:
        """`received_at` is on the monotonic clock. With `live`, there are deltas. With
        `outlasts_pauses`, a pause that aborts only makes it wait."""
        caller.check_uses(request.policy)
        self.received_at = received_at
        self.started = False
        priority = caller.priority(request.priority)
        self.lease = RolloutLease(
            ingress.registry,
            LeaseId(caller.own(request.request_id or uuid.uuid4().hex), request.part),
            Origin(
                caller.name,
                request.policy,
                priority,
                time.time(),
                caller.max_open_samples,
                request.hold_seconds,
            ),
            request.samples,
            yields=request.on_update != "finish" and request.policy is not None,
        )
        self._ingress = ingress
        self._request = request
        self._events: asyncio.Queue[Event | asyncio.Task[None]] = asyncio.Queue()
        self._images = ingress.tokenizer.claim_images(caller.name)
        self._dispatcher = Dispatcher(
            ingress,
            request,
            caller,
            self.lease,
            received_at,
            self._give_delta if live else None,
            outlasts_pauses,
            self._images,
        )
        self._admitting: asyncio.Task[None] | None = None
        self._wait: asyncio.Timeout | None = None
        self._taken = asyncio.Event()

    @property
    def generating(self) -> bool:
        admitting = self._admitting is not None and not self._admitting.done()
        return (admitting and not self._images.waiting) or self._dispatcher.generating

    @property
    def waiting_samples(self) -> int:
        return self._dispatcher.waiting_samples

    async def events(self) -> AsyncGenerator[Event]:
        """The start, then groups as they finish. Closing it aborts the rollout.

        If every prompt fails it raises the first one's error, where possible before the start.
        """
        self._ingress.add(self)
        work, outcome, deadline = spawn(self._run()), "disconnected", None
        work.add_done_callback(self._events.put_nowait)
        if (seconds := self._seconds_left()) is not None:
            deadline = asyncio.get_running_loop().call_later(seconds, self.interrupt, "deadline")
        try:
            while not isinstance(event := await self._next_event(), asyncio.Task):
                yield event
            event.result()
            cause = self._dispatcher.interruption
            outcome = cause if isinstance(cause, str) else "finished"
        except Exception as error:
            outcome = error.code if isinstance(error, RollserveError) else RollserveError.code
            raise
        finally:
            for pending in (deadline, work, self._admitting):
                if pending is not None:
                    pending.cancel()
            self._close(outcome)

    async def result(
        self, all_or_nothing: bool = False
    ) -> tuple[RolloutStart, list[GroupProgress]]:
        """For a reply in one piece, with the groups in the order of their prompts."""
        await admission.check_whole_reply(self._request, self._ingress.registry.state.card)
        groups, size = [], 0
        async with aclosing(self.events()) as events:
            async for event in events:
                if isinstance(event, RolloutStart):
                    start = event
                elif isinstance(event, Switched):
                    start.metadata |= event.metadata
                elif isinstance(event, GroupProgress):
                    if all_or_nothing and event.error is not None:
                        raise event.error
                    groups.append(event)
                    admission.check_reply_size(size := size + event.nbytes, whole=True)
        return start, sorted(groups, key=lambda group: group.index)

    def interrupt(self, cause: str | RollserveError) -> None:
        if self._dispatcher.interruption is None:
            self._dispatcher.interrupt(cause)
            if self._wait is not None:
                self._wait.reschedule(0)

    async def _run(self) -> None:
        await self._unless_interrupted(self._acquire)
        leased_in = self._ingress.registry.state.pause
        prompts, groups = enumerate(self._request.prompts), []
        for index, prompt in prompts:
            groups.append(await self._admit(index, prompt))
            if groups[-1].error is None:
                break
        else:
            raise _first_error(groups)
        await self._unless_interrupted(partial(self._sit_out_pause, leased_in))
        version = self.lease.version
        start = RolloutStart(
            request_id=as_given(self.lease.id.request_id),
            policy=version.policy if version else None,
            metadata=self._metadata(),
            newest_only=self._ingress.settings.full_weights or None,
        )
        self._events.put_nowait(start)
        self.lease.on_switch = lambda: self._events.put_nowait(Switched(self._metadata()))
        self.started = True
        self._dispatcher.start(groups)
        if len(groups) < len(self._request.prompts):
            self._admitting = spawn(self._admit_the_rest(prompts))
        await self._give_results()

    async def _acquire(self) -> None:
        await self.lease.acquire()
        await self._ingress.registry.until(lambda state: state.card)

    async def _sit_out_pause(self, leased_in: PauseNotice) -> None:
        """That pause may have ended while the first prompt waited for its images."""
        registry = self._ingress.registry
        while registry.state.pause.mode or leased_in.mode:
            self.lease.held = True
            await registry.until(lambda state: state.pause.mode is None)
            self.lease.held, leased_in = False, registry.state.pause
            await self.lease.acquire()  # It starts on what was pushed during the pause.

    async def _unless_interrupted(self, wait: Callable[[], Awaitable[None]]) -> None:
        if self._dispatcher.interruption is None:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(None) as self._wait:
                        await wait()
            finally:
                self._wait = None
        if isinstance(self._dispatcher.interruption, RollserveError):
            raise self._dispatcher.interruption

    async def _admit(self, index: int, prompt: Prompt) -> GroupProgress:
        await breathe()
        request, card = self._request, self._ingress.registry.state.card
        seed_index = index if prompt.seed_index is None else prompt.seed_index
        group = GroupProgress(
            index,
            prompt.n or request.n,
            request.sampling_for(prompt),
            seed_index,
            prompt.chat_template_kwargs,
            prompt.id,
        )
        if card is None:  # It was interrupted before the first replica had started.
            group.prompt = ModelInput.of(prompt.token_ids or ())
            return group
        group.routing_shape = card.routing_shape
        try:
            fetch = partial(self._images.fetch, group)
            encoding = self._ingress.tokenizer.encode(
                prompt, card, fetch, self._seconds_left(_TOKENIZING_GRACE_SECONDS)
            )
            group.prompt, group.continuation_start = await encoding
            group.max_tokens = admission.admit(group.prompt, group.n, group.sampling, card)
        except TimeoutError:
            self.interrupt("deadline")
        except (BadRequestError, TooLargeError) as error:
            group.error = error.with_traceback(None)
        except Exception as error:
            group.error = logs.for_caller(error)
        if group.error is not None:
            group.prompt = group.prompt.without_image_data()
            self._images.release(group)
        return group

    async def _admit_the_rest(self, prompts: Iterator[tuple[int, Prompt]]) -> None:
        for index, prompt in prompts:
            self._dispatcher.add(await self._admit(index, prompt))

    async def _give_results(self) -> None:
        failed = []
        for _ in self._request.prompts:
            while self._events.qsize() > _UNREAD_EVENTS:
                self._taken.clear()
                await self._taken.wait()
            group = await self._dispatcher.next_ended()
            await postprocess(self._ingress, group, self._request.prompts[group.index])
            if group.error is not None:
                failed.append(group)
                if len(failed) == len(self._request.prompts):
                    raise _first_error(failed)
            self._events.put_nowait(group)

    def _give_delta(self, group: GroupProgress, chunk: Chunk) -> None:
        self._events.put_nowait(Delta(group, chunk))

    async def _next_event(self) -> Event | asyncio.Task[None]:
        self._taken.set()
        if not self._events.empty():
            return self._events.get_nowait()
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                return await self._events.get()
        return None

    def _seconds_left(self, grace: float = 0) -> float | None:
        if self._request.timeout_seconds is None:
            return None
        return self.received_at + self._request.timeout_seconds + grace - time.monotonic()

    def _metadata(self) -> dict[str, dict[str, Any]]:
        lease = self.lease.current
        return {str(lease.version.version): lease.metadata} if lease and lease.version else {}

    def _close(self, outcome: str) -> None:
        self._dispatcher.interrupt("disconnected")
        self._images.close()
        self._ingress.remove(self.lease.id)
        self.lease.release()
        seconds = time.monotonic() - self.received_at
        self._ingress.metrics.note_ended(outcome, seconds)
        logs.tell(
            "rollout",
            request_id=as_given(self.lease.id.request_id),
            caller=self.lease.origin.caller,
            policy=str(self.lease.version) if self.lease.version else self._request.policy,
            outcome=outcome,
            samples=self._request.samples,
            tokens=self._dispatcher.tokens,
            seconds=round(seconds, 3),
        )


def _first_error(groups: list[GroupProgress]) -> RollserveError:
    error = min(groups, key=lambda group: group.index).error
    assert error is not None
    return error
