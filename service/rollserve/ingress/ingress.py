"""What all of an ingress's rollouts share, and the upkeep that goes on beside them."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any, Protocol

from rollserve import logs
from rollserve.core import limits
from rollserve.core.caller import Caller
from rollserve.core.jobs import ChunkBatch, Format, GroupJob, ParseJob
from rollserve.core.messages import IngressReport, LeaseId, as_given
from rollserve.core.model import ModelCard
from rollserve.core.pacing import breathe
from rollserve.core.results import Aborted
from rollserve.core.sharing import count, has_room
from rollserve.core.status import Wait, WaitCause
from rollserve.core.tasks import spawn
from rollserve.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    OverloadedError,
    ReplicaLostError,
    RollserveError,
    UnauthorizedError,
    UnavailableError,
)
from rollserve.ingress.lease import RolloutLease
from rollserve.ingress.metrics import RolloutMetrics
from rollserve.ingress.registry_client import RegistryClient
from rollserve.ingress.scheduler import Scheduler
from rollserve.ingress.tokenizer import Tokenizer
from rollserve.registry.metrics import flatten
from rollserve.registry.registry import Registry
from rollserve.settings import Settings

_GLANCE_SECONDS = 0.5
_FORMATS = 32
# Replicas hand samples back sooner than this, with every token that they generated.
_PAUSE_GRACE_SECONDS = 5.0


class Fleet(Protocol):
    def replicas(self) -> Sequence[str]:
        """Those that take groups now."""

    def generate(self, replica: str, job: GroupJob) -> AsyncGenerator[ChunkBatch]:
        """Raises ReplicaLostError if the replica dies."""

    async def recall(self, replica: str, job_ids: set[str]) -> None:
        """Has it hand those groups back, if it still runs them."""

    async def parse(self, job: ParseJob) -> list[dict[str, Any]]:
        """On any replica, since the parsers are vLLM's."""

    async def describe_format(
        self, tools: list[Any] | None, variables: dict[str, Any]
    ) -> Format: ...


class OpenRollout(Protocol):
    lease: RolloutLease
    received_at: float
    started: bool

    @property
    def generating(self) -> bool:
        """It has started, and a pause is not holding all that is left of it."""

    @property
    def waiting_samples(self) -> int: ...

    def interrupt(self, cause: str | RollserveError) -> None:
        """With an abort's cause, or with the error for the groups that are left."""


