"""Sends a batch of any size, and after a fault asks again for the groups that it lacks.

- What fits goes as one request. A larger batch goes in parts, several at a time, under one id.
- One part starts at a time, so the later ones can name the version that the first got. With full
  weights only the newest can be asked for, so they take that.
- A prompt keeps the seeds of its place in the batch, in whichever request it goes.
"""

import asyncio
import itertools
import sys
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from rollserve.client.retry import RetryBudget
from rollserve.client.transport import Transport
from rollserve.core import limits
from rollserve.core.calls import Abort
from rollserve.core.requests import Batch
from rollserve.core.results import ErrorInfo, Group, RolloutEvent, RolloutStart, Sample
from rollserve.core.tasks import Signal
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    ExpiredError,
    NotFoundError,
    OverloadedError,
    QueueDrainingError,
    RollserveError,
    TooLargeError,
    UnavailableError,
)

# Together they are as large as one request may be.
_PARTS_IN_FLIGHT = 4
_ROOM_SECONDS = 1.0
_DUMP: dict[str, Any] = {"exclude_unset": True, "by_alias": True}


class BatchRun:
    def __init__(
        self,
        transport: Transport,
        batch: Batch,
        retries: RetryBudget,
        versions: dict[int, int] | None = None,
    ) -> None:
        """`versions` gets, by group, the version that it began on."""
        self._versions = {} if versions is None else versions
        self._transport = transport
        self._batch = batch
        self._retries = retries
        self._began = time.monotonic()
        self._fields = batch.model_dump(exclude={"prompts"}, **_DUMP)
        try:
            self._sizes = [len(each.model_dump_json(**_DUMP).encode()) for each in batch.prompts]
        except PydanticSerializationError as error:
            raise BadRequestError(f"a prompt is not JSON: {error}") from None
        self._common_size = len(to_json(self._fields))
        self._unsent = deque(range(len(batch.prompts)))
        self._most_prompts = limits.PROMPTS
        self._split = self._fitting(1) < len(batch.prompts)
        self._numbers = itertools.count(1)
        self._starting = asyncio.Lock()
        self._running = 0
        self._progress = Signal()
        self._has_made_room = False
        """A group has ended since the last refusal, which the registry may not have known yet."""
        self._start: RolloutStart | None = None
        self._abort_cause: str | None = None
        """What has aborted a part, and so the prompts that are not yet sent."""
        self._events: asyncio.Queue[RolloutEvent | Exception | None] = asyncio.Queue(1)

    def abort(self) -> None:
        """For what has not reached the service yet."""
        self._abort_cause = self._abort_cause or "aborted"

    async def events(self) -> AsyncGenerator[RolloutEvent]:
        """One start, each group once, and the metadata of any further version."""
        senders = [asyncio.create_task(self._send_parts()) for _ in range(_PARTS_IN_FLIGHT)]
        errors: dict[int, ErrorInfo] = {}
        try:
            for _ in senders:
                while (event := await self._events.get()) is not None:
                    if isinstance(event, Exception):
                        raise event
                    if event.group is not None and event.group.error is not None:
                        errors[event.group.index] = event.group.error
                        if len(errors) == len(self._batch.prompts):
                            raise errors[0].exception()
                    yield event
        finally:
            for sender in senders:
                sender.cancel()
            await asyncio.wait(senders)

    async def _send_parts(self) -> None:
        try:
            while True:
                async with AsyncExitStack() as until_start:
                    await until_start.enter_async_context(self._starting)
                    if not self._unsent:
                        break
                    count = self._fitting(_PARTS_IN_FLIGHT if self._split else 1)
                    await self._send([self._unsent.popleft() for _ in range(count)], until_start)
        except Exception as error:
            await self._events.put(error)
        else:
            await self._events.put(None)

    def _fitting(self, parts: int) -> int:
        """How many of the next prompts make up one of that many `parts` of a full request."""
        samples, size, count = 0, self._common_size, 0
        for index in itertools.islice(
            self._unsent, min(self._most_prompts, limits.PROMPTS // parts)
        ):
            samples += self._batch.prompts[index].n or self._batch.n
            size += self._sizes[index] + 1
            if samples * parts > limits.SAMPLES or size * parts > limits.REQUEST_BYTES:
                break
            count += 1
        return max(1, count)

    async def _send(self, places: list[int], until_start: AsyncExitStack) -> None:
        missing, number = dict.fromkeys(places), next(self._numbers) if self._start else 0
        try:
            async for attempt in self._retries.attempts():
                with attempt:
                    again = attempt.retry_state.attempt_number > 1
                    while missing:
                        await self._try(missing, number, again, until_start)
        except TooLargeError as error:
            if len(missing) > 1:
                self._most_prompts, self._split = -(-len(missing) // _PARTS_IN_FLIGHT), True
                self._unsent.extendleft(reversed(missing))
                return
            if self._start is None:
                raise
            self._most_prompts = limits.PROMPTS
            await self._fail(missing, error)
        except (ExpiredError, NotFoundError) as error:
            if self._start is None:
                raise
            await self._fail(missing, error)  # The policy has gone, and earlier groups are good.
        except BadRequestError as error:
            # All of these prompts have failed, and the others must not sink.
            await self._fail(missing, error)

    async def _try(
        self, missing: dict[int, None], number: int, again: bool, until_start: AsyncExitStack
    ) -> None:
        if self._start is not None and self._seconds_left() == 0:
            self._abort_cause = self._abort_cause or "deadline"
        if self._abort_cause is not None:
            await self._give_up(missing, self._abort_cause)
            return
        try:
            await self._read(missing, number, until_start)
        except ConflictError as error:
            if not again:
                raise
            raise UnavailableError(f"the last try has not ended yet: {error}") from error
        except OverloadedError as error:
            # The batch's own parts may be what fills the queue.
            draining = isinstance(error, QueueDrainingError)
            if draining and self._seconds_left() == 0:
                self._abort_cause = "deadline"
            elif self._running or self._has_made_room or (draining and self._start):
                self._has_made_room = False
                await self._progress.wait(_ROOM_SECONDS)
            else:
                raise
        except UnavailableError:
            if missing:
                raise

    async def _read(
        self, missing: dict[int, None], number: int, until_start: AsyncExitStack
    ) -> None:
        places, started, version = list(missing), False, 0
        try:
            async with aclosing(self._transport.stream(self._request(places, number))) as events:
                async for event in events:
                    if event.start is not None:
                        self._running, started = self._running + 1, True
                        version = min(map(int, event.start.metadata), default=0)
                        if not await self._note_start(event.start):
                            return
                        await until_start.aclose()
                    elif event.group is not None:
                        event.group.index = places[event.group.index]
                        del missing[event.group.index]
                        self._versions[event.group.index] = version
                        await self._note_group(event.group)
                    elif event.metadata:
                        await self._events.put(event)
        finally:
            self._running -= started
        if missing:
            raise UnavailableError("the reply was cut short")

    def _request(self, places: list[int], number: int) -> dict[str, Any]:
        request, prompts = dict(self._fields), []
        for position, place in enumerate(places):
            prompt = self._batch.prompts[place]
            prompts.append(prompt.model_dump(**_DUMP))
            if place != position and self._batch.sampling_for(prompt).seed is not None:
                prompts[-1].setdefault("seed_index", place)
        if (seconds := self._seconds_left()) is not None:
            request["timeout_seconds"] = max(seconds, sys.float_info.epsilon)
        if (start := self._start) is not None:
            if self._split:
                request |= {"request_id": start.request_id, "part": number}
            # Otherwise the newest version is what the caller wants, and spans tell which it was.
            if start.policy and self._batch.on_update == "finish" and not start.newest_only:
                request["policy"] = f"{start.policy}@{min(map(int, start.metadata))}"
        return request | {"prompts": prompts}

    async def _note_start(self, start: RolloutStart) -> bool:
        """Tells whether the part should run."""
        if self._start is None:
            self._start = start
            await self._events.put(RolloutEvent(start=start))
            return self._abort_cause is None
        # A part that was aborted before it got a version names none.
        newer = len(start.metadata | self._start.metadata) > 1
        if newer and self._split and self._batch.on_update == "abort":
            self._abort_cause = self._abort_cause or "update"
        if self._abort_cause is not None:
            return False
        await self._events.put(RolloutEvent(metadata=start.metadata))
        return True

    async def _note_group(self, group: Group) -> None:
        self._retries.renew()
        self._has_made_room = True
        self._progress.send()
        causes = (each.stop_reason for each in group.samples if each.finish_reason == "abort")
        if self._split and self._abort_cause is None and (cause := next(causes, None)):
            self._abort_cause = str(cause)
            if cause == "aborted" and self._start:  # A part may have started just after it.
                with suppress(NotFoundError):
                    await self._transport.call(Abort(request_id=self._start.request_id))
        await self._events.put(RolloutEvent(group=group))

    async def _give_up(self, missing: dict[int, None], cause: str) -> None:
        if self._start is None:
            request_id = self._batch.request_id or uuid.uuid4().hex
            await self._note_start(RolloutStart(request_id=request_id, metadata={}))
        for place in list(missing):
            del missing[place]
            prompt = self._batch.prompts[place]
            group = Group(index=place, id=prompt.id, prompt_token_ids=list(prompt.token_ids or ()))
            for _ in range(prompt.n or self._batch.n):
                group.samples.append(Sample(finish_reason="abort", stop_reason=cause))
            await self._events.put(RolloutEvent(group=group))

    async def _fail(self, missing: dict[int, None], error: RollserveError) -> None:
        for place in missing:
            group = Group(index=place, id=self._batch.prompts[place].id, error=ErrorInfo.of(error))
            await self._events.put(RolloutEvent(group=group))

    def _seconds_left(self) -> float | None:
        if self._batch.timeout_seconds is None:
            return None
        return max(0, self._batch.timeout_seconds - (time.monotonic() - self._began))
