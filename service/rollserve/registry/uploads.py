"""Pushes in parts that are still arriving. They live in memory: a lost one is started again."""

import asyncio
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from rollserve.core import limits
from rollserve.core.policies import UploadInfo, UploadRequest
from rollserve.errors import (
    BadRequestError,
    NotFoundError,
    OverloadedError,
    RollserveError,
    UnavailableError,
    quote,
)
from rollserve.store.bucket import Bucket
from rollserve.store.receiver import Note, Plan
from rollserve.store.weights import upload_folder

_REMEMBERED = 1024


@dataclass
class _Upload:
    plan: Plan
    touched_at: float
    notes: dict[int, Note] = field(default_factory=dict)
    refusal: str | None = None


class Uploads:
    def __init__(self, bucket: Bucket, clock: Callable[[], float]) -> None:
        self._bucket = bucket
        self._clock = clock
        self._arriving: dict[str, _Upload] = {}
        self._given_up: deque[str] = deque(maxlen=_REMEMBERED)
        """A part of one may still reach the store. Any other unknown upload may be published."""

    async def begin(self, plan: Plan) -> str:
        """A retry takes the place of the try before it."""
        asked, others = _without_base(plan.request), self._arriving
        spare = [key for key, each in others.items() if _without_base(each.plan.request) == asked]
        if not spare and len(others) >= limits.UPLOADS:
            spare = [min(others, key=lambda key: others[key].touched_at)]
            if self._idle(others[spare[0]]) < limits.UPLOAD_YIELD_SECONDS:
                raise OverloadedError(
                    f"{limits.UPLOADS} uploads are already in progress; see /admin/uploads"
                )
        self._arriving[upload_id := uuid.uuid4().hex] = _Upload(plan, self._clock())
        for earlier in spare:
            await self.cancel(earlier)
        return upload_id

    def describe(self) -> list[UploadInfo]:
        return [
            UploadInfo(
                upload_id=upload_id,
                policy=upload.plan.request.policy,
                size=(size := upload.plan.request.size),
                received=sum(limits.part_size(size, index) for index in upload.notes),
                idle_seconds=self._idle(upload),
            )
            for upload_id, upload in self._arriving.items()
        ]

    def plan(self, upload_id: str) -> Plan:
        return self._find(upload_id).plan

    async def note(self, upload_id: str, notes: dict[int, Note]) -> None:
        if upload_id in self._given_up:
            await self._clear(upload_id)
        self._find(upload_id).notes.update(notes)

    async def refuse(self, upload_id: str, error: RollserveError) -> str | None:
        """Gives its policy, the first time. Parts travel side by side, so several may fail."""
        if (upload := self._arriving.get(upload_id)) is None:
            return None
        if upload.refusal:
            if isinstance(error, BadRequestError):
                return None
            raise BadRequestError(upload.refusal)  # That removed the folder under this write.
        if isinstance(error, BadRequestError):
            upload.refusal = str(error)
            await self._clear(upload_id)
        else:
            await self.cancel(upload_id)
        return upload.plan.request.policy

    def close(self, upload_id: str) -> list[Note]:
        upload = self._find(upload_id)
        indices = range(limits.part_count(upload.plan.request.size))
        for index in (each for each in indices if each not in upload.notes):
            raise BadRequestError(f"part {index} of the upload is missing")
        del self._arriving[upload_id]
        return [upload.notes[index] for index in indices]

    async def cancel(self, upload_id: str) -> None:
        if self._arriving.pop(upload_id, None):
            await self._clear(upload_id)

    async def drop_stale(self) -> None:
        for upload_id, upload in list(self._arriving.items()):
            if self._idle(upload) > limits.UPLOAD_IDLE_SECONDS:
                await self.cancel(upload_id)

    def _find(self, upload_id: str) -> _Upload:
        if (upload := self._arriving.get(upload_id)) is None:
            raise NotFoundError(f"there is no upload {quote(upload_id)}; start it again")
        if upload.refusal:
            raise BadRequestError(upload.refusal)
        upload.touched_at = self._clock()
        return upload

    async def _clear(self, upload_id: str) -> None:
        self._given_up.append(upload_id)
        with suppress(UnavailableError):  # What is left is removed as an orphan.
            await asyncio.to_thread(self._bucket.delete_folder, upload_folder(upload_id))

    def _idle(self, upload: _Upload) -> float:
        return self._clock() - upload.touched_at


def _without_base(request: UploadRequest) -> UploadRequest:
    return request.model_copy(update={"base": None})
