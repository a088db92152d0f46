"""Samples as a training batch."""

import importlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rollserve.client.trajectory import Trajectory
from rollserve.core.results import Group
from rollserve.errors import BadRequestError


@dataclass
class Packed:
    """The first six have an entry for each token: `logprobs[i, t]` is for `input_ids[i, t]`."""

    input_ids: Any
    attention_mask: Any
    position_ids: Any
    loss_mask: Any
    """1 where the model generated the token."""
    logprobs: Any
    """0.0 where it did not."""
    versions: Any
    """-1 where it did not."""
    group_index: Any
    """For each sequence, the place of its group or trajectory among those given."""
    cu_seqlens: Any
    """Where each sequence would start in one row without padding, and where the last ends."""
    aborted: Any
    """For each sequence, whether it was cut off. Its reward would be for half an answer."""


def pack(
    items: Iterable[Group | Trajectory],
    *,
    layout: Literal["padded", "packed"] = "padded",
    pad_token_id: int = 0,
    return_tensors: Literal["np", "pt"] = "np",
) -> Packed:
    """Each sample with its prompt: in a row of its own, padded on the right, or all in one row."""
    if layout not in ("padded", "packed") or return_tensors not in ("np", "pt"):
        raise BadRequestError("layout is 'padded' or 'packed', and return_tensors 'np' or 'pt'")
    found = [(place, each) for place, item in enumerate(items) for each in _sequences(item)]
    sequences = [each for _, each in found]
    lengths = np.array([len(each.token_ids) for each in sequences], np.int64)
    real = np.arange(lengths.max(initial=0)) < lengths[:, None]
    if layout == "packed":
        real = np.ones((1, lengths.sum()), bool)

    def spread(rows: Iterable[Iterable[Any]], padding: float, kind: Any = np.int64) -> Any:
        table = np.full(real.shape, padding, kind)
        table[real] = [value for row in rows for value in row]
        return table

    versions = ([-1 if v is None else v for v in each.versions] for each in sequences)
    arrays = [
        spread((each.token_ids for each in sequences), pad_token_id),
        real.astype(np.int64),
        spread(map(range, lengths), 0),
        spread((each.loss_mask for each in sequences), 0),
        spread((each.logprobs for each in sequences), 0, np.float32),
        spread(versions, -1),
        np.array([place for place, _ in found], np.int64),
        np.cumsum([0, *lengths], dtype=np.int32),
        np.array([each.aborted for each in sequences], bool),
    ]
    if return_tensors == "pt":
        return Packed(*map(importlib.import_module("torch").from_numpy, arrays))
    return Packed(*arrays)


def _sequences(item: Group | Trajectory) -> Iterator[Trajectory]:
    if isinstance(item, Trajectory):
        yield item
        return
    if item.error is not None:  # Leaving it out would shift the rows against their rewards.
        raise item.error.exception()
    for sample in item.samples:
        yield (own := Trajectory())
        own._add(item.prompt_token_ids, sample)
