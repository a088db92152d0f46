"""Pushes that are still arriving. They live in memory: a lost one is started again."""

import asyncio
import uuid
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from rollserve.core import limits
from rollserve.core.calls import BeginUpload
from rollserve.core.policies import Published, Upload, UploadInfo
from rollserve.core.sharing import has_room
from rollserve.core.tasks import spawn
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    NotFoundError,
    OverloadedError,
    RollserveError,
    UnavailableError,
    quote,
)
from rollserve.registry.publisher import Note, Plan, Publisher
from rollserve.store.bucket import Bucket
from rollserve.store.weights import upload_folder

_REMEMBERED = 1024


@dataclass
class _Upload:
    plan: Plan
    caller: str
    touched_at: float
    brief: bool
    """These are counted apart, so that long uploads keep no small push out."""
    base_is_intact: asyncio.Task[bool]
    """This is found out while the parts arrive."""
    notes: dict[int, Note] = field(default_factory=dict)
    refusal: str | None = None


class Uploads:
    def __init__(self, bucket: Bucket, publisher: Publisher, clock: Callable[[], float]) -> None:
        self._publisher = publisher
        self._bucket = bucket
        self._clock = clock
        self._arriving: dict[str, _Upload] = {}
        self._given_up: deque[str] = deque(maxlen=_REMEMBERED)
        """A part of one may still reach the store. Any other unknown upload may be published."""

    async def begin(self, request: BeginUpload, caller: str, has_arrived: bool) -> Upload:
        """`has_arrived` is for a file that an ingress holds whole. Otherwise a caller may leave the
        upload behind, so a retry takes the place of the try before it."""
        plan = await self._publisher.admit(request, caller)
        brief = has_arrived or (request.header is not None and request.size <= limits.PART_BYTES)
        others = {key: each for key, each in self._arriving.items() if each.brief == brief}
        asked = None if has_arrived else _without_base(plan.request)
        spare = [key for key, each in others.items() if _without_base(each.plan.request) == asked]
        used = Counter(each.caller for each in others.values())
        if not spare and not has_room(used, caller, 1, limits.UPLOADS):
            spare = [min(others, key=lambda key: others[key].touched_at)]
            if self._idle(others[spare[0]]) < limits.UPLOAD_YIELD_SECONDS:
                raise OverloadedError(
                    f"{limits.UPLOADS} uploads are already in progress; see /admin/uploads"
                )
        checking = spawn(self._publisher.base_is_intact(plan))
        self._arriving[upload_id := uuid.uuid4().hex] = _Upload(
            plan, caller, self._clock(), brief, checking
        )
        for earlier in spare:
            await self.cancel(earlier)
        return Upload(upload_id=upload_id, part_size=limits.PART_BYTES, turn=plan.turn)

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

    async def plan(self, upload_id: str) -> Plan:
        return self._find(upload_id).plan

    async def note(self, upload_id: str, notes: dict[int, Note]) -> None:
        if upload_id in self._given_up:
            await self._clear(upload_id)
        self._find(upload_id).notes.update(notes)

    async def refuse(self, upload_id: str, error: RollserveError) -> None:
        """Parts travel side by side, so several may fail. The first gives the reason."""
        if (upload := self._arriving.get(upload_id)) is None:
            return
        if upload.refusal:
            raise BadRequestError(upload.refusal)  # That removed the folder under this write.
        self._publisher.note_refusal(upload.plan.request.policy, error)
        if isinstance(error, BadRequestError):
            upload.refusal = str(error)
            await self._clear(upload_id)
        else:
            await self.cancel(upload_id)

    async def check_complete(self, upload_id: str) -> None:
        upload = self._find(upload_id)
        for index in range(limits.part_count(upload.plan.request.size)):
            if index not in upload.notes:
                raise BadRequestError(f"part {index} of the upload is missing")

    async def commit(self, upload_id: str, file_digest: str | None) -> Published:
        await self.check_complete(upload_id)
        upload = self._arriving.pop(upload_id)
        if not await upload.base_is_intact:
            await self._clear(upload_id)
            raise ConflictError(f"{upload.plan.base} is damaged, so send the weights whole")
        notes = [note for _, note in sorted(upload.notes.items())]
        return await self._publisher.commit(upload.plan, upload_id, notes, file_digest)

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


def _without_base(request: BeginUpload) -> BeginUpload:
    return request.model_copy(update={"base": None})
