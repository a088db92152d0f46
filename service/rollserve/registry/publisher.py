"""Admits pushes, and publishes the weights that a receiver has stored."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from rollserve import logs
from rollserve.core.model import ModelRecord
from rollserve.core.policies import (
    BASE,
    FULL_WEIGHTS,
    Published,
    Push,
    Rollback,
    UploadRequest,
    VersionId,
)
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    RollserveError,
    TooLargeError,
    UnavailableError,
)
from rollserve.registry.metrics import PushMetrics
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket
from rollserve.store.catalog import Catalog
from rollserve.store.layout import Index, Weights
from rollserve.store.receiver import Plan
from rollserve.store.weights import Reader, copy_weights, write_file, write_index
from rollserve.weights import adapters, frozen, full_weights, parts
from rollserve.weights.lora_config import doubts, read_config

# A delta is offered while its chain takes less than this many whole models of the store.
_CHAIN_MODELS = 4


class Publisher:
    def __init__(
        self, catalog: Catalog, bucket: Bucket, model: Callable[[], ModelRecord], settings: Settings
    ) -> None:
        self.meters = PushMetrics()
        self._catalog = catalog
        self._bucket = bucket
        self._model = model
        self._reserved_names = {settings.model, settings.model_name}
        self._sole_policy = asyncio.Lock()

    async def admit(self, request: UploadRequest) -> Plan:
        with self._counting_failure(request.policy):
            if request.policy in self._reserved_names:
                raise BadRequestError(
                    f"{request.policy!r} is the base model's name; choose another"
                )
            if request.config == FULL_WEIGHTS:
                self._admit_full_weights(request)
                await self._check_sole_policy(request.policy)
            else:
                request = self._admit_adapter(request)
            await asyncio.to_thread(self._bucket.keep_reserve)
            plan = Plan(request, self._model(), time.time())
            if request.header is None:
                return plan
            await asyncio.to_thread(lambda: replace(plan).checks.require_separable())
            return await asyncio.to_thread(self._with_base, plan, request.header)

    async def publish(
        self,
        push: Push,
        weights: Weights,
        base: VersionId | None,
        began_at: float,
        rollback_of: int | None = None,
    ) -> Published:
        is_full = push.config == FULL_WEIGHTS
        with self._counting_failure(push.policy):
            if await asyncio.to_thread(self._bucket.size, weights.key) is None:
                raise UnavailableError("the pushed weights are not in the store")
            async with self._sole_policy if is_full else nullcontext():
                try:
                    if is_full:
                        await self._check_sole_policy(push.policy)
                except ConflictError:
                    await self._catalog.discard(push.policy, weights)
                    raise
                manifest = await self._catalog.publish(push, weights, rollback_of, base)
        if manifest.weights == weights:  # Otherwise an earlier try had published it.
            self.meters.note_published(seconds := time.time() - began_at)
            logs.tell("published", **manifest.id._asdict(), bytes=weights.size, seconds=seconds)
        warnings = doubts(push.config, self._reserved_names)
        for warning in warnings:
            logs.warn("doubtful push", **manifest.id._asdict(), reason=warning)
        return Published(**manifest.id._asdict(), digest=weights.digest, warnings=warnings or None)

    async def rollback(self, policy: str, request: Rollback) -> Published:
        await self._catalog.catch_up(policy)
        done = self._catalog.published_under(policy, request.idempotency_key)
        if done is not None and done.weights and done.rollback_of == request.version:
            return Published(policy=policy, version=done.version, digest=done.weights.digest)
        old, began_at = self._catalog.find(policy, request.version or None), time.time()
        assert old.weights is not None
        with self._counting_failure(policy):
            await asyncio.to_thread(self._bucket.keep_reserve)
            if request.version == BASE.version:
                fields, weights = await asyncio.to_thread(self._store_base)
            else:
                fields = old.model_dump(include={"config", "metadata"})
                weights = await asyncio.to_thread(copy_weights, self._bucket, old.id, old.weights)
        push = Push(policy=policy, **fields, **request.model_dump(exclude={"version"}))
        return await self.publish(push, weights, None, began_at, request.version)

    def note_refusal(self, policy: str, error: RollserveError) -> None:
        self.meters.note_failed(error)
        logs.warn("push refused", policy=policy, code=error.code, error=error)

    def _store_base(self) -> tuple[dict[str, object], Weights]:
        if self._model().card.full_weights:
            return {"config": FULL_WEIGHTS}, write_index(self._bucket, Index(), 0, {})
        config, data = adapters.neutral(self._model())
        return {"config": config}, write_file(self._bucket, len(data), [data])

    def _with_base(self, plan: Plan, header: str) -> Plan:
        newest = self._catalog.newest(plan.request.policy)
        weights = newest.weights if newest and newest.config == FULL_WEIGHTS else None
        if newest is None or weights is None or not weights.is_indexed:
            return plan
        short = sum(weights.uploads.values()) < _CHAIN_MODELS * weights.size
        if weights.digest != plan.request.base or not short:
            return plan
        try:
            index = Reader(self._bucket, newest.id, weights).index
        except RollserveError:
            return plan
        if index.header != parts.digest(header.encode()).hex():
            return plan
        return replace(plan, base=newest.id, index=index, uploads=weights.uploads)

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

    def _admit_full_weights(self, request: UploadRequest) -> None:
        if not (tensors := self._model().tensors):
            raise BadRequestError(
                "these are a whole model's weights, and this service takes adapters: push a PEFT "
                "model, or start it with full_weights"
            )
        if request.size > (limit := full_weights.max_bytes(tensors)):
            raise TooLargeError(
                f"the weights have {request.size} bytes, but this model has at most {limit}"
            )

    async def _check_sole_policy(self, policy: str) -> None:
        """Two clusters can still make one each. Then both go on, and the last push is served."""
        names = [each.name for each in await self._catalog.describe_all()]
        if names and policy not in names:
            raise ConflictError(
                f"full weights have one policy, and that is {names[0]!r}; push to it, or delete it "
                "first"
            )

    @contextmanager
    def _counting_failure(self, policy: str) -> Iterator[None]:
        try:
            yield
        except RollserveError as error:
            self.note_refusal(policy, error)
            raise
