"""Weights as parts that are each checked, stored and read by themselves, whole or as a patch.

A part travels as its SHA-256 and then its bytes or a patch, which is always shorter. A patch is a
seal, the new values of some 16-bit words, and one byte for each with its distance from the last.
The seal ties it to its place, to the part that it was made from, and to the result.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

CHAIN = 32
"""Each delta has one in this many parts whole, in turn. So no part needs more uploads."""
DIGEST_BYTES = 32

_OF_PARTS = "sha256-parts:"
_LONGEST_GAP = 256
_ROW = 32


def digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()


def joint_digest(digests: Iterable[bytes]) -> str:
    return _OF_PARTS + digest(b"".join(digests)).hex()


def seal(index: int, before: bytes, after: bytes, changes: Any) -> bytes:
    return digest(index.to_bytes(8, "little") + before + after + digest(changes))


def diff(old: Any, new: Any) -> bytes | None:
    """The changes from one part to another, unless they would take over half of its size."""
    if len(new) % 2:
        return None
    changed = np.frombuffer(old, "<u2") != (words := np.frombuffer(new, "<u2"))
    changed[_LONGEST_GAP - 1 :: _LONGEST_GAP] = True
    if 2 * (DIGEST_BYTES + 3 * np.count_nonzero(changed)) > len(new):
        return None
    # numpy finds what is rare far more slowly, so this first drops the runs of eight without any.
    runs = np.flatnonzero((bits := np.packbits(changed)) != 0)
    within = np.flatnonzero(np.unpackbits(bits.take(runs)).view(bool))
    places = runs.take(within >> 3) * 8 + (within & 7)
    gaps = np.diff(places, prepend=-1) - 1
    return words.take(places).tobytes() + gaps.astype(np.uint8).tobytes()


def read_patch(patch: Any, size: int) -> tuple[Any, Any]:
    """The gaps before its words in a part of that size, and their values."""
    count, rest = divmod(len(patch) - DIGEST_BYTES, 3)
    if count < 0 or rest or size % 2:
        raise ValueError("this is no patch")
    gaps = np.frombuffer(patch, np.uint8, count, DIGEST_BYTES + 2 * count)
    if 2 * (int(gaps.sum()) + count) > size:
        raise ValueError("the patch goes beyond the part")
    return gaps, np.frombuffer(patch, "<u2", count, DIGEST_BYTES)


def places_after(gaps: Any) -> Any:
    # numpy holds the interpreter's lock through one long running sum, but not through many.
    rows = np.ones((len(gaps) // _ROW + 1, _ROW), np.int64)
    places = rows.reshape(-1)[: len(gaps)]
    places += gaps
    rows.cumsum(1, out=rows)
    rows += (rows[:, -1].cumsum() - rows[:, -1] - 1)[:, None]
    return places


def apply(patch: Any, part: Any) -> None:
    gaps, values = read_patch(patch, len(part))
    np.frombuffer(part, "<u2")[places_after(gaps)] = values


class Verifier:
    """Takes a version's parts in order, for either kind of digest."""

    def __init__(self, expected: str) -> None:
        self._kind, _, self._expected = expected.partition(":")
        self._hash = hashlib.sha256()

    def update(self, part: Any) -> None:
        self._hash.update(digest(part) if f"{self._kind}:" == _OF_PARTS else part)

    @property
    def matches(self) -> bool:
        return self._hash.hexdigest() == self._expected
