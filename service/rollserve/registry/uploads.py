"""Pushes that are still arriving. Their parts are hashed and stored as they come."""

import asyncio
import time
import uuid
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollserve.core import limits
from rollserve.core.policies import UploadInfo, UploadRequest
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    NotFoundError,
    OverloadedError,
    quote,
)
from rollserve.store.bucket import Bucket
from rollserve.store.layout import Weights
from rollserve.store.weights import WeightsWriter
from rollserve.weights.full_weights import Scan

_PARTS_HELD = 8
_LATE_PART_SECONDS = 30.0
_GLANCE_SECONDS = 0.05


@dataclass(frozen=True)
class Part:
    handle: Any
    """Through which replicas read it."""
    data: Any


Share = Callable[[Any], Part]
"""Puts a buffer where replicas can read it. It blocks."""


class AdapterUpload:
    """An adapter. Its parts are kept, to be checked at the end and handed to the replicas."""

    def __init__(self, request: UploadRequest, bucket: Bucket, share: Share, now: float) -> None:
        self.id = uuid.uuid4().hex
        self.request = request
        self.began_at = self.touched_at = now
        self.refusal: BadRequestError | None = None
        """The fault that its bytes showed on their way."""
        self.counted = False
        """Its outcome is in the metrics."""
        self.in_one_call = False
        """No caller can abandon it."""
        self._bucket = bucket
        self._share = share
        self._count = limits.part_count(request.size)
        self._parts: dict[int, Part] = {}
        self._written = 0
        self._writer: WeightsWriter | None = None
        self._writing = asyncio.Lock()
        self._discarded = False

    @property
    def received(self) -> int:
        parts = self._written + sum(index >= self._written for index in list(self._parts))
        return min(self.request.size, parts * limits.PART_BYTES)

    async def put(self, index: int, data: Any) -> None:
        if not 0 <= index < self._count:
            raise BadRequestError(f"the upload has parts 0 to {self._count - 1}")
        size = min(limits.PART_BYTES, self.request.size - index * limits.PART_BYTES)
        if len(data) != size:
            raise BadRequestError(f"part {index} has {len(data)} bytes instead of {size}")
        if not await self._keep(index, data):
            raise ConflictError(f"part {index} has come before, with other bytes")
        async with self._writing:
            while self._written in self._parts and not self._discarded:
                await asyncio.to_thread(self._write_next)

    def check_complete(self) -> None:
        for index in range(self._written, self._count):
            if index not in self._parts:
                raise BadRequestError(f"part {index} of the upload is missing")

    def parts(self) -> list[Part]:
        return [part for _, part in sorted(self._parts.items())]

    async def finish(self) -> Weights:
        async with self._writing:
            if self._writer is None or self._written < self._count or self._discarded:
                raise _unknown(self.id)
            return await asyncio.to_thread(self._writer.finish)

    async def discard(self) -> None:
        self._discarded = True
        async with self._writing:
            if self._writer is not None:
                await asyncio.to_thread(self._writer.discard)

    async def _keep(self, index: int, data: Any) -> bool:
        """Tells whether the part agrees with any earlier copy."""
        part = await asyncio.to_thread(self._share, data)
        first = self._parts.setdefault(index, part)
        return first is part or bytes(first.data) == bytes(data)

    def _next_data(self) -> Any:
        return self._parts[self._written].data

    def _write_next(self) -> None:
        try:
            self._writer = self._writer or WeightsWriter(self._bucket)
            self._writer.write(self._next_data())
        except Exception:
            self._discarded = True  # Half a part may be written, so nothing can follow it.
            raise
        self._written += 1


