"""The registry's calls for getting weights into the store, and out again."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from rollserve.core import limits, policies
from rollserve.core.model import ModelRecord
from rollserve.core.policies import VersionId, check_name
from rollserve.core.tasks import uninterrupted
from rollserve.errors import ExpiredError, NotFoundError, RollserveError
from rollserve.registry.leases import Leases
from rollserve.registry.publisher import Publisher
from rollserve.registry.retention import Retention
from rollserve.registry.uploads import Uploads
from rollserve.settings import Settings
from rollserve.store.catalog import Catalog
from rollserve.store.holds import Holds
from rollserve.store.layout import Manifest, Store, Weights, location
from rollserve.store.receiver import Note, Plan, Receiver


class WeightCalls:
    def __init__(
        self, settings: Settings, model: Callable[[], ModelRecord], on_change: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._store = Store(location(settings))
        self._catalog = Catalog(self._store, on_change)
        self._holds = Holds(self._store)
        self._leases = Leases(time.monotonic, settings.max_queued_samples)
        self._retention = Retention(settings, self._catalog, self._holds, self._leases)
        self._publisher = Publisher(self._catalog, self._store.bucket, model, settings)
        self._uploads = Uploads(self._store.bucket, time.monotonic)
        self._receiver = Receiver(self, self._store.bucket)

    # Bytes, for those who cannot reach the store

    async def push(self, push: policies.Push, weights: bytes) -> policies.Published:
        return await self._receiver.push(push, weights)

    async def put_part(self, upload_id: str, index: int, data: bytes) -> None:
        await self._receiver.put_part(upload_id, index, data)

    async def commit_upload(self, upload_id: str) -> policies.Published:
        return await self._receiver.commit_upload(upload_id)

    async def read_part(self, name: str, number: int, index: int) -> bytes:
        return await self._receiver.read_part(name, number, index)

    async def read_object(self, key: str, start: int, size: int) -> bytes | None:
        data = await asyncio.to_thread(self._store.bucket.read_range, key, start, size)
        return None if data is None else bytes(data)

    async def find_store(self) -> tuple[str, float | None]:
        return location(self._settings), await asyncio.to_thread(self._store.stamp)

    # The books

    async def admit_push(self, request: policies.UploadRequest) -> Plan:
        return await self._publisher.admit(request)

    async def begin_upload(self, request: policies.UploadRequest) -> policies.Upload:
        plan = await self.admit_push(request)
        upload_id = await uninterrupted(self._uploads.begin(plan))
        return policies.Upload(upload_id=upload_id, part_size=limits.PART_BYTES, turn=plan.turn)

    async def upload_plan(self, upload_id: str) -> Plan:
        return self._uploads.plan(upload_id)

    async def note_parts(self, upload_id: str, notes: dict[int, Note]) -> None:
        await self._uploads.note(upload_id, notes)

    async def refuse_upload(self, upload_id: str, error: RollserveError) -> None:
        if policy := await uninterrupted(self._uploads.refuse(upload_id, error)):
            self._publisher.note_refusal(policy, error)

    async def close_upload(self, upload_id: str) -> list[Note]:
        return self._uploads.close(upload_id)

    async def cancel_upload(self, upload_id: str) -> None:
        await uninterrupted(self._uploads.cancel(upload_id))

    async def list_uploads(self) -> policies.UploadList:
        return policies.UploadList(uploads=self._uploads.describe())

    async def note_refusal(self, policy: str, error: RollserveError) -> None:
        self._publisher.note_refusal(policy, error)

    async def publish_weights(
        self, push: policies.Push, weights: Weights, base: VersionId | None, began_at: float
    ) -> policies.Published:
        publishing = self._publisher.publish(push, weights, base, began_at)
        return self._touch(await uninterrupted(publishing))

    async def rollback(self, name: str, request: policies.Rollback) -> policies.Published:
        check_name(name)
        with suppress(ExpiredError, NotFoundError):  # An earlier try may have published it.
            await self.manifest(name, request.version)
        return self._touch(await uninterrupted(self._publisher.rollback(name, request)))

    async def manifest(self, name: str, number: int) -> Manifest:
        manifest = await self._catalog.resolve(check_name(name), number)
        await self._retention.protect(manifest.id)
        return manifest

    async def locate(self, version: VersionId) -> Manifest:
        return await self._catalog.manifest(version)

    def _touch(self, published: policies.Published) -> policies.Published:
        self._leases.touch(VersionId(published.policy, published.version))
        return published
