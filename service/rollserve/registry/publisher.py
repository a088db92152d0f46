"""Takes weights from a trainer into the store, and from there to the replicas."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rollserve import logs
from rollserve.core import limits
from rollserve.core.model import ModelRecord
from rollserve.core.policies import (
    BASE,
    FULL_WEIGHTS,
    Published,
    Push,
    Rollback,
    Upload,
    UploadRequest,
    VersionId,
)
from rollserve.core.tasks import spawn
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    RollserveError,
    TooLargeError,
    UnavailableError,
)
from rollserve.registry.metrics import PushMetrics
from rollserve.registry.uploads import AdapterUpload, Part, Share, Uploads
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket
from rollserve.store.catalog import Catalog
from rollserve.store.layout import Manifest, Weights
from rollserve.store.weights import read_part
from rollserve.weights import adapters, frozen, full_weights
from rollserve.weights.full_weights import Scan
from rollserve.weights.lora_config import doubts, read_config
from rollserve.weights.tensors import TensorFile

_SHARED_VERSIONS = 2
_SHARED_PARTS = 16
_PART_SECONDS = 5.0


class Publisher:
    def __init__(
        self,
        catalog: Catalog,
        bucket: Bucket,
        share: Share,
        model: Callable[[], ModelRecord],
        settings: Settings,
    ) -> None:
        self.meters = PushMetrics()
        self.uploads = Uploads(bucket, share, time.monotonic)
        self._catalog = catalog
        self._bucket = bucket
        self._share = share
        self._model = model
        self._reserved_names = {settings.model, settings.model_name}
        self._shared: dict[VersionId, asyncio.Future[list[Part]]] = {}
        self._passing: dict[tuple[VersionId, int], asyncio.Task[Part]] = {}

    async def push(self, push: Push, weights: Any) -> Published:
        if not len(weights):
            raise BadRequestError("the weights are empty")
        request = UploadRequest(**dict(push), size=len(weights))
        return await self._push_parts(request, _split(weights), None)

    async def rollback(self, policy: str, request: Rollback) -> Published:
        await self._catalog.catch_up(policy)
        done = self._catalog.published_under(policy, request.idempotency_key)
        if done is not None and done.weights and done.rollback_of == request.version:
            return Published(policy=policy, version=done.version, digest=done.weights.digest)
        if request.version == BASE.version:
            config, weights = adapters.neutral(self._model())
            fields = request.model_dump(exclude={"version"}) | {"policy": policy, "config": config}
            self._catalog.find(policy, None)
            return await self._push_parts(
                UploadRequest(**fields, size=len(weights)), _split(weights), BASE.version
            )
        old = self._catalog.find(policy, request.version)
        assert old.weights is not None
        again = UploadRequest(
            **old.model_dump(include={"policy", "config", "metadata"}),
            **request.model_dump(exclude={"version"}),
            size=old.weights.size,
        )
        return await self._push_parts(again, self._catalog.read(old.id), old.version)

    async def begin(self, request: UploadRequest, in_one_call: bool = False) -> Upload:
        with self._counting_failure(request.policy, None):
            if request.policy in self._reserved_names:
                raise BadRequestError(
                    f"{request.policy!r} is the base model's name; choose another"
                )
            scan = None
            if request.config == FULL_WEIGHTS:
                scan = await self._admit_full_weights(request)
            else:
                request = self._admit_adapter(request)
            upload = await self.uploads.begin(request, in_one_call, scan)
        return Upload(upload_id=upload.id, part_size=limits.PART_BYTES)

    async def put_part(self, upload_id: str, index: int, data: Any) -> None:
        upload = self.uploads.find(upload_id)
        try:
            await upload.put(index, data)
        except (BadRequestError, UnavailableError) as error:
            if isinstance(error, UnavailableError):
                await self.uploads.cancel(upload_id)
            elif upload.refusal is None:  # Only this part was wrong, and it may come again.
                raise
            with self._counting_failure(upload.request.policy, upload):
                raise

    async def commit(self, upload_id: str, rollback_of: int | None = None) -> Published:
        upload = self.uploads.take(upload_id)
        is_adapter = upload.request.config != FULL_WEIGHTS
        with self._counting_failure(upload.request.policy, upload):
            finishing = spawn(upload.finish())
            try:
                if is_adapter:
                    await asyncio.to_thread(self._check, upload)
                weights = await finishing
            except Exception:
                await asyncio.gather(finishing, return_exceptions=True)
                await upload.discard()
                raise
            manifest = await self._catalog.publish(upload.request, weights, rollback_of)
        if is_adapter:
            shared = asyncio.get_running_loop().create_future()
            shared.set_result(upload.parts())
            self._keep_shared(manifest.id, shared)
        if manifest.weights == weights:  # Otherwise an earlier try had published it.
            self.meters.note_published(seconds := time.monotonic() - upload.began_at)
            logs.tell("published", **manifest.id._asdict(), bytes=weights.size, seconds=seconds)
        warnings = doubts(upload.request.config, self._reserved_names)
        for warning in warnings:
            logs.warn("doubtful push", **manifest.id._asdict(), reason=warning)
        return Published(**manifest.id._asdict(), digest=weights.digest, warnings=warnings or None)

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

    async def fetch_part(self, version: VersionId, index: int) -> tuple[Weights, list[Any]]:
        """Of full weights. Replicas that keep in step share one read of the store."""
        weights, key = (await self._catalog.manifest(version)).weights, (version, index)
        assert weights is not None
        if (sharing := self._passing.get(key)) is None:
            self._passing[key] = sharing = spawn(
                asyncio.to_thread(
                    lambda: self._share(read_part(self._bucket, version, weights, index))
                )
            )
            self._passing = dict(list(self._passing.items())[-_SHARED_PARTS:])
            asyncio.get_running_loop().call_later(
                _PART_SECONDS, lambda: self._passing.pop(key, None)
            )
        try:
            return weights, [(await asyncio.shield(sharing)).handle]
        except Exception:
            self._passing.pop(key, None)
            raise

    async def read_part(self, manifest: Manifest, index: int) -> bytes:
        assert manifest.weights is not None
        if not 0 <= index < (count := limits.part_count(manifest.weights.size)):
            raise BadRequestError(f"{manifest.id} has parts 0 to {count - 1}")
        part = await asyncio.to_thread(
            read_part, self._bucket, manifest.id, manifest.weights, index
        )
        return bytes(part)

    def forget(self, version: VersionId) -> None:
        self._shared.pop(version, None)

    async def _push_parts(
        self, request: UploadRequest, parts: Iterator[Any], rollback_of: int | None
    ) -> Published:
        upload = await self.begin(request, in_one_call=True)
        try:
            for index in range(limits.part_count(request.size)):
                await self.put_part(upload.upload_id, index, await asyncio.to_thread(next, parts))
            return await self.commit(upload.upload_id, rollback_of)
        finally:
            await self.uploads.cancel(upload.upload_id)

    def _admit_adapter(self, request: UploadRequest) -> UploadRequest:
        read_config(config := dict(request.config))
        self._model().card.check_takes_adapters()
        frozen.check(config.pop(frozen.CONFIG_KEY, {}), self._model())
        if request.size > (limit := adapters.max_adapter_bytes(self._model())):
            raise TooLargeError(
                f"the weights have {request.size} bytes, but no adapter for this model within "
                f"max_lora_rank has more than {limit}. If PEFT saved the embeddings beside it, "
                "push it with the SDK or the CLI."
            )
        return request.model_copy(update={"config": config})

    async def _admit_full_weights(self, request: UploadRequest) -> Scan:
        if not (tensors := self._model().tensors):
            raise BadRequestError(
                "these are a whole model's weights, and this service takes adapters: push a PEFT "
                "model, or start it with full_weights"
            )
        if request.size > (limit := full_weights.max_bytes(tensors)):
            raise TooLargeError(
                f"the weights have {request.size} bytes, but this model has at most {limit}"
            )
        for policy in await self._catalog.describe_all():
            if policy.name != request.policy:
                raise ConflictError(
                    f"full weights have one policy, and that is {policy.name!r}; push to it, or "
                    "delete it first"
                )
        return Scan(tensors, request.size)

    def _check(self, upload: AdapterUpload) -> None:
        weights = TensorFile([part.data for part in upload.parts()])
        adapters.check_values(adapters.plan(upload.request.config, weights, self._model()), weights)

    def _keep_shared(self, version: VersionId, sharing: asyncio.Future[list[Part]]) -> None:
        self._shared[version] = sharing
        self._shared = dict(list(self._shared.items())[-_SHARED_VERSIONS:])

    @contextmanager
    def _counting_failure(self, policy: str, upload: AdapterUpload | None) -> Iterator[None]:
        """Parts travel side by side, so one upload can fail several times."""
        try:
            yield
        except RollserveError as error:
            if upload is None or not upload.counted:
                self.meters.note_failed(error)
                logs.warn("push refused", policy=policy, code=error.code, error=error)
            if upload is not None:
                upload.counted = True
            raise


def _split(weights: Any) -> Iterator[Any]:
    starts = range(0, len(weights), limits.PART_BYTES)
    return (memoryview(weights)[start : start + limits.PART_BYTES] for start in starts)
