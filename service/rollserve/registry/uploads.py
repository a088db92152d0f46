"""Pushes that are still arriving. Their parts are hashed and stored as they come."""

import asyncio
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollserve.core import limits
from rollserve.core.policies import UploadRequest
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


@dataclass(frozen=True)
class Part:
    handle: Any
    """Through which replicas read it."""
    data: Any


Share = Callable[[Any], Part]
"""Puts a buffer where replicas can read it. It blocks."""


class Arriving:
    def __init__(self, request: UploadRequest, bucket: Bucket, share: Share, now: float) -> None:
        self.id = uuid.uuid4().hex
        self.request = request
        self.began_at = self.touched_at = now
        self._bucket = bucket
        self._share = share
        self._count = -(-request.size // limits.PART_BYTES)
        self._parts: dict[int, Part] = {}
        self._written = 0
        self._writer: WeightsWriter | None = None
        self._writing = asyncio.Lock()
        self._discarded = False

    async def put(self, index: int, data: Any) -> None:
        if not 0 <= index < self._count:
            raise BadRequestError(f"the upload has parts 0 to {self._count - 1}")
        size = min(limits.PART_BYTES, self.request.size - index * limits.PART_BYTES)
        if len(data) != size:
            raise BadRequestError(f"part {index} has {len(data)} bytes instead of {size}")
        part = await asyncio.to_thread(self._share, data)
        first = self._parts.setdefault(index, part)
        if first is not part and bytes(first.data) != bytes(data):
            raise ConflictError(f"part {index} has come before, with other bytes")
        async with self._writing:
            while self._written in self._parts and not self._discarded:
                await asyncio.to_thread(self._write_next)

    def parts(self) -> list[Part]:
        for index in range(self._count):
            if index not in self._parts:
                raise BadRequestError(f"part {index} of the upload is missing")
        return [self._parts[index] for index in range(self._count)]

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

    def _write_next(self) -> None:
        try:
            self._writer = self._writer or WeightsWriter(self._bucket)
            self._writer.write(self._parts[self._written].data)
        except Exception:
            self._discarded = True  # Half a part may be written, so nothing can follow it.
            raise
        self._written += 1


class Uploads:
    """They live in memory. A trainer that loses one starts it again."""

    def __init__(self, bucket: Bucket, share: Share, clock: Callable[[], float]) -> None:
        self._bucket = bucket
        self._share = share
        self._clock = clock
        self._arriving: dict[str, Arriving] = {}

    async def begin(self, request: UploadRequest, replace: bool) -> Arriving:
        """With `replace`, a retry takes the place of the try before it."""
        for earlier in list(self._arriving.values()):
            if replace and earlier.request == request:
                await self.cancel(earlier.id)
        if len(self._arriving) >= limits.UPLOADS:
            raise OverloadedError(f"{limits.UPLOADS} uploads are already in progress")
        upload = Arriving(request, self._bucket, self._share, self._clock())
        self._arriving[upload.id] = upload
        return upload

    def find(self, upload_id: str) -> Arriving:
        if upload_id not in self._arriving:
            raise _unknown(upload_id)
        upload = self._arriving[upload_id]
        upload.touched_at = self._clock()
        return upload

    def take(self, upload_id: str) -> Arriving:
        """An upload that has all of its parts."""
        self.find(upload_id).parts()
        return self._arriving.pop(upload_id)

    async def cancel(self, upload_id: str) -> None:
        if upload := self._arriving.pop(upload_id, None):
            await upload.discard()

    async def drop_stale(self) -> None:
        for upload in list(self._arriving.values()):
            if self._clock() - upload.touched_at > limits.UPLOAD_IDLE_SECONDS:
                await self.cancel(upload.id)


def _unknown(upload_id: str) -> NotFoundError:
    return NotFoundError(f"there is no upload {quote(upload_id)}; start it again")
