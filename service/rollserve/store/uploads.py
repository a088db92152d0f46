"""Pushes that are still arriving. They live in memory; a trainer that loses one starts it again."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from rollserve.core import limits
from rollserve.core.policies import Upload, UploadRequest
from rollserve.errors import BadRequestError, NotFoundError, OverloadedError, quote


@dataclass
class _Pending:
    request: UploadRequest
    touched_at: float
    parts: dict[int, bytes] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return -(-self.request.size // limits.PART_BYTES)


class Uploads:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._pending: dict[str, _Pending] = {}

    def begin(self, request: UploadRequest) -> Upload:
        # A retry takes the place of the try before it.
        for upload_id, pending in list(self._pending.items()):
            if pending.request == request:
                del self._pending[upload_id]
        if len(self._pending) >= limits.UPLOADS:
            raise OverloadedError(f"{limits.UPLOADS} uploads are already in progress")
        upload_id = uuid.uuid4().hex
        self._pending[upload_id] = _Pending(request, self._clock())
        return Upload(upload_id=upload_id, part_size=limits.PART_BYTES)

    def put(self, upload_id: str, index: int, data: bytes) -> None:
        pending = self._find(upload_id)
        if not 0 <= index < pending.count:
            raise BadRequestError(f"the upload has parts 0 to {pending.count - 1}")
        size = min(limits.PART_BYTES, pending.request.size - index * limits.PART_BYTES)
        if len(data) != size:
            raise BadRequestError(f"part {index} has {len(data)} bytes instead of {size}")
        pending.parts[index], pending.touched_at = data, self._clock()

    def take(self, upload_id: str) -> tuple[UploadRequest, list[bytes]]:
        pending = self._find(upload_id)
        for index in range(pending.count):
            if index not in pending.parts:
                raise BadRequestError(f"part {index} of the upload is missing")
        del self._pending[upload_id]
        return pending.request, [pending.parts[index] for index in range(pending.count)]

    def cancel(self, upload_id: str) -> None:
        self._pending.pop(upload_id, None)

    def drop_stale(self) -> None:
        for upload_id, pending in list(self._pending.items()):
            if self._clock() - pending.touched_at > limits.UPLOAD_IDLE_SECONDS:
                del self._pending[upload_id]

    def _find(self, upload_id: str) -> _Pending:
        if upload_id not in self._pending:
            raise NotFoundError(f"there is no upload {quote(upload_id)}; start it again")
        return self._pending[upload_id]
