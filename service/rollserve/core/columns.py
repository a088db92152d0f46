"""What is known of each token in a run, in packed arrays."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import accumulate, pairwise, starmap
from operator import attrgetter
from typing import Any, Self

Top = tuple[list[int], list[float]]

_INTS: Any = partial(array, "i")
_FLOATS: Any = partial(array, "f")


@dataclass(slots=True)
class Columns:
    """A column has the same number of entries for every token, which is none if nobody asked.

    An entry takes 4 bytes here, and about 35 in a list. An engine's logprobs are float32 anyway.
    """

    token_ids: "array[int]" = field(default_factory=_INTS)
    logprobs: "array[float]" = field(default_factory=_FLOATS)
    """NaN for a prompt's first token."""
    top_ids: "array[int]" = field(default_factory=_INTS)
    top_logprobs: "array[float]" = field(default_factory=_FLOATS)
    """Likeliest first. Minus infinity fills the places that no token has."""
    untruncated: "array[float]" = field(default_factory=_FLOATS)
    experts: "array[int]" = field(default_factory=partial(array, "h"))
    """Those of each layer, at the position before the token."""
    mask_sizes: "array[int]" = field(default_factory=_INTS)
    mask_ids: "array[int]" = field(default_factory=_INTS)
    """The one column whose width varies, as `mask_sizes` tells."""

    @classmethod
    def of(cls, **entries: Iterable[Any]) -> Self:
        columns = cls()
        for name, values in entries.items():
            getattr(columns, name).extend(values)
        return columns

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, tokens: slice) -> "Columns":
        start, stop, _ = tokens.indices(count := len(self))
        widths = ((each, len(each) // max(1, count)) for each in _arrays(self))
        cut = Columns(*(each[start * width : stop * width] for each, width in widths))
        if self.mask_sizes:
            first = sum(self.mask_sizes[:start])
            cut.mask_ids = self.mask_ids[first : first + sum(cut.mask_sizes)]
        return cut

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, self.pack()

    def pack(self) -> tuple[bytes, ...]:
        return tuple(each.tobytes() for each in _arrays(self))

    def named(self) -> dict[str, bytes]:
        """For the store, so no column may change its name or its type."""
        return {name: data for name, data in zip(_NAMES, self.pack(), strict=True) if data}

    @property
    def nbytes(self) -> int:
        return sum(len(each) * each.itemsize for each in _arrays(self))

    def extend(self, later: "Columns") -> None:
        for own, more in zip(_arrays(self), _arrays(later), strict=True):
            own.extend(more)

    def logprob_list(self) -> list[float | None]:
        values: list[Any] = self.logprobs.tolist()
        if values and math.isnan(values[0]):
            values[0] = None
        return values

    def tops(self) -> list[Top]:
        """For each token, the likeliest ids and their logprobs."""
        width = len(self.top_ids) // max(1, len(self))
        ids, logprobs, tops = self.top_ids.tolist(), self.top_logprobs.tolist(), []
        for place in range(len(self)):
            start, stop = place * width, (place + 1) * width
            while stop > start and logprobs[stop - 1] == -math.inf:
                stop -= 1
            tops.append((ids[start:stop], logprobs[start:stop]))
        return tops

    def masks(self) -> list[list[int]]:
        ends = pairwise(accumulate(self.mask_sizes, initial=0))
        return [self.mask_ids[start:end].tolist() for start, end in ends]


_NAMES = [column.name for column in fields(Columns)]
_arrays = attrgetter(*_NAMES)
_TYPES = [each.typecode for each in _arrays(Columns())]


def from_named(named: dict[str, bytes]) -> Columns:
    return unpack(*(named.get(name, b"") for name in _NAMES))


def unpack(*packed: bytes) -> Columns:
    columns: list[array[Any]] = list(starmap(array, zip(_TYPES, packed, strict=True)))
    return Columns(*columns)