class FullWeightUpload(AdapterUpload):
    """Full weights. Each part is checked, stored and dropped, so they must come about in order."""

    def __init__(
        self, request: UploadRequest, bucket: Bucket, share: Share, now: float, scan: Scan
    ) -> None:
        super().__init__(request, bucket, share, now)
        self._scan = scan
        self._checksums: dict[int, int] = {}

    async def put(self, index: int, data: Any) -> None:
        self._repeat_refusal()
        if self._written + limits.PARTS_AHEAD <= index < self._count:
            raise BadRequestError(
                f"part {self._written} has not come, and a part of full weights may be less than "
                f"{limits.PARTS_AHEAD} ahead"
            )
        try:
            await super().put(index, data)
        finally:
            if self.refusal is not None:
                await self.discard()
                self._parts.clear()
        # A sender that waits for its replies is thus held back while one of its parts is late.
        deadline = time.monotonic() + _LATE_PART_SECONDS
        while index > self._written + _PARTS_HELD and time.monotonic() < deadline:
            self._repeat_refusal()
            await asyncio.sleep(_GLANCE_SECONDS)

    def check_complete(self) -> None:
        self._repeat_refusal()
        super().check_complete()

    def _repeat_refusal(self) -> None:
        """Parts travel side by side, and the sender may hear first of any of them."""
        if self.refusal is not None:
            raise BadRequestError(str(self.refusal))

    async def _keep(self, index: int, data: Any) -> bool:
        checksum = await asyncio.to_thread(zlib.crc32, data)
        if index not in self._checksums:
            self._parts[index] = Part(None, data)
        return self._checksums.setdefault(index, checksum) == checksum

    def _next_data(self) -> Any:
        data = self._parts.pop(self._written).data
        try:
            self._scan.feed(data)
        except BadRequestError as error:
            self.refusal = error
            raise
        return data


class Uploads:
    """They live in memory. A trainer that loses one starts it again."""

    def __init__(self, bucket: Bucket, share: Share, clock: Callable[[], float]) -> None:
        self._bucket = bucket
        self._share = share
        self._clock = clock
        self._arriving: dict[str, AdapterUpload] = {}

    async def begin(
        self, request: UploadRequest, in_one_call: bool, scan: Scan | None
    ) -> AdapterUpload:
        """A retry takes the place of the try before it. Full weights get a scan."""
        others = [each for each in self._arriving.values() if each.in_one_call == in_one_call]
        spare = [each for each in others if each.request == request and not in_one_call]
        if not spare and len(others) >= limits.UPLOADS:
            spare = [min(others, key=lambda each: each.touched_at)]
            if in_one_call or self._idle(spare[0]) < limits.UPLOAD_YIELD_SECONDS:
                raise OverloadedError(
                    f"{limits.UPLOADS} uploads are already in progress; see /admin/uploads"
                )
        common = request, self._bucket, self._share, self._clock()
        upload = FullWeightUpload(*common, scan) if scan else AdapterUpload(*common)
        upload.in_one_call = in_one_call
        self._arriving[upload.id] = upload
        for earlier in spare:
            await self.cancel(earlier.id)
        return upload

    def describe(self) -> list[UploadInfo]:
        return [
            UploadInfo(
                upload_id=upload.id,
                policy=upload.request.policy,
                size=upload.request.size,
                received=upload.received,
                idle_seconds=self._idle(upload),
            )
            for upload in self._arriving.values()
        ]

    def find(self, upload_id: str) -> AdapterUpload:
        if upload_id not in self._arriving:
            raise _unknown(upload_id)
        upload = self._arriving[upload_id]
        upload.touched_at = self._clock()
        return upload

    def take(self, upload_id: str) -> AdapterUpload:
        """An upload that has all of its parts."""
        self.find(upload_id).check_complete()
        return self._arriving.pop(upload_id)

    async def cancel(self, upload_id: str) -> None:
        if upload := self._arriving.pop(upload_id, None):
            await upload.discard()

    async def drop_stale(self) -> None:
        for upload in list(self._arriving.values()):
            if self._idle(upload) > limits.UPLOAD_IDLE_SECONDS:
                await self.cancel(upload.id)

    def _idle(self, upload: AdapterUpload) -> float:
        return self._clock() - upload.touched_at


def _unknown(upload_id: str) -> NotFoundError:
    return NotFoundError(f"there is no upload {quote(upload_id)}; start it again")
