"""Checks a push's bytes and stores them. The registry keeps only the books.

It runs in each ingress that can reach the store, and otherwise in the registry. Any of them may
take any part. A part is in the store before the registry hears of it, and is never overwritten.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

from cachetools import TTLCache

from rollserve.core import limits
from rollserve.core.model import ModelRecord
from rollserve.core.policies import Published, Push, UploadRequest, VersionId
from rollserve.core.tasks import SharedCalls, uninterrupted
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    OverloadedError,
    RollserveError,
    UnavailableError,
)
from rollserve.store.bucket import Bucket
from rollserve.store.layout import Index, Manifest, Weights
from rollserve.store.weights import Reader, part_key, upload_folder, write_file, write_index
from rollserve.weights import parts
from rollserve.weights.checks import Checks
from rollserve.weights.tensors import header_size, with_length

T = TypeVar("T")

_THREADS = 16


@dataclass(frozen=True)
class Plan:
    """A push that the registry has admitted."""

    request: UploadRequest
    record: ModelRecord
    began_at: float
    base: VersionId | None = None
    """What its patches are from. The next two are that version's."""
    index: Index = field(default_factory=Index)
    uploads: dict[str, int] = field(default_factory=dict)

    @property
    def turn(self) -> int | None:
        return self.base and self.index.deltas % parts.CHAIN

    @cached_property
    def checks(self) -> Checks:
        return self.checks_for(with_length((self.request.header or "").encode()))

    def checks_for(self, header: bytes) -> Checks:
        return Checks.of(self.request.config, header, self.request.size, self.record)


class Note(NamedTuple):
    digest: str
    """Of the part once it is patched. Empty without a header ahead."""
    size: int
    """As stored."""


class Books(Protocol):
    async def admit_push(self, request: UploadRequest) -> Plan: ...

    async def upload_plan(self, upload_id: str) -> Plan: ...

    async def note_parts(self, upload_id: str, notes: dict[int, Note]) -> None: ...

    async def refuse_upload(self, upload_id: str, error: RollserveError) -> None: ...

    async def close_upload(self, upload_id: str) -> list[Note]: ...

    async def note_refusal(self, policy: str, error: RollserveError) -> None: ...

    async def publish_weights(
        self, push: Push, weights: Weights, base: VersionId | None, began_at: float
    ) -> Published: ...

    async def manifest(self, name: str, number: int) -> Manifest: ...


