"""Turns results into JSON or protobuf a little at a time, so that they stay packed until then.

A reply is plain data in which long lists are lazy: `Runs`, or a generator of items.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from types import GeneratorType
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from pydantic_core import to_json

from rollserve.core.columns import Columns
from rollserve.core.experts import RoutedExperts
from rollserve.core.pacing import breathe
from rollserve.core.results import ErrorInfo, RolloutStart, unscored
from rollserve.ingress.progress import GroupProgress, SampleProgress
from rollserve.proto.convert import to_message

Json = dict[str, Any]

_RUN_BYTES = 16 * 1024
_CHUNK_BYTES = 256 * 1024
_LENGTH_DELIMITED = 2


@dataclass(frozen=True)
class Runs:
    """One list, as its consecutive parts."""

    parts: Iterable[list[Any]]


def per_token(read: Callable[[Columns], list[Any]], *columns: Columns) -> Runs | list[Any]:
    """The list that `read` would give for all of the columns at once."""
    if sum(each.nbytes for each in columns) <= _RUN_BYTES:
        return list(chain.from_iterable(map(read, columns)))

    def parts() -> Iterator[list[Any]]:
        for each in filter(None, columns):
            step = max(1, _RUN_BYTES * len(each) // each.nbytes)
            for start in range(0, len(each), step):
                yield read(each[start : start + step])

    return Runs(parts())


def token_ids(columns: Columns) -> Runs | list[Any]:
    return per_token(lambda run: run.token_ids.tolist(), Columns(columns.token_ids))


def prompt_ids(group: GroupProgress) -> Runs | list[Any]:
    return token_ids(Columns(group.prompt.token_ids))


def logprobs(columns: Columns) -> Runs | list[Any]:
    return per_token(Columns.logprob_list, Columns(columns.token_ids, columns.logprobs))


def result_data(start: RolloutStart, groups: list[GroupProgress]) -> Json:
    """In the shape of `RolloutResult`."""
    return start.wire() | {"groups": (group_data(group) for group in groups)}


def group_data(group: GroupProgress) -> Json:
    """In the shape of `Group`."""
    if group.error is not None:
        error = ErrorInfo.of(group.error).wire()
        return _present(
            index=group.index, id=group.id, prompt_token_ids=[], samples=[], error=error
        )
    scores, sampling = group.prompt_scores, group.sampling
    return _present(
        index=group.index,
        id=group.id,
        prompt_token_ids=prompt_ids(group),
        samples=(_sample_data(sample, group) for sample in group.samples),
        prompt_logprobs=logprobs(scores) if scores else None,
        images=[image.place.wire() for image in group.prompt.images] or None,
        prompt_top_logprobs=_tops(scores) if scores and sampling.prompt_logprobs else None,
        continuation_start=group.continuation_start,
        timing=group.timing(),
    )


def scores_data(start: RolloutStart, groups: list[GroupProgress]) -> Json:
    """In the shape of `ScoreResult`."""
    version = min(map(int, start.metadata), default=0)
    return start.wire() | {"scores": (_score_data(group, version) for group in groups)}


def _score_data(group: GroupProgress, version: int) -> Json:
    common = _present(index=group.index, id=group.id, version=version)
    if group.error is not None:
        return common | {"error": ErrorInfo.of(group.error).wire()}
    if (scores := group.prompt_scores) is None:
        finish = group.samples[0].finish
        return common | {"error": unscored(finish and finish.stop_reason).wire()}
    return common | _present(
        token_ids=token_ids(scores),
        logprobs=logprobs(scores),
        top_logprobs=_tops(scores) if group.sampling.prompt_logprobs else None,
        continuation_start=group.continuation_start,
    )


def _sample_data(sample: SampleProgress, group: GroupProgress) -> Json:
    assert sample.finish is not None
    return _present(
        token_ids=token_ids(sample.columns),
        logprobs=logprobs(sample.columns),
        versions=[dict(span) for span in sample.versions],
        finish_reason=sample.finish.reason,
        stop_reason=sample.finish.stop_reason,
        text=sample.text,
        top_logprobs=_tops(sample.columns) if group.sampling.logprobs else None,
        message=sample.message,
        **extras(group, sample.columns, sample),
    )


def extras(group: GroupProgress, run: Columns, ended: SampleProgress | None) -> Json:
    """Of a run of a sample's tokens. The experts come whole, once the sample has ended."""
    sampling, found = group.sampling, Json()
    if sampling.return_untruncated_logprobs:
        found["untruncated_logprobs"] = logprobs(Columns(run.token_ids, run.untruncated))
    if sampling.return_sampling_mask:
        found["sampling_mask"] = per_token(Columns.masks, run)
    if sampling.return_routed_experts and group.routing_shape and ended and ended.columns:
        ids = np.concatenate(
            [ended.prompt_experts or [], ended.columns.experts], dtype=np.int16, casting="unsafe"
        )
        rows = ids.reshape(-1, *group.routing_shape)
        if sampling.pack_routed_experts:
            found["packed_experts"] = RoutedExperts(rows).packed()
        else:
            parts = np.array_split(rows, 1 + rows.nbytes // _RUN_BYTES)
            found["routed_experts"] = Runs(part.tolist() for part in parts)
    return found


def _tops(columns: Columns) -> Runs | list[Any]:
    return per_token(
        lambda run: [{"token_ids": ids, "logprobs": values} for ids, values in run.tops()], columns
    )


def _present(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _is_lazy(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_is_lazy, value.values()))
    return type(value) in (Runs, GeneratorType)


async def json_chunks(value: Any, before: bytes = b"", after: bytes = b"") -> AsyncGenerator[bytes]:
    """Only the last chunk can be short."""
    pending, size = [before], 0
    await breathe()
    for piece in _json_pieces(value):
        if size > _CHUNK_BYTES:
            yield b"".join(pending)
            pending, size = [], 0
        pending.append(piece)
        size += len(piece)
        await breathe()
    yield b"".join([*pending, after])


def is_last(chunk: bytes) -> bool:
    return len(chunk) <= _CHUNK_BYTES


def _json_pieces(value: Any) -> Iterator[bytes]:
    if not _is_lazy(value):
        yield to_json(value)
        return
    is_object, comma = isinstance(value, dict), b""
    yield b"{" if is_object else b"["
    if isinstance(value, Runs):
        for part in filter(None, value.parts):
            yield comma + to_json(part)[1:-1]
            comma = b","
    else:
        for item in value:
            yield comma + to_json(item) + b":" if is_object else comma
            yield from _json_pieces(value[item] if is_object else item)
            comma = b","
    yield b"}" if is_object else b"]"


async def proto_pieces(kind: type[Message], data: Json) -> list[bytes]:
    """Messages that follow each other are read as one, with their repeated fields joined.

    protobuf serializes a message in one call, which held the loop for 0.66 s with 112 MiB.
    """
    await breathe()
    lazy = {name: value for name, value in data.items() if _is_lazy(value)}
    plain = {name: value for name, value in data.items() if name not in lazy}
    pieces = [to_message(kind, plain).SerializeToString()]
    for name, value in lazy.items():
        if isinstance(value, Runs):
            for part in value.parts:
                pieces.append(to_message(kind, {name: part}).SerializeToString())
                await breathe()
            continue
        field = kind.DESCRIPTOR.fields_by_name[name]
        for item in [value] if isinstance(value, dict) else value:
            nested = await proto_pieces(GetMessageClass(field.message_type), item)
            length = _varint(sum(map(len, nested)))
            pieces += [_varint(field.number << 3 | _LENGTH_DELIMITED) + length, *nested]
    return pieces


def _varint(number: int) -> bytes:
    *more, last = (number >> shift & 127 for shift in range(0, number.bit_length() or 1, 7))
    return bytes([*(group | 128 for group in more), last])
