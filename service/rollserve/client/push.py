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
from rollserve.core.calls import GetStatus
from rollserve.core.policies import FULL_WEIGHTS, NewVersion
from rollserve.core.results import ErrorInfo
from rollserve.core.schema import parse
from rollserve.core.status import Status
from rollserve.errors import RollserveError, UnavailableError

_REPORT_SECONDS = 5.0


class PushOptions(TypedDict, total=False):
    draft: Any
    metadata: Mapping[str, Any] | None
    expected_version: int | None
    progress: Progress | None
    check_base: bool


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

    async def push(self, policy: str, weights: Any, config: Any, options: PushOptions) -> int:
        send = await self._prepare(policy, weights, config, options, taker := Taker())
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
        self, policy: str, weights: Any, config: Any, options: PushOptions
    ) -> StartedPush:
        send = await self._prepare(policy, weights, config, options, taker := Taker(copies=True))

        async def finish() -> int | None:
            return await send() if taker.sends else None

        self._started[policy] = task = StartedPush(finish())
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
        self, policy: str, weights: Any, config: Any, options: PushOptions, taker: Taker
    ) -> Callable[[], Awaitable[int]]:
        fields: dict[str, Any] = {"policy": policy, **options}
        draft, progress = fields.pop("draft", None), fields.pop("progress", None)
        taker.checks_base = fields.pop("check_base", True)
        push, retries = parse(NewVersion, fields | {"config": {}}), RetryBudget(self._retry_seconds)
        if earlier := self._started.get(push.policy):
            await asyncio.wait([earlier])
        tied = False
        if config is None and await asyncio.to_thread(is_whole_model, weights):
            status: Status = await retries.attempts()(self._status)
            taker.dtype, tied = status.dtype, status.tied_head
        try:
            payload = await asyncio.to_thread(open_weights, weights, config, draft, taker, tied)
            push = parse(NewVersion, fields | {"config": payload.config})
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
        status = await self._transport.call(GetStatus())
        if status.limits is None:
            raise UnavailableError("the first replica is still starting")
        return status

    async def _send(
        self, push: NewVersion, payload: Payload, progress: Progress, retries: RetryBudget
    ) -> int:
        baseline = None
        if self._deltas and payload.config == FULL_WEIGHTS:
            baseline, self._baseline = self._baseline, {}  # No two pushes share it.
        try:
            async for attempt in retries.attempts():
                with attempt:
                    published = await self._uploader.send(push, payload, baseline, progress)
        finally:
            self._baseline = baseline or self._baseline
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
