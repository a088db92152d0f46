"""A version's weights, into the store and out of it, a part at a time and under their digest."""

import hashlib
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rollserve.core import limits
from rollserve.core.policies import VersionId
from rollserve.errors import ExpiredError, RollserveError
from rollserve.store.bucket import Bucket
from rollserve.store.layout import Weights


class WeightsWriter:
    """Calls block, so run them in a thread."""

    def __init__(self, bucket: Bucket) -> None:
        self._key = f"weights/{uuid.uuid4().hex}.safetensors"
        self._writer = bucket.writer(self._key)
        self._digest = hashlib.sha256()
        self._size = 0

    def write(self, part: Any) -> None:
        with ThreadPoolExecutor(1) as beside:
            hashing = beside.submit(self._digest.update, part)
            self._writer.write(part)
        hashing.result()
        self._size += len(part)

    def finish(self) -> Weights:
        self._writer.close()
        return Weights(key=self._key, digest=f"sha256:{self._digest.hexdigest()}", size=self._size)

    def discard(self) -> None:
        self._writer.discard()


def corrupt(version: VersionId, weights: Weights) -> RollserveError:
    return RollserveError(f"the store's {weights.key}, the weights of {version}, is corrupt")


def read_part(bucket: Bucket, version: VersionId, weights: Weights, index: int) -> Any:
    """Whoever reads all of them must check the digest."""
    if index == 0 and bucket.size(weights.key) not in (weights.size, None):
        raise corrupt(version, weights)
    start = index * limits.PART_BYTES
    part = bucket.read_range(weights.key, start, min(limits.PART_BYTES, weights.size - start))
    if part is None:
        raise ExpiredError(f"{version} has expired")
    return part


def read_weights(bucket: Bucket, version: VersionId, weights: Weights) -> Iterator[Any]:
    """The parts are known to be right only once the last has come without an error."""
    digest, count = hashlib.sha256(), limits.part_count(weights.size)
    for index in range(count):
        digest.update(part := read_part(bucket, version, weights, index))
        if index + 1 == count and f"sha256:{digest.hexdigest()}" != weights.digest:
            raise corrupt(version, weights)
        yield part
