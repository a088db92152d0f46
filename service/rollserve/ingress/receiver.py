"""Checks a push's parts and stores them. The registry keeps the books, and publishes.

Any ingress may take any part. A part is in the store before the registry hears of it, and is never
overwritten, so what a commit has checked is what it publishes.
"""

import asyncio
import hashlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from cachetools import TTLCache, cached

from rollserve import logs
from rollserve.core import addresses, calls, limits
from rollserve.core.caller import ADMIN, Caller
from rollserve.core.data_port import DataPort
from rollserve.core.policies import Published, Upload, WeightsPart
from rollserve.core.sharing import working_for
from rollserve.core.tasks import SharedCalls, uninterrupted
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    CorruptError,
    NotFoundError,
    UnavailableError,
)
from rollserve.registry.objects import StoreThreads
from rollserve.registry.publisher import Note, Plan
from rollserve.registry.registry import Registry
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket
from rollserve.store.layout import Manifest
from rollserve.store.weights import Reader, part_key
from rollserve.weights import parts
from rollserve.weights.tensors import header_size

T = TypeVar("T")

# A pull asks for each part by itself, and the index grows with their number.
_READER_SECONDS = 60


class Receiver:
    def __init__(self, settings: Settings, registry: Registry, node: str) -> None:
        self._settings = settings
        self._registry = registry
        self._node = node
        self._port: DataPort | None = None
        self._store = StoreThreads(registry, "receiver")
        self._plans: TTLCache[str, Plan] = TTLCache(2 * limits.UPLOADS, limits.UPLOAD_IDLE_SECONDS)
        kept = TTLCache[str, Reader](limits.UPLOADS, _READER_SECONDS)
        self._readers = cached(kept, lambda _, found: found.weights.key, threading.Lock())(_open)
        self._ask_for_plan = SharedCalls(self._fetch_plan)
        self._notes: dict[str, dict[int, Note]] = {}
        self._send_notes = SharedCalls(lambda key: registry.uploads.note(key, self._notes.pop(key)))

    async def push(self, call: calls.Push, caller: Caller) -> Published:
        """A file in one piece becomes an upload like any other."""
        caller.check_pushes(call.policy)
        if not call.weights:
            raise BadRequestError("the weights are empty")
        fields, data = call.model_dump(exclude={"weights"}), memoryview(call.weights)
        return await uninterrupted(
            self._upload(calls.BeginUpload(**fields, size=len(data)), data, caller)
        )

    async def begin(self, call: calls.BeginUpload, caller: Caller) -> Upload:
        caller.check_pushes(call.policy)
        upload = await uninterrupted(self._registry.uploads.begin(call, caller.name, False))
        if call.header is not None and call.size > limits.PART_BYTES:
            self._port = self._port or self._open_port()
            if self._port is not None:
                access = self._port.access(self._node, upload.upload_id)
                upload.data_host = None if addresses.is_loopback(self._node) else self._node
                upload.data_port, upload.data_token = access.port, access.token
        return upload

    async def put_part(self, upload_id: str, index: int, data: Any, caller: Caller) -> None:
        plan = await self._plan(upload_id, caller)
        working_for.set(plan.request.policy)  # The data port knows no key.
        if index not in range(count := limits.part_count(plan.request.size)):
            raise BadRequestError(f"the upload has parts 0 to {count - 1}")
        size = limits.part_size(plan.request.size, index)
        if plan.request.header is None and len(data) != size:
            raise BadRequestError(f"part {index} has {len(data)} bytes instead of {size}")
        await uninterrupted(self._put(upload_id, plan, index, memoryview(data)))

    async def commit(self, upload_id: str, caller: Caller) -> Published:
        plan, file_digest = await self._plan(upload_id, caller), None
        if plan.request.header is None:
            await self._registry.uploads.check_complete(upload_id)
            file_digest = await self._refusing(upload_id, _check_file, plan)
        self._plans.pop(upload_id, None)
        return await uninterrupted(self._registry.uploads.commit(upload_id, file_digest))

    async def read_part(self, call: calls.GetWeights, caller: Caller) -> WeightsPart:
        caller.check_pushes(call.name)
        manifest = await self._registry.retention.keep(call.name, call.version)

        def read(bucket: Bucket) -> bytes:
            reader = self._readers(bucket, manifest)
            if not 0 <= call.part < reader.count:
                raise BadRequestError(f"{manifest.id} has parts 0 to {reader.count - 1}")
            return bytes(reader.part(call.part))

        try:
            return WeightsPart(data=await self._store.run(read))
        except CorruptError:
            await self._registry.publisher.note_corrupt(manifest.id)
            raise

    async def _upload(
        self, request: calls.BeginUpload, data: memoryview, caller: Caller
    ) -> Published:
        upload_id = (await self._registry.uploads.begin(request, caller.name, True)).upload_id
        try:
            for index, start in enumerate(range(0, len(data), size := limits.PART_BYTES)):
                await self.put_part(upload_id, index, data[start : start + size], caller)
            return await self.commit(upload_id, caller)
        except Exception as error:
            await self._registry.uploads.cancel(upload_id)
            if isinstance(error, NotFoundError):
                raise UnavailableError("the registry has restarted; push again") from error
            raise

    async def _plan(self, upload_id: str, caller: Caller) -> Plan:
        while (plan := self._plans.get(upload_id)) is None:
            await self._ask_for_plan(upload_id)
        if not caller.may_push(plan.request.policy):
            raise NotFoundError("there is no such upload")
        return plan

    async def _fetch_plan(self, upload_id: str) -> None:
        if upload_id not in self._plans:
            if (plan := await self._registry.uploads.plan(upload_id)).request.header is not None:
                await asyncio.to_thread(lambda: plan.checks)  # Or each first part would make them.
            self._plans[upload_id] = plan

    async def _put(self, upload_id: str, plan: Plan, index: int, data: memoryview) -> None:
        note = await self._refusing(upload_id, _take, plan, index, data)
        self._notes.setdefault(upload_id, {})[index] = note
        await self._send_notes(upload_id)

    async def _refusing(self, upload_id: str, work: Callable[..., T], *given: Any) -> T:
        """If the work fails, so does the whole upload."""
        try:
            return await self._store.run(work, upload_id, *given)
        except (BadRequestError, UnavailableError) as error:
            await self._registry.uploads.refuse(upload_id, error)
            raise

    def _open_port(self) -> DataPort | None:
        loop, first = asyncio.get_running_loop(), self._settings.data_port

        def take(upload_id: str, name: str, body: memoryview) -> bytes:
            if not (name.isdecimal() and len(name) < 10):
                raise BadRequestError("a part's name is its index")
            putting = self.put_part(upload_id, int(name), body, ADMIN)  # Its token allows that.
            asyncio.run_coroutine_threadsafe(putting, loop).result()
            return b""

        ports = range(first, first + limits.DATA_PORTS) if first else [0]
        try:
            return DataPort(self._settings.host, ports, take)
        except OSError as error:
            logs.warn("no data port", error=error)
            return None


