"""Decides which group goes to a replica next, for all of an ingress's rollouts.

- A replica is given twice the samples that its engine runs at once, so that it never idles. The
  rest wait here, where a newcomer can overtake them and a new replica can get them.
- A flow that holds less than its share need not wait for room, up to twice that again.
- A group that waits on a replica for its version takes no room there.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import chain

from rollserve.core.jobs import Awaited, Flow
from rollserve.core.messages import FleetState
from rollserve.core.policies import VersionId
from rollserve.core.status import WaitCause
from rollserve.errors import UnavailableError
from rollserve.ingress.balancer import Running, plan_moves
from rollserve.ingress.fair_queue import FairQueue
from rollserve.ingress.routing import Load, Route, Router

_PLACED_AT_ONCE = 8
# Serve does not tell of a new replica.
_REVIEW_SECONDS = 0.1


class OutdatedError(Exception):
    """No replica has the group's full weights, and the group yields to the newer ones."""


@dataclass(eq=False, slots=True)
class Ticket:
    """A group's place, first in the queue and then on a replica."""

    flow: Flow
    route: Route
    max_tokens: int
    yields: bool = False
    replica: str = ""
    load: Load = field(default_factory=Load)
    awaits: Awaited | None = None
    target: str | None = None
    """The replica that it is being moved to."""
    job_id: str | None = None
    """Once it is sent, if it may be moved."""
    queued_at: float = field(default_factory=time.monotonic)
    waiting_since: float | None = None
    """None once it has a token."""

    @property
    def version(self) -> VersionId:
        return VersionId(self.flow.policy, self.flow.version)


