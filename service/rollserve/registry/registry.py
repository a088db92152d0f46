"""The one writer of policy state, and the meeting point of ingresses and replicas.

It holds nothing that it cannot rebuild from the store and from their next reports.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from prometheus_client.core import Metric

from rollserve import logs
from rollserve.core import holds
from rollserve.core.calls import PauseFleet
from rollserve.core.data_port import Access
from rollserve.core.jobs import PauseNotice
from rollserve.core.messages import (
    Claim,
    DesiredState,
    Exchanged,
    FleetState,
    IngressReport,
    Lease,
    LeaseRequest,
    Release,
)
from rollserve.core.model import ModelIdentity, ModelRecord
from rollserve.core.policies import BASE, VersionId, split_reference
from rollserve.core.status import Limits, ReplicaStatus, Scale, Status
from rollserve.core.tasks import Signal, spawn, wait_at_most
from rollserve.core.updates import Placements, WeightState
from rollserve.errors import (
    RollserveError,
    UnavailableError,
)
from rollserve.registry.admin import Admin
from rollserve.registry.episodes import Episodes
from rollserve.registry.leases import Leases
from rollserve.registry.members import Members
from rollserve.registry.metrics import Family, FleetMetrics, flatten
from rollserve.registry.objects import Objects
from rollserve.registry.publisher import Publisher
from rollserve.registry.retention import Retention
from rollserve.registry.rolling_update import RollingUpdate
from rollserve.registry.scaling import Rules, Scaler
from rollserve.registry.space import Space
from rollserve.registry.uploads import Uploads
from rollserve.settings import Settings
from rollserve.store.catalog import Catalog
from rollserve.store.holds import Holds
from rollserve.store.layout import Store, location
from rollserve.weights import adapters

_POLL_SECONDS = 1.0
_SWEEP_SECONDS = 2.0
_EPISODE_SWEEP_SECONDS = 30.0
_ORPHAN_SWEEP_SECONDS = 3600.0
# Shorter than the idle timeout of common load balancers.
_SETTLE_SECONDS = 50.0
_GLANCE_SECONDS = 0.05
# A step of a rolling update looks at every replica, so a large fleet takes them less often.
_STEP_SECONDS_PER_REPLICA = 1e-4
_METRICS_PER_SECOND = 50
# Uploads must not keep a rollout's look-up waiting for a thread.
_THREADS = 128


class Registry:
    """Other processes call its public methods, and those of its public parts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._changed = Signal()
        self._step_due = asyncio.Event()
        self._store = store = Store(location(settings))
        self._record = store.model()
        self._holds = Holds(store)
        self._leases = Leases(time.monotonic, settings.max_queued_samples)
        self.catalog = catalog = Catalog(store, self._on_new_version)
        self.objects = Objects(store, location(settings))
        self.episodes = Episodes(settings, store.bucket)
        self.retention = Retention(settings, catalog, self._holds, self._leases, self.episodes)
        self._space = space = Space(store.bucket, catalog)
        self.publisher = Publisher(
            catalog, self.retention, store.bucket, space, self._model, settings
        )
        self.uploads = Uploads(store.bucket, self.publisher, time.monotonic)
        parts = catalog, self._holds, self._leases, self.retention, self.publisher, self.uploads
        self.admin = Admin(*parts, self.episodes, space, self._model, self.status, self._set_pause)
        self._members = Members(time.monotonic)
        self._metrics = FleetMetrics(time.monotonic)
        self._scaler = Scaler(time.monotonic)
        self._rolling_update: RollingUpdate | None = None
        if settings.full_weights:
            self._rolling_update = RollingUpdate(
                catalog, self._members, self._leases, self._seats, self._changed.send
            )
        self._scale: Scale | None = None
        self._chores: list[asyncio.Task[None]] = []

    # The fleet

    async def status(self) -> Status:
        ingresses, pause = self._members.ingresses.values(), self._pause()
        replicas = self._members.statuses(self.catalog.newest_versions())
        waits = [report.oldest_wait for report in ingresses if report.oldest_wait]
        status = Status(
            model=self._settings.model,
            served_model_name=self._settings.model_name,
            tuned=self._settings.tuned,
            full_weights=self._settings.full_weights,
            running_rollouts=len(self._leases),
            open_samples=self._leases.samples,
            waiting_samples=sum(report.waiting_samples for report in ingresses),
            oldest_wait=max(waits, key=lambda each: each.seconds, default=None),
            ingresses=len(ingresses),
            scale=self._scale,
            pause=pause if pause.mode else None,
            keys_fault=next(filter(None, (each.keys_fault for each in ingresses)), None),
            replicas=replicas,
        )
        if self._record is not None:
            card = self._record.card
            status.revision, status.dtype = card.identity.revision, card.dtype
            status.tied_head = any(each.tied_to for each in self._record.tensors.values())
            status.limits = Limits(
                **card.model_dump(), max_adapter_bytes=adapters.max_adapter_bytes(self._record)
            )
        return status

    async def metrics(self) -> tuple[Status, list[VersionId], list[Metric]]:
        self._metrics.add("registry", flatten(self.publisher.meters.registry.collect()))
        families = self._metrics.families(self._members.replicas)
        return await self.status(), self.catalog.newest_versions(), families

    async def wanted_replicas(self, rules: Rules, present: int) -> int:
        rules = replace(
            rules, min_replicas=max(rules.min_replicas, self._settings.min_replicas or 0)
        )
        reserved = sum(each.replicas for each in self._holds.current(holds.Reservation))
        # Nothing can be checked or pushed until one replica has described the model.
        for_episodes = math.ceil(sum(e.cache_wanted for e in self._members.replicas.values()))
        floor = max(reserved, for_episodes, 0 if self._record else 1)
        wanted = self._scaler.decide(rules, present, self._leases.take_peak_samples(), floor)
        if self._scale is None or wanted != self._scale.wanted_replicas:
            logs.tell("scaling", present=present, wanted=wanted, samples=self._leases.samples)
        self._scale = Scale(**vars(rules), wanted_replicas=wanted, reserved_replicas=reserved)
        return wanted

    # Ingresses

    async def look_up(self, policy: str) -> None:
        """Brings what `policy` stands for up to date with the store, ahead of a lease on it."""
        name, number = split_reference(policy)
        manifest = await self.catalog.resolve(name, number)
        if number is not None:
            await self.retention.protect(manifest.id)

    async def exchange(
        self, ingress: str, report: IngressReport | None, calls: Sequence[LeaseRequest | Release]
    ) -> Exchanged:
        """It waits for nothing, since the ingress's leases lapse without it."""
        if report is not None:
            self._leases.renew(ingress, report.claims, report.complete)
            self._members.note_ingress(ingress, replace(report, claims={}))
            self._metrics.add(ingress, report.metrics)
        answers: list[Lease | RollserveError | None] = []
        for call in calls:
            try:
                answers.append(self._answer(ingress, call))
            except RollserveError as error:
                answers.append(error)
        return Exchanged(self._fleet_state(), answers, self._leases.in_step(ingress))

    async def poll_fleet_state(
        self, ingress: str, pause: PauseNotice, placements: Placements | None
    ) -> tuple[FleetState, set[str]]:
        """Also gives the ids of the rollouts that the ingress must abort."""
        aborts = self._leases.take_aborts(ingress)
        state = self._fleet_state()
        if not (aborts or state.pause.supersedes(pause) or state.placements != placements):
            await self._next_change()
        return self._fleet_state(), aborts | self._leases.take_aborts(ingress)

    async def abort_rollout(self, request_id: str, anyones: bool) -> None:
        while not (self._members.complete or self._leases.named(request_id, anyones)):  # noqa: ASYNC110
            await asyncio.sleep(_GLANCE_SECONDS)
        self._leases.abort(request_id, anyones)
        self._changed.send()

    # Replicas

    async def identity(self) -> ModelIdentity | None:
        return self._record.card.identity if self._record else None

    async def record_model(self, record: ModelRecord) -> None:
        await asyncio.to_thread(self._store.record_model, record)
        self._record = record
        self._changed.send()

    async def read_reference(self, key: str) -> bytes | None:
        return await asyncio.to_thread(self._store.bucket.read, f"references/{key}.json")

    async def keep_reference(self, key: str, data: bytes) -> None:
        await asyncio.to_thread(self._store.bucket.replace, f"references/{key}.json", data)

    async def report(
        self,
        report: ReplicaStatus,
        metrics: list[Family] | None = None,
        state: WeightState | None = None,
        port: Access | None = None,
    ) -> int:
        """Returns how many reports may go by without metrics, which are the costly part."""
        before = self._members.replicas.get(report.id)
        if before is not None and report.generated_tokens > before.generated_tokens:
            self._leases.note_progress()
        if state != self._members.states.get(report.id):
            self._step_due.set()
        if state is not None and state.failure is not None:
            await self.publisher.note_corrupt(state.failure.version)
        self._members.note_replica(report, state, port)
        if metrics is not None:
            self._metrics.add(report.id, metrics)
        return len(self._members.replicas) // _METRICS_PER_SECOND

    async def retire(self, replica: str, metrics: list[Family]) -> None:
        self._metrics.add(replica, metrics)
        self._members.remove(replica)

    async def poll_desired_state(self, known: DesiredState) -> DesiredState:
        if self._desired_state() == known:
            await self._next_change()
        return self._desired_state()

    async def find_parent(self, replica: str) -> Access | None:
        return self._members.parent(replica)

    async def _set_pause(self, call: PauseFleet | None) -> holds.Pause:
        await self._holds.set_pause(call)
        self._changed.send()
        logs.tell("paused" if call else "resumed", **dict(call or {}))
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (pause := self._pause()).mode and not pause.settled and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_GLANCE_SECONDS)
        return pause

    def _seats(self) -> int:
        return self._record.card.max_sequences if self._record else 1

    def _model(self) -> ModelRecord:
        if self._record is None:
            raise UnavailableError("the first replica is still starting")
        return self._record

    def _answer(self, ingress: str, call: LeaseRequest | Release) -> Lease | None:
        if isinstance(call, Release):
            self._leases.end(ingress, call.id)
            return None
        lease = Lease(None, {})
        if call.origin.policy is not None:
            manifest = self.catalog.find(*split_reference(call.origin.policy))
            if self._rolling_update is None:
                self._model().card.check_takes_adapters()
            lease = Lease(manifest.id, manifest.metadata)
        if self._rolling_update is not None:
            self._rolling_update.check_is_newest(lease.version or BASE)
        versions = frozenset([lease.version] if lease.version else [])
        claim = Claim(call.origin, versions, call.samples, lease.version or BASE, call.yields)
        self._leases.grant(ingress, call.id, claim)
        return lease

    def _pause(self) -> holds.Pause:
        if (notice := self._holds.pause).mode is None:
            return holds.Pause()
        return holds.Pause(**dict(self._holds.stored_pause), settled=self._members.settled(notice))

    def _fleet_state(self) -> FleetState:
        may_sleep = self._scale is not None and self._scale.min_replicas == 0
        card = self._record.card if self._record else None
        placements = self._rolling_update.placements if self._rolling_update else None
        ingresses, crowding = len(self._members.ingresses), self._space.crowding
        return FleetState(card, self._holds.pause, may_sleep, ingresses, placements, crowding)

    def _desired_state(self) -> DesiredState:
        plan = self._rolling_update.plan if self._rolling_update else None
        return DesiredState(self.catalog.newest_versions(), self._holds.pause, plan)

    async def _next_change(self) -> None:
        if not self._chores:  # Ray runs the constructor outside the actor's event loop.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
            self._chores = [
                spawn(logs.repeat(self._drop_stale, _SWEEP_SECONDS)),
                spawn(logs.repeat(self.retention.sweep, _SWEEP_SECONDS)),
                spawn(logs.repeat(self._space.watch, _SWEEP_SECONDS)),
                spawn(logs.repeat(self.episodes.sweep, _EPISODE_SWEEP_SECONDS)),
                spawn(logs.repeat(self.catalog.remove_orphans, _ORPHAN_SWEEP_SECONDS)),
            ]
            if self._rolling_update is not None:
                self._chores.append(spawn(logs.repeat(self._step_update, 0)))
        await self._changed.wait(_POLL_SECONDS)

    def _on_new_version(self) -> None:
        self._step_due.set()
        self._changed.send()

    async def _step_update(self) -> None:
        assert self._rolling_update is not None
        await wait_at_most(self._step_due, _GLANCE_SECONDS)
        await asyncio.sleep(len(self._members.replicas) * _STEP_SECONDS_PER_REPLICA)
        self._step_due.clear()
        self._rolling_update.step()

    async def _drop_stale(self) -> None:
        self._leases.drop_stale()
        self._members.drop_stale()
        self._metrics.drop_stale()
        await self.uploads.drop_stale()
