"""A version's weights: an index of parts, or in older stores one file. Calls block."""

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from pydantic import ValidationError

from rollserve.core import limits
from rollserve.core.policies import VersionId
from rollserve.errors import CorruptError, ExpiredError, RollserveError
from rollserve.store.bucket import Bucket
from rollserve.store.layout import Index, Weights
from rollserve.weights import parts

_INDEX_BYTES = 64 * limits.MIB
_READERS = 16
# Reading more for each delta would take away what deltas save.
_READ_BACK_BYTES = 512 * limits.MIB


class Objects(Protocol):
    def read_range(self, key: str, start: int, size: int) -> Any: ...


def upload_folder(upload_id: str) -> str:
    return f"parts/{upload_id}"


def part_key(upload_id: str, index: int) -> str:
    return f"{upload_folder(upload_id)}/{index}"


def tag_of(bucket: Bucket, upload_id: str, count: int) -> str | None:
    """None if the upload does not have that many parts."""
    entries = bucket.entries(upload_folder(upload_id))
    listing = "".join(f"{key} {entries[key].tag}\n" for key in sorted(entries))
    return parts.digest(listing.encode()).hex() if len(entries) == count else None


def write_index(bucket: Bucket, index: Index, size: int, uploads: dict[str, int]) -> Weights:
    bucket.create(key := f"weights/{uuid.uuid4().hex}.json", index.model_dump_json().encode())
    return Weights(key=key, digest=_digest(index), size=size, uploads=uploads)


def write_parts(bucket: Bucket, size: int, pieces: Iterable[Any]) -> Weights:
    upload_id, digests = uuid.uuid4().hex, []
    try:
        for place, piece in enumerate(pieces):
            bucket.create(part_key(upload_id, place), piece)
            digests.append(parts.digest(piece).hex())
        index = Index(digests=digests, depths=[1] * len(digests))
        return write_index(bucket, index, size, {upload_id: size})
    except RollserveError:
        bucket.delete_folder(upload_folder(upload_id))
        raise


def copy_weights(bucket: Bucket, version: VersionId, weights: Weights) -> Weights:
    """It reads them all, so a copy is readable. Parts are shared, and only their index is new."""
    reader = Reader(bucket, version, weights)
    if not weights.is_indexed:
        copy = write_parts(bucket, weights.size, reader.parts())
        return copy.model_copy(update={"file_digest": weights.digest})
    deque(reader.parts(), 0)
    key = write_index(bucket, reader.index, weights.size, weights.uploads).key
    return weights.model_copy(update={"key": key})


def is_intact(bucket: Bucket, version: VersionId, weights: Weights) -> bool:
    """Listings show any object that was written or removed. Only reading shows a disk's decay."""
    try:
        reader = Reader(bucket, version, weights)
        if weights.size <= _READ_BACK_BYTES:
            deque(reader.parts(), 0)
    except (CorruptError, ExpiredError):
        return False
    with ThreadPoolExecutor(_READERS) as pool:
        tags = pool.map(lambda upload: tag_of(bucket, upload, reader.count), weights.uploads)
        return dict(zip(weights.uploads, tags, strict=True)) == reader.index.tags


class Reader:
    def __init__(self, objects: Objects, version: VersionId, weights: Weights) -> None:
        self.weights, self.count = weights, limits.part_count(weights.size)
        self.index = Index()
        self._objects = objects
        self._version = version
        if weights.is_indexed:
            try:
                self.index = Index.model_validate_json(
                    bytes(self._read(weights.key, 0, _INDEX_BYTES))
                )
                sound = _digest(self.index) == weights.digest
            except (ValidationError, ValueError):
                sound = False
            depths = self.index.depths
            sound = sound and all(0 < depth <= len(weights.uploads) for depth in depths)
            if not (sound and len(self.index.digests) == len(depths) == self.count):
                raise self._corrupt(weights.key)

    def parts(self, read: Callable[[int], Any] | None = None) -> Generator[Any]:
        """In order, several at a time. They are right if the last has come without an error."""
        verifier, coming = parts.Verifier(self.weights.digest), deque[Future[Any]]()
        with ThreadPoolExecutor(_READERS) as pool:
            for index in range(self.count):
                for ahead in range(
                    index + len(coming), min(self.count, index + _READERS + _READERS // 2)
                ):
                    coming.append(pool.submit(read or self.part, ahead))
                part = coming.popleft().result()
                if not self.weights.is_indexed:
                    verifier.update(part)
                    if index + 1 == self.count and not verifier.matches:
                        raise self._corrupt(self.weights.key)
                yield part

    def part(self, index: int, held: tuple[str, memoryview] | None = None) -> Any:
        """`held` is an upload, and the part as that one left it, which may be patched in place."""
        size = limits.part_size(self.weights.size, index)
        if not self.weights.is_indexed:
            is_last = index + 1 == self.count  # Then a byte more shows a file that is too long.
            data = self._read(self.weights.key, index * limits.PART_BYTES, size + is_last)
            if len(data) != size:
                raise self._corrupt(self.weights.key)
            return data
        chain = list(self.weights.uploads)[-self.index.depths[index] :]
        keys = [part_key(upload, index) for upload in chain]
        if held is not None and held[0] in chain:
            data, patches = held[1], keys[chain.index(held[0]) + 1 :]
        else:
            data, patches = self._read(keys[0], 0, size), keys[1:]
            data = bytearray(data) if patches else data
        try:
            for key in patches:
                parts.apply(self._read(key, 0, size), data)
        except ValueError:
            raise self._corrupt(key) from None
        if parts.digest(data).hex() != self.index.digests[index]:
            raise self._corrupt(" or ".join(keys))
        return data

    def _read(self, key: str, start: int, size: int) -> Any:
        if (data := self._objects.read_range(key, start, size)) is None:
            raise ExpiredError(f"{self._version} has expired")
        return data

    def _corrupt(self, key: str) -> CorruptError:
        return CorruptError(f"the store's {key}, the weights of {self._version}, is corrupt")


def _digest(index: Index) -> str:
    return parts.joint_digest(map(bytes.fromhex, index.digests))
