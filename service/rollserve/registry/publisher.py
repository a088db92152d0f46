"""Takes weights from a trainer into the store, and from there to the replicas."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rollserve import logs
from rollserve.core import adapters, limits
from rollserve.core.lora_config import read_config
from rollserve.core.model import ModelRecord
from rollserve.core.policies import Published, Push, Rollback, Upload, UploadRequest, VersionId
from rollserve.core.tasks import spawn
from rollserve.core.tensors import TensorFile
from rollserve.errors import BadRequestError, RollserveError, TooLargeError, UnavailableError
from rollserve.registry.tally import PushMeters
from rollserve.registry.uploads import Arriving, Part, Share, Uploads
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket
from rollserve.store.catalog import Catalog

_SHARED_VERSIONS = 2


class Publisher:
    def __init__(
        self,
        catalog: Catalog,
        bucket: Bucket,
        share: Share,
        model: Callable[[], ModelRecord],
        settings: Settings,
    ) -> None:
        self.meters = PushMeters()
        self.uploads = Uploads(bucket, share, time.monotonic)
        self._catalog = catalog
        self._share = share
        self._model = model
        self._reserved_names = {settings.model, settings.model_name}
        self._shared: dict[VersionId, asyncio.Future[list[Part]]] = {}

    async def push(self, push: Push, weights: Any) -> Published:
        if not len(weights):
            raise BadRequestError("the weights are empty")
        starts = range(0, len(weights), limits.PART_BYTES)
        parts = (memoryview(weights)[start : start + limits.PART_BYTES] for start in starts)
        return await self._push_parts(UploadRequest(**dict(push), size=len(weights)), parts, None)

    async def rollback(self, policy: str, request: Rollback) -> Published:
        await self._catalog.catch_up(policy)
        done = self._catalog.published_under(policy, request.idempotency_key)
        if done is not None and done.weights and done.rollback_of == request.version:
            return Published(policy=policy, version=done.version, digest=done.weights.digest)
        old = self._catalog.find(policy, request.version)
        assert old.weights is not None
        again = UploadRequest(
            **old.model_dump(include={"policy", "config", "metadata"}),
            **request.model_dump(exclude={"version"}),
            size=old.weights.size,
        )
        return await self._push_parts(again, self._catalog.read(old.id), old.version)

    async def begin(self, request: UploadRequest, replace: bool = True) -> Upload:
        with self._counting_failure(request.policy):
            if request.policy in self._reserved_names:
                raise BadRequestError(
                    f"{request.policy!r} is the base model's name; choose another"
                )
            read_config(request.config)
            self._model().card.check_takes_adapters()
            if request.size > (limit := adapters.max_adapter_bytes(self._model())):
                raise TooLargeError(
                    f"the weights have {request.size} bytes, but no adapter for this model within "
                    f"max_lora_rank has more than {limit}"
                )
            upload = await self.uploads.begin(request, replace)
        return Upload(upload_id=upload.id, part_size=limits.PART_BYTES)

    async def put_part(self, upload_id: str, index: int, data: Any) -> None:
        upload = self.uploads.find(upload_id)
        try:
            await upload.put(index, data)
        except UnavailableError:
            with self._counting_failure(upload.request.policy):
                await self.uploads.cancel(upload_id)
                raise

    async def commit(self, upload_id: str, rollback_of: int | None = None) -> Published:
        upload = self.uploads.take(upload_id)
        with self._counting_failure(upload.request.policy):
            finishing = spawn(upload.finish())
            try:
                await asyncio.to_thread(self._check, upload)
                weights = await finishing
            except Exception:
                await asyncio.gather(finishing, return_exceptions=True)
                await upload.discard()
                raise
            manifest = await self._catalog.publish(upload.request, weights, rollback_of)
        shared = asyncio.get_running_loop().create_future()
        shared.set_result(upload.parts())
        self._keep_shared(manifest.id, shared)
        seconds = time.monotonic() - upload.began_at
        self.meters.note_published(seconds)
        logs.tell("published", **manifest.id._asdict(), bytes=weights.size, seconds=seconds)
        return Published(policy=manifest.policy, version=manifest.version, digest=weights.digest)

    async def fetch(self, version: VersionId) -> tuple[dict[str, Any], list[Any]]:
        """A version's config, and handles to its weights."""
        manifest = await self._catalog.manifest(version)
        if (sharing := self._shared.get(version)) is None:
            parts = map(self._share, self._catalog.read(version))
            self._keep_shared(version, sharing := spawn(asyncio.to_thread(list, parts)))
        try:
            return manifest.config, [part.handle for part in await asyncio.shield(sharing)]
        except Exception as error:
            logs.warn("weights cannot be read", **version._asdict(), error=error)
            self.forget(version)
            raise

    def forget(self, version: VersionId) -> None:
        self._shared.pop(version, None)

    async def _push_parts(
        self, request: UploadRequest, parts: Iterator[Any], rollback_of: int | None
    ) -> Published:
        upload = await self.begin(request, replace=False)
        try:
            for index in range(-(-request.size // limits.PART_BYTES)):
                await self.put_part(upload.upload_id, index, await asyncio.to_thread(next, parts))
            return await self.commit(upload.upload_id, rollback_of)
        finally:
            await self.uploads.cancel(upload.upload_id)

    def _check(self, upload: Arriving) -> None:
        weights = TensorFile([part.data for part in upload.parts()])
        adapters.check_values(adapters.plan(upload.request.config, weights, self._model()), weights)

    def _keep_shared(self, version: VersionId, sharing: asyncio.Future[list[Part]]) -> None:
        self._shared[version] = sharing
        self._shared = dict(list(self._shared.items())[-_SHARED_VERSIONS:])

    @contextmanager
    def _counting_failure(self, policy: str) -> Iterator[None]:
        try:
            yield
        except RollserveError as error:
            self.meters.note_failed(error)
            logs.warn("push refused", policy=policy, code=error.code, error=error)
            raise
