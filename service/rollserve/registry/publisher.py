"""Admits pushes, and publishes the parts that the ingresses have stored."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from rollserve import logs
from rollserve.core import limits
from rollserve.core.calls import BeginUpload, Rollback
from rollserve.core.model import ModelRecord
from rollserve.core.policies import BASE, FULL_WEIGHTS, NewVersion, Published, VersionId
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    RollserveError,
    TooLargeError,
    UnavailableError,
)
from rollserve.registry.metrics import PushMetrics
from rollserve.registry.retention import Retention
from rollserve.registry.space import Space
from rollserve.settings import Settings
from rollserve.store import weights as stored
from rollserve.store.bucket import Bucket
from rollserve.store.catalog import Catalog
from rollserve.store.layout import Index, Weights
from rollserve.weights import adapters, frozen, full_weights, parts
from rollserve.weights.checks import Checks
from rollserve.weights.lora_config import doubts, read_config
from rollserve.weights.tensors import with_length

# A delta is offered while its chain takes less than this many whole models of the store.
_CHAIN_MODELS = 4


@dataclass(frozen=True)
class Plan:
    """A push that has been admitted."""

    request: BeginUpload
    record: ModelRecord
    began_at: float
    caller: str
    base: VersionId | None = None
    """What its patches are from. The next two are that version's."""
    index: Index = field(default_factory=Index)
    weights: Weights | None = None

    @property
    def turn(self) -> int | None:
        return self.base and self.index.deltas % parts.CHAIN

    @cached_property
    def checks(self) -> Checks:
        return self.checks_for(with_length((self.request.header or "").encode()))

    def checks_for(self, header: bytes) -> Checks:
        return Checks.of(self.request.config, header, self.request.size, self.record)


class Note(NamedTuple):
    """Of a part that is in the store."""

    digest: str
    """Once it is patched."""
    size: int
    """As stored."""


