"""Takes a trainer's weights and publishes them. Retries publish only once."""

import asyncio
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, TypedDict

from rollserve.client.endpoint import Endpoint
from rollserve.client.payload import Payload, Taker
from rollserve.client.retry import RetryBudget
from rollserve.client.transport import Transport
from rollserve.client.upload import Baseline, Progress, Uploader
from rollserve.client.weights import is_whole_model, open_weights
from rollserve.core import limits
from rollserve.core.policies import FULL_WEIGHTS, Published, Push
from rollserve.core.results import ErrorInfo
from rollserve.core.schema import parse
from rollserve.core.status import Status
from rollserve.errors import RollserveError, UnavailableError

_REPORT_SECONDS = 5.0

Weights = tuple[Any, Any, Any]
"""With their config and draft."""


class PushOptions(TypedDict, total=False):
    draft: Any
    metadata: Mapping[str, Any] | None
    expected_version: int | None
    progress: Progress | None


class StartedPush(asyncio.Task[int | None]):
    """Knows whether anyone has asked how it ended."""

    asked = False

    def __await__(self) -> Generator[Any, None, int | None]:
        self.asked = True
        return super().__await__()

    def result(self) -> int | None:
        self.asked = True
        return super().result()

    def exception(self) -> BaseException | None:
        self.asked = True
        return super().exception()


class Pusher:
    def __init__(
        self, transport: Transport, endpoint: Endpoint, retry_seconds: float, deltas: bool
    ) -> None:
        self._transport = transport
        self._uploader = Uploader(transport, endpoint)
        self._retry_seconds = retry_seconds
        self._deltas = deltas
        self._baseline: Baseline = {}
        self._started: dict[str, StartedPush] = {}

    async def push(
        self, fields: dict[str, Any], weights: Weights, progress: Progress | None
    ) -> int:
        send = await self._prepare(fields, weights, taker := Taker(), progress)
        if taker.sharded_on is None:
            return await send()
        outcome: list[Any] = [ErrorInfo(code="internal", message="the first rank's push failed")]
        try:
            if taker.sends:
                outcome = [await send()]
        except RollserveError as error:
            outcome = [ErrorInfo.of(error)]
        finally:
            share = sys.modules["torch"].distributed.broadcast_object_list
            await asyncio.to_thread(share, outcome, device=taker.sharded_on)
        if isinstance(outcome[0], ErrorInfo):
            raise outcome[0].exception()
        return int(outcome[0])

    async def start(
        self, fields: dict[str, Any], weights: Weights, progress: Progress | None
    ) -> StartedPush:
        send = await self._prepare(fields, weights, taker := Taker(copies=True), progress)

        async def finish() -> int | None:
            return await send() if taker.sends else None

        self._started[fields["policy"]] = task = StartedPush(finish())
        return task

    async def wait(self) -> None:
        if started := list(self._started.values()):
            await asyncio.wait(started)
        self._raise_unheard_failure()

    def _raise_unheard_failure(self) -> None:
        for policy, each in self._started.items():
            if each.done() and not (each.asked or each.cancelled()) and (error := each.exception()):
                error.add_note(f"This is from an earlier start_push to {policy!r}.")
                raise error

    async def _prepare(
        self, fields: dict[str, Any], weights: Weights, taker: Taker, progress: Progress | None
    ) -> Callable[[], Awaitable[int]]:
        push, retries = parse(Push, fields | {"config": {}}), RetryBudget(self._retry_seconds)
        if earlier := self._started.get(push.policy):
            await asyncio.wait([earlier])
        tied = False
        if weights[1] is None and await asyncio.to_thread(is_whole_model, weights[0]):
            status: Status = await retries.attempts()(self._status)
            taker.dtype, tied = status.dtype, status.tied_head
        try:
            payload = await asyncio.to_thread(open_weights, *weights, taker, tied)
            push = parse(Push, fields | {"config": payload.config})
            self._raise_unheard_failure()  # Only now, since every rank must take part in gathering.
        except RollserveError as error:
            if taker.sharded_on is None or (taker.copies and taker.sends):
                raise
            failure = error  # The other ranks are waiting to hear of it.

            async def fail() -> int:
                raise failure

            return fail
        return lambda: self._send(
            push, payload, progress or _report_when_slow(push.policy), retries
        )

    async def _status(self) -> Status:
        status = Status(**await self._transport.call("GetStatus", {}))
        if status.limits is None:
            raise UnavailableError("the first replica is still starting")
        return status

    async def _send(
        self, push: Push, payload: Payload, progress: Progress, retries: RetryBudget
    ) -> int:
        request, baseline = push.model_dump(exclude_none=True), None
        if self._deltas and payload.config == FULL_WEIGHTS:
            baseline, self._baseline = self._baseline, {}  # No two pushes share it.
        try:
            async for attempt in retries.attempts():
                with attempt:
                    if payload.size > limits.PART_BYTES:
                        reply = await self._uploader.send(request, payload, baseline, progress)
                    else:
                        whole = bytes(await asyncio.to_thread(payload.read, 0, payload.size))
                        await asyncio.to_thread(payload.check_unchanged)
                        reply = await self._transport.call("Push", request | {"weights": whole})
                        progress(payload.size, payload.size)
        finally:
            self._baseline = baseline or self._baseline
        published = Published.model_validate(reply)
        for warning in published.warnings or []:
            warnings.warn(f"pushing {push.policy}: {warning}", stacklevel=2)
        return published.version


def _report_when_slow(policy: str) -> Progress:
    reported_at = time.monotonic()

    def report(sent: int, total: int) -> None:
        nonlocal reported_at
        if sent < total and time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            done = f"{sent // limits.MIB} of {total // limits.MIB} MiB"
            print(f"rollserve: pushing {policy}: {done}", file=sys.stderr, flush=True)

    return report