class Ingress:
    def __init__(self, settings: Settings, registry: Registry, fleet: Fleet) -> None:
        self.settings = settings
        self.fleet = fleet
        self.registry = RegistryClient(registry, self._report)
        self.tokenizer = Tokenizer(settings)
        self.metrics = RolloutMetrics()
        self.keys_fault: str | None = None
        self.quarantine = asyncio.Lock()
        # A replica may first have to start, and then to finish its rollouts on older weights.
        wait = settings.capacity_timeout_seconds + settings.longest_rollout_seconds
        self.scheduler = Scheduler(fleet.replicas, lambda: self.registry.state, wait)
        self._actor = registry
        self._open: dict[str, dict[int, OpenRollout]] = {}
        self._counts: Counter[str] = Counter()
        self._formats: dict[str, Format] = {}
        self._served_at = self._unpaused_at = time.monotonic()

    @property
    def ready(self) -> bool:
        serving = self.fleet.replicas() or self.registry.state.may_sleep
        return bool(serving) and self.tokenizer.loaded

    @property
    def busy(self) -> bool:
        return bool(self._open)

    async def card(self) -> ModelCard:
        with suppress(TimeoutError):  # This ingress may have just started.
            async with asyncio.timeout(_GLANCE_SECONDS):
                await self.registry.until(lambda state: state.card)
        if self.registry.state.card is None:
            raise UnavailableError("the first replica is still starting")
        return self.registry.state.card

    def add(self, rollout: OpenRollout) -> None:
        request_id, part = rollout.lease.id
        if part in self._open.get(request_id, ()):
            raise ConflictError(f"the rollout {as_given(request_id)!r} is still running")
        if not has_room(
            self._counts, caller := rollout.lease.origin.caller, 1, limits.ROLLOUTS_PER_INGRESS
        ):
            raise OverloadedError(f"this ingress has {self._counts.total()} rollouts open")
        self._open.setdefault(request_id, {})[part] = rollout
        count(self._counts, caller, 1)

    def remove(self, lease: LeaseId) -> None:
        count(self._counts, self._open[lease.request_id].pop(lease.part).lease.origin.caller, -1)
        if not self._open[lease.request_id]:
            del self._open[lease.request_id]

    async def abort(self, request_id: str, caller: Caller) -> Aborted:
        """Other ingresses may have the rollout, or further parts of it."""
        given, _, owner = request_id.partition("/")
        if owner and caller.role != "admin":
            raise ForbiddenError("only an admin may name whose rollout it aborts")
        found = self._abort_here(own := (Caller(name=owner) if owner else caller).own(given))
        with suppress(*(NotFoundError, UnavailableError) if found else ()):
            await self._actor.abort_rollout(own, caller.role == "admin" and not (owner or found))
        return Aborted(request_id=request_id)

    def revoke(self, callers: set[str]) -> None:
        for rollout in self._rollouts() if callers else ():
            if rollout.lease.origin.caller in callers:
                rollout.interrupt(UnauthorizedError("the key has been revoked"))

    async def stream_format(self, tools: list[Any] | None, variables: dict[str, Any]) -> Format:
        """The parsers are vLLM's, so a replica tells how their format looks."""
        key = repr((bool(tools), variables))
        if key not in self._formats:
            try:
                found = await self.fleet.describe_format(tools, variables)
            except ReplicaLostError:
                return Format(bare=None)
            self._formats = dict(list(self._formats.items())[-_FORMATS:]) | {key: found}
        return self._formats[key]

    async def keep_up(self) -> None:
        """Renews this ingress's leases, and acts on what the registry knows. Never returns."""
        await asyncio.gather(
            logs.repeat(self.registry.report, 0),
            logs.repeat(self._take_news, 0),
            logs.repeat(self._load_tokenizer, _GLANCE_SECONDS),
            logs.repeat(self._end_the_overdue, _GLANCE_SECONDS),
            logs.repeat(self._rebalance, _GLANCE_SECONDS),
        )

    async def _rebalance(self) -> None:
        for replica, job_ids in self.scheduler.rebalance().items():
            spawn(self.fleet.recall(replica, job_ids))

    def _rollouts(self) -> list[OpenRollout]:
        return [rollout for parts in self._open.values() for rollout in parts.values()]

    def _abort_here(self, request_id: str) -> bool:
        for rollout in (parts := self._open.get(request_id, {})).values():
            rollout.interrupt("aborted")
        return bool(parts)

    def _report(self) -> IngressReport:
        rollouts = self._rollouts()
        return IngressReport(
            claims={each.lease.id: each.lease.claim() for each in rollouts if each.lease.current},
            complete=True,
            generating=any(each.generating for each in rollouts),
            pause=self.registry.state.pause,
            waiting_samples=sum(each.waiting_samples for each in rollouts),
            metrics=flatten(self.metrics.registry.collect()),
            keys_fault=self.keys_fault,
            oldest_wait=self._oldest_wait(rollouts),
        )

    def _oldest_wait(self, rollouts: list[OpenRollout]) -> Wait | None:
        cause: WaitCause
        if self.registry.state.pause.mode:
            cause, held = "pause", [each for each in rollouts if not each.generating]
        else:
            cause = "admission" if self.fleet.replicas() else "replica"
            held = [each for each in rollouts if not each.started]
        waits = [self.scheduler.oldest_wait(), *((each.received_at, cause) for each in held)]
        oldest = min(filter(None, waits), default=None)
        return Wait(seconds=time.monotonic() - oldest[0], cause=oldest[1]) if oldest else None

    async def _take_news(self) -> None:
        for request_id in await self.registry.next_aborts():
            self._abort_here(request_id)
        self.scheduler.dispatch_soon()

    async def _load_tokenizer(self) -> None:
        if (card := self.registry.state.card) is not None:
            await self.tokenizer.load(card.identity)

    async def _end_the_overdue(self) -> None:
        """Ends rollouts that no replica came for, or that outlast a pause which aborts."""
        now, timeout = time.monotonic(), self.settings.capacity_timeout_seconds
        if self.fleet.replicas():
            self._served_at = now
        if self.registry.state.pause.mode != "abort":
            self._unpaused_at = now
        if now - self._served_at <= timeout and now - self._unpaused_at <= _PAUSE_GRACE_SECONDS:
            return
        for rollout in self._rollouts():
            if now - max(self._served_at, rollout.received_at) > timeout:
                rollout.interrupt(UnavailableError(f"no replica was ready within {timeout:g} s"))
            elif now - self._unpaused_at > _PAUSE_GRACE_SECONDS and rollout.generating:
                rollout.interrupt("paused")
            await breathe()