class Scheduler:
    def __init__(
        self,
        replicas: Callable[[], Sequence[str]],
        state: Callable[[], FleetState],
        version_wait_seconds: float,
    ) -> None:
        self.router = Router(replicas)
        self._state = state
        self._version_wait_seconds = version_wait_seconds
        self._queue: FairQueue[Ticket] = FairQueue()
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self._placed: set[Ticket] = set()
        self._awaiting_version: defaultdict[VersionId, set[Ticket]] = defaultdict(set)
        self._dispatch_due = self._review_due = False

    @asynccontextmanager
    async def place(self, ticket: Ticket) -> AsyncIterator[None]:
        """Waits until the ticket names a replica, and holds its room there."""
        self._waiting[ticket] = placed = asyncio.get_running_loop().create_future()
        self._queue.push(ticket.flow, ticket)
        self.dispatch_soon()
        try:
            await placed
            self._placed.add(ticket)
            yield
        finally:
            self._placed.discard(ticket)
            self._withdraw(ticket)
            if ticket.replica:
                self.update(ticket, ticket.replica, Load())

    def update(
        self,
        ticket: Ticket,
        replica: str,
        load: Load,
        tokens: int = 0,
        awaits: Awaited | None = None,
    ) -> None:
        """Where the group is, what is left of it, and the tokens that it has been served since."""
        load = Load() if awaits else load
        if load.samples < ticket.load.samples or awaits != ticket.awaits:
            self.dispatch_soon()
        if ticket.replica:
            self.router.add_load(ticket.replica, ticket.load, -1)
        self.router.add_load(replica, load, 1)
        self._queue.charge(ticket.flow, tokens, load.samples - ticket.load.samples)
        if awaits == "version":
            self._awaiting_version[ticket.version].add(ticket)
        elif ticket.awaits == "version":
            self._awaiting_version[ticket.version].remove(ticket)
            if not self._awaiting_version[ticket.version]:
                del self._awaiting_version[ticket.version]
        ticket.replica, ticket.load, ticket.awaits = replica, load, awaits

    def oldest_wait(self) -> tuple[float, WaitCause] | None:
        """Since when the group that has waited longest does so, and for what."""
        tickets = [each for each in chain(self._waiting, self._placed) if each.waiting_since]
        if not tickets:
            return None
        ticket = min(tickets, key=lambda each: each.waiting_since or 0)
        since, loads = ticket.waiting_since or 0, self.router.loads()
        if ticket.replica:
            return since, ticket.awaits or "prefill"
        if not loads:
            return since, "replica"
        return since, "room" if self._able(ticket, loads) else "version"

    def rebalance(self) -> dict[str, set[str]]:
        """By replica, the jobs to recall. While groups wait here, they fill any gap for free."""
        recalls: defaultdict[str, set[str]] = defaultdict(set)
        if self._waiting or len(loads := self.router.loads()) < 2:
            return recalls
        placements = self._state().placements

        def running(ticket: Ticket) -> Running[Ticket]:
            left = ticket.load.tokens // ticket.load.samples
            able = placements.serving.get(ticket.version, ()) if placements else loads
            sizes = ticket.load.samples, len(ticket.route.prompt), ticket.max_tokens - left, left
            targets = able if ticket.job_id and ticket.replica in loads else ()
            return Running(ticket, ticket.target or ticket.replica, *sizes, targets)

        busy = (running(each) for each in self._placed if each.load.samples)
        for ticket, target in plan_moves(busy, loads):
            recalls[ticket.replica].add(ticket.job_id or "")
            ticket.target, ticket.job_id = target, None
        return recalls

    def _withdraw(self, ticket: Ticket) -> None:
        if self._waiting.pop(ticket, None) is not None:
            self._queue.remove(ticket.flow, ticket)

    def dispatch_soon(self) -> None:
        if self._waiting and not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        for _ in range(_PLACED_AT_ONCE):
            if (found := self._next()) is None:
                if self._waiting and not self._review_due:
                    self._review_due = True
                    asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._review)
                return
            ticket, free = found
            if not (placed := self._waiting[ticket]).done():
                wanted = [each for each in free if each == ticket.target]
                replica, ticket.target = self.router.choose(ticket.route, wanted or free), None
                self.update(ticket, replica, ticket.route.load, len(ticket.route.prompt))
                placed.set_result(None)
            self._withdraw(ticket)
        self.dispatch_soon()

    def _next(self) -> tuple[Ticket, list[str]] | None:
        """The first group that can go, and the replicas that would take it."""
        card = self._state().card
        if not self._waiting or card is None or not (loads := self.router.loads()):
            return None
        full_at = 2 * card.max_sequences
        for ticket in self._queue.heads():
            if not (able := self._able(ticket, loads)):
                continue
            free = [each for each in able if loads[each].samples < full_at]
            samples, capacity = ticket.route.load.samples, full_at * len(able)
            if not free and self._queue.within_share(ticket.flow, samples, capacity):
                free = [each for each in able if loads[each].samples < 2 * full_at]
            if free:
                return ticket, free
            if len(able) == len(loads):
                break
        return None

    def _able(self, ticket: Ticket, loads: dict[str, Load]) -> list[str]:
        """The replicas on which the group would not just wait for its version."""
        if (placements := self._state().placements) is not None:
            serving = placements.serving.get(ticket.version, ())
            return [replica for replica in loads if replica in serving]
        # A slot that is being emptied still takes groups that will end before it is.
        others = self._awaiting_version.get(ticket.version, ())
        closed = {each.replica for each in others if each.max_tokens <= ticket.max_tokens}
        return [replica for replica in loads if replica not in closed]

    def _review(self) -> None:
        """Also ends the waits for full weights that no replica is going to hold."""
        self._review_due = False
        self.dispatch_soon()
        if (placements := self._state().placements) is None:
            return
        present = self.router.loads().keys()
        served = {version for version, holders in placements.serving.items() if present & holders}
        overdue = time.monotonic() - self._version_wait_seconds
        for ticket, placed in self._waiting.items():
            if placed.done() or (version := ticket.version) in served:
                continue
            if ticket.yields and placements.newest.supersedes(version):
                placed.set_exception(OutdatedError())
            elif version in placements.failures:
                placed.set_exception(placements.failures[version].exception())
            elif ticket.queued_at < overdue:
                waited = f"{self._version_wait_seconds:g} s"
                placed.set_exception(
                    UnavailableError(f"no replica had version {version.version} within {waited}")
                )
