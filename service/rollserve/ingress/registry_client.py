"""An ingress's line to the registry. Under load, one call carries many rollouts' business.

One exchange is in flight at a time, so nothing that it says overtakes anything. No exchange waits
for the store: look-ups go beside it, and a slow one holds up only the rollouts of its policy.
"""

import asyncio
import uuid
from collections.abc import Callable
from dataclasses import replace

from rollserve.core.messages import (
    Claim,
    FleetState,
    IngressReport,
    Lease,
    LeaseId,
    LeaseRequest,
    Release,
)
from rollserve.core.pacing import breathe
from rollserve.core.tasks import SharedCalls, Signal, spawn
from rollserve.errors import RollserveError, UnavailableError
from rollserve.registry.registry import Registry

_REPORT_SECONDS = 1.0
# Someone is waiting to hear that the fleet has come to rest.
_PAUSED_REPORT_SECONDS = 0.2
_CALLS_AT_ONCE = 1_024

_Answered = Callable[[Lease | RollserveError], None]


class RegistryClient:
    def __init__(self, registry: Registry, report: Callable[[], IngressReport]) -> None:
        """`report` gives a complete report, of which only the changes are sent."""
        self.state = FleetState()
        self._id = uuid.uuid4().hex
        self._registry = registry
        self._changed = Signal()
        self._look_up = SharedCalls(lambda policy: registry.look_up(policy))
        self._report = report
        self._report_due = False
        self._reported: dict[LeaseId, Claim] | None = None
        """What the registry knows, or None if that is in doubt."""
        self._calls: list[tuple[LeaseRequest | Release, _Answered | None]] = []
        self._sending: asyncio.Task[None] | None = None

    async def lease(self, request: LeaseRequest, on_lease: Callable[[Lease], None]) -> None:
        """`on_lease` runs before the next report is made, so no report misses a lease."""
        if request.origin.policy is not None:
            await self._look_up(request.origin.policy)
        failure: asyncio.Future[RollserveError | None] = asyncio.get_running_loop().create_future()

        def on_answer(answer: Lease | RollserveError) -> None:
            if isinstance(answer, Lease):
                on_lease(answer)
            if not failure.done():
                failure.set_result(None if isinstance(answer, Lease) else answer)

        self._call(request, on_answer)
        if error := await failure:
            raise error

    def release(self, lease: LeaseId) -> None:
        self._call(Release(lease), None)

    async def until(self, condition: Callable[[FleetState], object]) -> None:
        while not condition(self.state):
            await self._changed.wait()
            await breathe()

    async def report(self) -> None:
        """Renews this ingress's leases, and returns when that is next due."""
        self._report_due = True
        self._send_soon()
        paused = self.state.pause.mode is not None
        await self._changed.wait(_PAUSED_REPORT_SECONDS if paused else _REPORT_SECONDS)

    async def next_aborts(self) -> set[str]:
        """Returns about once a second, and at once when something has changed."""
        known = self.state.pause, self.state.placements
        state, aborts = await self._registry.poll_fleet_state(self._id, *known)
        self._hear(state)
        return aborts

    def _hear(self, state: FleetState) -> None:
        """Replies come by two ways, so an older one can come later."""
        known = self.state
        pause = state.pause if state.pause.supersedes(known.pause) else known.pause
        self.state = replace(state, card=state.card or known.card, pause=pause)
        if self.state != known:
            self._changed.send()

    def _call(self, call: LeaseRequest | Release, on_answer: _Answered | None) -> None:
        self._calls.append((call, on_answer))
        self._send_soon()

    def _send_soon(self) -> None:
        if self._sending is None or self._sending.done():
            self._sending = spawn(self._send())

    async def _send(self) -> None:
        while self._calls or self._report_due:
            batch, self._calls = self._calls[:_CALLS_AT_ONCE], self._calls[_CALLS_AT_ONCE:]
            calls = [call for call, _ in batch]
            try:
                report = self._changes() if self._report_due else None
                state, answers, in_step = await self._registry.exchange(self._id, report, calls)
            except Exception as error:
                failure = UnavailableError("the registry cannot be reached")
                answers = [error if isinstance(error, RollserveError) else failure] * len(batch)
                self._reported = None
            else:
                self._hear(state)
                if not in_step:
                    self._reported, self._report_due = None, True
            for (call, on_answer), answer in zip(batch, answers, strict=True):
                if self._reported is not None:
                    self._reported.pop(call.id, None)
                if on_answer is not None and answer is not None:
                    on_answer(answer)

    def _changes(self) -> IngressReport:
        self._report_due = False
        report = self._report()
        known, self._reported = self._reported, dict(report.claims)
        if known is None:
            return report
        changed = {key: claim for key, claim in report.claims.items() if known.get(key) != claim}
        return replace(report, claims=changed, complete=False)
