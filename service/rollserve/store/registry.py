"""The one writer of policy state, and the meeting point of ingresses and replicas.

It holds nothing that it cannot rebuild from the store and from their next reports.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollserve.core import adapters
from rollserve.core.leases import Leases
from rollserve.core.lora_config import read_config
from rollserve.core.model import ModelCard, ModelIdentity, ModelRecord
from rollserve.core.policies import (
    PolicyInfo,
    PolicyList,
    Published,
    Push,
    Upload,
    UploadRequest,
    VersionId,
    check_name,
    split_reference,
)
from rollserve.core.status import Limits, ReplicaStatus, Status
from rollserve.core.tasks import spawn, uninterrupted
from rollserve.core.tensors import TensorFile
from rollserve.errors import TooLargeError, UnavailableError
from rollserve.settings import Settings
from rollserve.store.catalog import Catalog
from rollserve.store.layout import Store, location
from rollserve.store.uploads import Uploads

_POLL_SECONDS = 1.0
_SWEEP_SECONDS = 2.0
_REPORT_LIFE_SECONDS = 10.0
_SHARED_VERSIONS = 2

_log = logging.getLogger(__name__)

Share = Callable[[Sequence[Any]], list[Any]]
"""Turns the parts of a file into handles through which replicas read them."""


@dataclass(frozen=True)
class Grant:
    """What a rollout runs on."""

    card: ModelCard
    version: VersionId | None
    metadata: dict[str, Any]


@dataclass(frozen=True)
class News:
    """What an ingress hears back."""

    aborts: list[str]
    ready_replicas: int
    identity: ModelIdentity | None


class Registry:
    def __init__(self, settings: Settings, share: Share) -> None:
        self._settings = settings
        self._share = share
        self._store = Store(location(settings))
        self._record = self._store.model()
        self._catalog = Catalog(self._store, self._announce)
        self._uploads = Uploads(time.monotonic)
        self._leases = Leases(time.monotonic)
        self._reports: dict[str, tuple[ReplicaStatus, float]] = {}
        self._shared: dict[VersionId, asyncio.Task[list[Any]]] = {}
        self._changed = asyncio.Event()
        self._sweeper: asyncio.Task[None] | None = None

    # Pushes and policies

    async def push(self, push: Push, parts: list[bytes]) -> Published:
        return await uninterrupted(self._publish(push, parts))

    async def begin_upload(self, request: UploadRequest) -> Upload:
        read_config(request.config)
        limit = adapters.max_adapter_bytes(self._model())
        if request.size > limit:
            raise TooLargeError(
                f"the weights have {request.size} bytes, but no adapter for this model within "
                f"max_lora_rank has more than {limit}"
            )
        return self._uploads.begin(request)

    async def put_part(self, upload_id: str, index: int, data: bytes) -> None:
        self._uploads.put(upload_id, index, data)

    async def commit_upload(self, upload_id: str) -> Published:
        return await self.push(*self._uploads.take(upload_id))

    async def cancel_upload(self, upload_id: str) -> None:
        self._uploads.cancel(upload_id)

    async def policies(self) -> PolicyList:
        return PolicyList(policies=await self._catalog.describe_all())

    async def policy(self, name: str) -> PolicyInfo:
        return await self._catalog.describe(check_name(name))

    async def delete_policy(self, name: str) -> PolicyInfo:
        return await uninterrupted(self._catalog.delete(check_name(name)))

    async def status(self) -> Status:
        status = Status(
            model=self._settings.model,
            tuned=self._settings.tuned,
            running_rollouts=len(self._leases),
            replicas=[report for _, (report, _) in sorted(self._reports.items())],
        )
        if self._record is not None:
            card = self._record.card
            status.revision, status.dtype = card.identity.revision, card.dtype
            status.limits = Limits(
                **card.model_dump(), max_adapter_bytes=adapters.max_adapter_bytes(self._record)
            )
        return status

    # Ingresses

    async def begin_rollout(self, ingress: str, request_id: str, policy: str | None) -> Grant:
        card = self._model().card
        if policy is None:
            grant = Grant(card, None, {})
        else:
            manifest = await self._catalog.resolve(*split_reference(policy))
            card.check_takes_adapters()
            grant = Grant(card, manifest.id, manifest.metadata)
        self._leases.begin(ingress, request_id, grant.version)
        return grant

    async def end_rollout(self, ingress: str, request_id: str) -> None:
        self._leases.end(ingress, request_id)

    async def abort_rollout(self, request_id: str) -> None:
        self._leases.abort(request_id)
        self._announce()

    async def poll_news(self, ingress: str, running: Mapping[str, VersionId | None]) -> News:
        self._leases.renew(ingress, running)
        if not (aborts := self._leases.take_aborts(ingress)):
            await self._next_change()
            aborts = self._leases.take_aborts(ingress)
        ready = sum(report.state == "ready" for report, _ in self._reports.values())
        return News(aborts, ready, await self.identity())

    # Replicas

    async def identity(self) -> ModelIdentity | None:
        return self._record.card.identity if self._record else None

    async def record_model(self, record: ModelRecord) -> None:
        await asyncio.to_thread(self._store.record_model, record)
        self._record = record

    async def report(self, report: ReplicaStatus) -> None:
        self._reports[report.id] = report, time.monotonic()

    async def poll_newest(self, report: ReplicaStatus, known: list[VersionId]) -> list[VersionId]:
        await self.report(report)
        if self._catalog.newest_versions() == known:
            await self._next_change()
        return self._catalog.newest_versions()

    async def fetch(self, version: VersionId) -> tuple[dict[str, Any], list[Any]]:
        """A version's config, and handles to its weights."""
        config = await self._catalog.config(version)
        sharing = self._shared.get(version) or self._start_sharing(version, None)
        try:
            return config, await asyncio.shield(sharing)
        except Exception:
            self._shared.pop(version, None)
            raise

    def _model(self) -> ModelRecord:
        if self._record is None:
            raise UnavailableError("the first replica is still starting")
        return self._record

    async def _publish(self, push: Push, parts: list[bytes]) -> Published:
        def check(record: ModelRecord) -> None:
            weights = TensorFile(parts)
            adapters.check_values(adapters.plan(push.config, weights, record), weights)

        await asyncio.to_thread(check, self._model())
        manifest = await self._catalog.publish(push, parts)
        assert manifest.weights is not None
        self._leases.touch(manifest.id)
        self._start_sharing(manifest.id, parts)
        return Published(
            policy=push.policy, version=manifest.version, digest=manifest.weights.digest
        )

    def _start_sharing(
        self, version: VersionId, parts: list[bytes] | None
    ) -> asyncio.Task[list[Any]]:
        async def share() -> list[Any]:
            return await asyncio.to_thread(self._share, parts or await self._catalog.read(version))

        self._shared[version] = sharing = spawn(share())
        self._shared = dict(list(self._shared.items())[-_SHARED_VERSIONS:])
        return sharing

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _next_change(self) -> None:
        # Not in the constructor, which Ray runs outside the actor's event loop.
        self._sweeper = self._sweeper or spawn(self._sweep_for_good())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)

    async def _sweep_for_good(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                await self._sweep()
            except UnavailableError as error:
                _log.warning("retention failed: %s", error)

    async def _sweep(self) -> None:
        self._uploads.drop_stale()
        self._leases.drop_stale()
        oldest = time.monotonic() - _REPORT_LIFE_SECONDS
        self._reports = {key: entry for key, entry in self._reports.items() if entry[1] > oldest}
        keep, keep_idle = self._settings.keep_versions, self._settings.keep_idle_seconds
        for version in await self._catalog.expire(keep, self._leases.idle_seconds, keep_idle):
            self._leases.forget(version)
            self._shared.pop(version, None)