def _open(bucket: Bucket, manifest: Manifest) -> Reader:
    assert manifest.weights is not None
    return Reader(bucket, manifest.id, manifest.weights)


def _take(bucket: Bucket, upload_id: str, plan: Plan, index: int, data: memoryview) -> Note:
    if plan.request.header is not None:
        digest, data = bytes(data[: parts.DIGEST_BYTES]), data[parts.DIGEST_BYTES :]
        _check_part(plan, index, digest, data)
    else:  # Its values wait for the commit. A wrong header need not.
        digest = parts.digest(data)
        if index == 0 and (end := header_size(data, plan.request.size)) <= len(data):
            plan.checks_for(bytes(data[:end]))
    key = part_key(upload_id, index)
    if not bucket.create(key, data) and bucket.read_range(key, 0, len(data) + 1) != bytes(data):
        raise ConflictError(f"part {index} has come before, with other bytes")
    return Note(digest.hex(), len(data))


def _check_part(plan: Plan, index: int, digest: bytes, data: memoryview) -> None:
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


def _check_file(bucket: Bucket, upload_id: str, plan: Plan) -> str:
    """For an upload whose header did not come ahead. Gives the file's digest."""

    def read(index: int) -> memoryview:
        data = bucket.read_range(part_key(upload_id, index), 0, limits.PART_BYTES)
        if data is None or len(data) != limits.part_size(size, index):
            raise UnavailableError(f"the store has lost part {index} of the upload")
        return memoryview(data)

    size, digest = plan.request.size, hashlib.sha256()
    end = header_size(read(0), size)
    checks = plan.checks_for(b"".join(map(read, range(limits.part_count(end))))[:end])
    for part in checks.scan(map(read, range(limits.part_count(size)))):
        digest.update(part)
    return f"sha256:{digest.hexdigest()}"