class Publisher:
    def __init__(
        self,
        catalog: Catalog,
        retention: Retention,
        bucket: Bucket,
        space: Space,
        model: Callable[[], ModelRecord],
        settings: Settings,
    ) -> None:
        self.meters = PushMetrics()
        self._catalog = catalog
        self._retention = retention
        self._bucket = bucket
        self._space = space
        self._model = model
        self._reserved_names = {settings.model, settings.model_name}
        self._sole_policy = asyncio.Lock()
        self._corrupt: dict[str, int] = {}
        """By policy, the newest version that a reader has failed to read."""

    async def admit(self, request: BeginUpload, caller: str) -> Plan:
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
                await self._space.admit(caller, request.size)
            await asyncio.to_thread(self._bucket.keep_reserve)
            plan = Plan(request, self._model(), time.time(), caller)
            if request.header is None:
                return plan
            await asyncio.to_thread(lambda: replace(plan).checks.require_separable())
            return await asyncio.to_thread(self._with_base, plan, request.header)

    async def base_is_intact(self, plan: Plan) -> bool:
        """A delta on damaged weights would be acknowledged, and could never be read."""
        if plan.base is None or plan.weights is None:
            return True
        try:
            return await asyncio.to_thread(stored.is_intact, self._bucket, plan.base, plan.weights)
        except UnavailableError:
            return False

    async def commit(
        self, plan: Plan, upload_id: str, notes: list[Note], file_digest: str | None
    ) -> Published:
        with self._counting_failure(plan.request.policy):
            try:
                weights = await asyncio.to_thread(self._write_index, plan, upload_id, notes)
            except RollserveError:  # The disk may be full, and nothing will refer to these parts.
                await asyncio.to_thread(self._bucket.delete_folder, stored.upload_folder(upload_id))
                raise
            weights.file_digest, weights.caller = file_digest, plan.caller
            return await self._publish(plan.request, weights, plan.began_at, base=plan.base)

    async def rollback(self, call: Rollback) -> Published:
        await self._catalog.catch_up(call.name)
        done = self._catalog.published_under(call.name, call.idempotency_key)
        if done is not None and done.weights and done.rollback_of == call.version:
            return Published(**done.id._asdict(), digest=done.weights.shown_digest)
        old, began_at = await self._retention.keep(call.name, call.version or None), time.time()
        assert old.weights is not None
        with self._counting_failure(call.name):
            await asyncio.to_thread(self._bucket.keep_reserve)
            if call.version == BASE.version:
                fields, weights = await asyncio.to_thread(self._store_base)
            else:
                fields = old.model_dump(include={"config", "metadata"})
                copy = stored.copy_weights
                weights = await asyncio.to_thread(copy, self._bucket, old.id, old.weights)
            fields |= call.model_dump(include={"expected_version", "idempotency_key"})
            new = NewVersion(policy=call.name, **fields)
            return await self._publish(new, weights, began_at, rollback_of=call.version)

    async def note_corrupt(self, version: VersionId) -> None:
        """A reader has found it so. The policy's next push then goes whole."""
        self._corrupt[version.policy] = max(version.version, self._corrupt.get(version.policy, 0))

    def note_refusal(self, policy: str, error: RollserveError) -> None:
        self.meters.note_failed(error)
        logs.warn("push refused", policy=policy, code=error.code, error=error)

    async def _publish(
        self,
        new: NewVersion,
        weights: Weights,
        began_at: float,
        base: VersionId | None = None,
        rollback_of: int | None = None,
    ) -> Published:
        is_full = new.config == FULL_WEIGHTS
        async with self._sole_policy if is_full else nullcontext():
            try:
                if is_full:
                    await self._check_sole_policy(new.policy)
            except ConflictError:
                await self._catalog.discard(new.policy, weights)
                raise
            manifest = await self._catalog.publish(new, weights, rollback_of, base)
        self._retention.touch(manifest.id)
        if manifest.weights == weights:  # Otherwise an earlier try had published it.
            self.meters.note_published(seconds := time.time() - began_at)
            logs.tell("published", **manifest.id._asdict(), bytes=weights.size, seconds=seconds)
        warnings = doubts(new.config)
        for warning in warnings:
            logs.warn("doubtful push", **manifest.id._asdict(), reason=warning)
        digest = weights.shown_digest
        return Published(**manifest.id._asdict(), digest=digest, warnings=warnings or None)

    def _write_index(self, plan: Plan, upload_id: str, notes: list[Note]) -> Weights:
        size = plan.request.size
        if (tag := stored.tag_of(self._bucket, upload_id, len(notes))) is None:
            raise UnavailableError("some of the pushed parts are not in the store")
        depths = [
            1 if note.size == limits.part_size(size, at) else plan.index.depths[at] + 1
            for at, note in enumerate(notes)
        ]
        earlier = plan.weights.uploads if plan.weights else {}
        sizes = [*earlier.items(), (upload_id, sum(note.size for note in notes))]
        uploads = dict(sizes[-max(depths) :])
        index = Index(
            digests=[note.digest for note in notes],
            depths=depths,
            header=parts.digest((plan.request.header or "").encode()).hex(),
            deltas=0 if plan.base is None else plan.index.deltas + 1,
            tags={upload: plan.index.tags.get(upload, tag) for upload in uploads},
        )
        return stored.write_index(self._bucket, index, size, uploads)

    def _store_base(self) -> tuple[dict[str, object], Weights]:
        if self._model().card.full_weights:
            return {"config": FULL_WEIGHTS}, stored.write_index(self._bucket, Index(), 0, {})
        config, data = adapters.neutral(self._model())
        return {"config": config}, stored.write_parts(self._bucket, len(data), [data])

    def _with_base(self, plan: Plan, header: str) -> Plan:
        newest = self._catalog.newest(plan.request.policy)
        weights = newest.weights if newest and newest.config == FULL_WEIGHTS else None
        if newest is None or weights is None or not weights.is_indexed:
            return plan
        short = sum(weights.uploads.values()) < _CHAIN_MODELS * weights.size
        if weights.digest != plan.request.base or not short:
            return plan
        try:
            index = stored.Reader(self._bucket, newest.id, weights).index
        except RollserveError:
            return plan
        has_corrupt_parts = self._corrupt.get(newest.policy, -1) >= newest.version - index.deltas
        if has_corrupt_parts or index.header != parts.digest(header.encode()).hex():
            return plan
        return replace(plan, base=newest.id, index=index, weights=weights)

    def _admit_adapter(self, request: BeginUpload) -> BeginUpload:
        read_config(config := dict(request.config))
        self._model().card.check_takes_adapters()
        frozen.check(config, self._model(), self._reserved_names)
        config.pop(frozen.CONFIG_KEY, None)
        if request.size > (limit := adapters.max_adapter_bytes(self._model())):
            raise TooLargeError(
                f"the weights have {request.size} bytes, but no adapter for this model within "
                f"max_lora_rank has more than {limit}. If PEFT saved the embeddings beside it, "
                "push it with the SDK or the CLI."
            )
        return request.model_copy(update={"config": config})

    def _admit_full_weights(self, request: BeginUpload) -> None:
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
