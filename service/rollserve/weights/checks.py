"""What a push's values are held to, once its header has been held to the model."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Self

import numpy as np

from rollserve.core.model import ModelRecord
from rollserve.core.policies import FULL_WEIGHTS
from rollserve.errors import BadRequestError, quote
from rollserve.weights import adapters, full_weights
from rollserve.weights.parts import places_after, read_patch
from rollserve.weights.tensors import ITEM_BYTES, TensorFile, TensorSpec
from rollserve.weights.values import check_magnitude

_WIDEST = max(ITEM_BYTES.values())


class _Span(NamedTuple):
    start: int
    end: int
    spec: TensorSpec
    scale: float


@dataclass(frozen=True)
class Checks:
    header: bytes
    spans: list[_Span]
    """Of the floats that the engine will use, in the file's order."""
    ties: list[tuple[str, str]]
    """Tensors that must be equal."""

    @classmethod
    def of(cls, config: dict[str, Any], header: bytes, size: int, record: ModelRecord) -> Self:
        file, ties = TensorFile([header], size), []
        if config == FULL_WEIGHTS:
            found = full_weights.plan(file.specs.values(), record.tensors)
            scales = {name: 1.0 for name, spec in file.specs.items() if spec.dtype in ITEM_BYTES}
            for name, source in found.items():
                if (twin := record.tensors[name].tied_to) is not None:
                    ties.append((source.spec.name, found[twin].spec.name))
        else:
            layers = adapters.plan(config, file, record)
            scales = {each.a: 1.0 for each in layers} | {each.b: abs(each.scale) for each in layers}
        spans = [
            _Span(file.offsets[name], file.offsets[name] + spec.size, spec, scales[name])
            for name, spec in file.specs.items()
            if name in scales
        ]
        return cls(header, spans, ties)

    def require_separable(self) -> None:
        """For parts that are checked apart from each other."""
        for head, embedding in self.ties:
            raise BadRequestError(f"{quote(head)} is tied to {quote(embedding)}; leave it out")
        for span in self.spans:
            if span.start % ITEM_BYTES[span.spec.dtype]:
                raise BadRequestError(f"{quote(span.spec.name)} is not aligned to its dtype")

    def check_part(self, start: int, part: Any) -> None:
        """Of an element that the part's edge cuts, it checks nothing."""
        data, header = memoryview(part), self.header[start : start + len(part)]
        _check_header(data[: len(header)] == header)
        for span in self._within(start, start + len(data)):
            width = ITEM_BYTES[span.spec.dtype]
            first = max(span.start, start + (span.start - start) % width) - start
            last = min(span.end - start, len(data))
            if (count := (last - first) // width) > 0:
                check_magnitude(span.spec, data[first : first + count * width], span.scale)

    def check_patch(self, start: int, size: int, patch: Any) -> None:
        """A float's last word has its exponent, and so tells enough."""
        gaps, words = read_patch(patch, size)
        spans = list(self._within(start, start + size))
        kinds = {(span.spec.dtype, span.scale) for span in spans}
        if start >= len(self.header) and len(words) and kinds in ({("BF16", 1)}, {("F16", 1)}):
            with suppress(BadRequestError):  # Only a fault needs the words' places.
                check_magnitude(spans[0].spec, words)
                return
        header, places = np.frombuffer(self.header[start:], np.uint8), places_after(gaps)
        count = np.searchsorted(places, len(header) // 2)
        _check_header(
            (header[: len(header) & ~1].view("<u2")[places[:count]] == words[:count]).all()
        )
        for span in spans:
            width = ITEM_BYTES[span.spec.dtype]
            own = slice(*np.searchsorted(places, [(edge - start) // 2 for edge in span[:2]]))
            last = words[own] if width == 2 else words[own][(places[own] + 1) % (width // 2) == 0]
            if len(last):
                check_magnitude(span.spec, last.astype(f"<u{width}") << 8 * width - 16, span.scale)

    def scan(self, parts: Iterable[Any]) -> Iterator[Any]:
        """Passes on a whole file's parts, however they are cut, and raises at the first fault."""
        tied = {name for pair in self.ties for name in pair}
        digests = {name: hashlib.sha256() for name in tied}
        start, tail = 0, b""
        for part in (memoryview(each) for each in parts):
            self.check_part(start - len(tail), tail + part[:_WIDEST])
            self.check_part(start, part)
            for span in self._within(start, start + len(part)):
                if span.spec.name in tied:
                    own = part[max(0, span.start - start) : span.end - start]
                    digests[span.spec.name].update(own)
            start, tail = start + len(part), (tail + part[-_WIDEST:])[-_WIDEST:]
            yield part
        for head, embedding in self.ties:
            if digests[head].digest() != digests[embedding].digest():
                raise full_weights.untied(head, embedding)

    def _within(self, start: int, end: int) -> Iterator[_Span]:
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        later = (self.spans[place] for place in range(first, len(self.spans)))
        return takewhile(lambda span: span.start < end, later)


def _check_header(same: bool) -> None:
    if not same:
        raise BadRequestError("the weights do not begin with the header that the upload declared")