class Receiver:
    def __init__(self, books: Books, bucket: Bucket) -> None:
        self._books = books
        self._bucket = bucket
        self._threads = ThreadPoolExecutor(_THREADS, "receiver")
        self._plans: TTLCache[str, Plan] = TTLCache(limits.UPLOADS, limits.UPLOAD_IDLE_SECONDS)
        self._ask_for_plan = SharedCalls(self._fetch_plan)
        self._notes: dict[str, dict[int, Note]] = {}
        self._send_notes = SharedCalls(lambda key: books.note_parts(key, self._notes.pop(key)))
        self._in_one_piece = asyncio.Semaphore(limits.UPLOADS)

    async def push(self, push: Push, weights: Any) -> Published:
        if not len(weights):
            raise BadRequestError("the weights are empty")
        if self._in_one_piece.locked():
            raise OverloadedError(f"{limits.UPLOADS} pushes in one piece are already in progress")
        async with self._in_one_piece:
            plan = await self._books.admit_push(UploadRequest(**dict(push), size=len(weights)))
            return await uninterrupted(self._publish(plan, lambda: self._store(plan, weights)))

    def _store(self, plan: Plan, weights: Any) -> Weights:
        data, size = memoryview(weights), limits.PART_BYTES
        return self._join(plan, lambda index: data[index * size :][:size])

    async def put_part(self, upload_id: str, index: int, data: Any) -> None:
        plan = await self._plan(upload_id)
        if index not in range(count := limits.part_count(plan.request.size)):
            raise BadRequestError(f"the upload has parts 0 to {count - 1}")
        size = limits.part_size(plan.request.size, index)
        if plan.request.header is None and len(data) != size:
            raise BadRequestError(f"part {index} has {len(data)} bytes instead of {size}")
        await uninterrupted(self._put(upload_id, plan, index, memoryview(data)))

    async def commit_upload(self, upload_id: str) -> Published:
        return await uninterrupted(self._commit(upload_id, await self._plan(upload_id)))

    async def read_part(self, name: str, number: int, index: int) -> bytes:
        manifest = await self._books.manifest(name, number)
        assert manifest.weights is not None
        reader = await self._run(Reader, self._bucket, manifest.id, manifest.weights)
        if not 0 <= index < reader.count:
            raise BadRequestError(f"{manifest.id} has parts 0 to {reader.count - 1}")
        return bytes(await self._run(reader.part, index))

    async def _plan(self, upload_id: str) -> Plan:
        while (plan := self._plans.get(upload_id)) is None:
            await self._ask_for_plan(upload_id)
        return plan

    async def _fetch_plan(self, upload_id: str) -> None:
        if upload_id not in self._plans:
            if (plan := await self._books.upload_plan(upload_id)).request.header is not None:
                await self._run(lambda: plan.checks)  # Or each of the first parts would make them.
            self._plans[upload_id] = plan

    async def _put(self, upload_id: str, plan: Plan, index: int, data: memoryview) -> None:
        try:
            note = await self._run(self._take, part_key(upload_id, index), plan, index, data)
        except (BadRequestError, UnavailableError) as error:
            await self._books.refuse_upload(upload_id, error)
            raise
        self._notes.setdefault(upload_id, {})[index] = note
        await self._send_notes(upload_id)

    def _take(self, key: str, plan: Plan, index: int, data: memoryview) -> Note:
        digest = b""
        if plan.request.header is not None:
            digest, data = bytes(data[: parts.DIGEST_BYTES]), data[parts.DIGEST_BYTES :]
            _check(plan, index, digest, data)
        elif index == 0 and (end := header_size(data, plan.request.size)) <= len(data):
            plan.checks_for(bytes(data[:end])).check_part(0, data)  # The rest waits for the commit.
        if not self._bucket.create(key, data) and self._bucket.read(key) != bytes(data):
            raise ConflictError(f"part {index} has come before, with other bytes")
        return Note(digest.hex(), len(data))

    async def _commit(self, upload_id: str, plan: Plan) -> Published:
        notes = await self._books.close_upload(upload_id)
        self._plans.pop(upload_id, None)
        return await self._publish(plan, lambda: self._finish(upload_id, plan, notes))

    def _finish(self, upload_id: str, plan: Plan, notes: list[Note]) -> Weights:
        def read(index: int) -> Any:
            data = self._bucket.read_range(part_key(upload_id, index), 0, limits.PART_BYTES)
            if data is None or len(data) != notes[index].size:
                raise UnavailableError(f"the store has lost part {index} of the upload")
            return memoryview(data)

        if plan.request.header is None:
            try:
                return self._join(plan, read)
            finally:
                self._bucket.delete_folder(upload_folder(upload_id))
        size = plan.request.size
        index = Index(
            digests=[note.digest for note in notes],
            depths=[
                1 if note.size == limits.part_size(size, at) else plan.index.depths[at] + 1
                for at, note in enumerate(notes)
            ],
            header=parts.digest(plan.request.header.encode()).hex(),
            deltas=0 if plan.base is None else plan.index.deltas + 1,
        )
        uploads = [*plan.uploads.items(), (upload_id, sum(note.size for note in notes))]
        try:
            return write_index(self._bucket, index, size, dict(uploads[-max(index.depths) :]))
        except RollserveError:  # The disk may be full, and nothing will refer to these parts.
            self._bucket.delete_folder(upload_folder(upload_id))
            raise

    def _join(self, plan: Plan, read: Callable[[int], Any]) -> Weights:
        size = plan.request.size
        end = header_size(read(0), size)
        checks = plan.checks_for(b"".join(map(read, range(limits.part_count(end))))[:end])
        pieces = checks.scan(map(read, range(limits.part_count(size))))
        return write_file(self._bucket, size, pieces)

    async def _publish(self, plan: Plan, store: Callable[[], Weights]) -> Published:
        try:
            weights = await self._run(store)
        except RollserveError as error:
            await self._books.note_refusal(plan.request.policy, error)
            raise
        push = Push.model_construct(**plan.request.model_dump(include={*Push.model_fields}))
        return await self._books.publish_weights(push, weights, plan.base, plan.began_at)

    def _run(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _check(plan: Plan, index: int, digest: bytes, data: memoryview) -> None:
    start, size = index * limits.PART_BYTES, limits.part_size(plan.request.size, index)
    if len(data) >= size:
        if len(data) > size or parts.digest(data) != digest:
            raise BadRequestError(f"part {index} is damaged")
        plan.checks.check_part(start, data)
        return
    if plan.turn in (None, index % parts.CHAIN):
        raise BadRequestError(f"part {index} must come whole")
    before, changes = bytes.fromhex(plan.index.digests[index]), data[parts.DIGEST_BYTES :]
    if data[: parts.DIGEST_BYTES] != parts.seal(index, before, digest, changes):
        raise BadRequestError(f"the patch for part {index} is damaged, or not from {plan.base}")
    try:
        plan.checks.check_patch(start, size, data)
    except ValueError as error:
        raise BadRequestError(f"part {index}: {error}") from None
