"""Samples as a training batch."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rollserve.client.episode import AsyncEpisode, Episode
from rollserve.client.trajectory import Trajectory
from rollserve.core.results import Group
from rollserve.errors import BadRequestError

Item = Group | Trajectory | Episode | AsyncEpisode | Sequence[Episode | AsyncEpisode]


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
    """For each sequence, its item's place. Episodes with one `group` have that of the first."""
    cu_seqlens: Any
    """Where each sequence would start in one row without padding, and where the last ends."""
    aborted: Any
    """For each sequence, whether it was cut off. Its reward would be for half an answer."""
    episode_index: Any
    """For each sequence, the number of its episode. One that has none is an episode by itself."""
    rewards: Any
    """For each sequence, its episode's reward, or NaN."""
    untruncated_logprobs: Any = None
    """This and the rest are there if they were asked for."""
    sampling_mask_sizes: Any = None
    """For each token, how many ids it was sampled from."""
    sampling_mask: Any = None
    """Those ids, in one row, for one token after the other."""
    routed_experts: Any = None
    """For each token, [layers, top-k]. -1 for a sequence's last token, and for padding."""


def pack(
    items: Iterable[Item],
    *,
    layout: Literal["padded", "packed"] = "padded",
    pad_token_id: int = 0,
    return_tensors: Literal["np", "pt"] = "np",
) -> Packed:
    """Each sample with its prompt: in a row of its own, padded on the right, or all in one row."""
    if layout not in ("padded", "packed") or return_tensors not in ("np", "pt"):
        raise BadRequestError("layout is 'padded' or 'packed', and return_tensors 'np' or 'pt'")
    found = [(place, each) for place, item in enumerate(items) for each in _sequences(item)]
    first_places: dict[Any, int] = {}
    episodes: dict[Any, int] = {}
    sequences = [each for _, each in found]
    lengths = np.array([len(each.token_ids) for each in sequences], np.int64)
    real = np.arange(lengths.max(initial=0)) < lengths[:, None]
    if layout == "packed":
        real = np.ones((1, lengths.sum()), bool)

    def spread(rows: Iterable[Iterable[Any]], padding: float, kind: Any = np.int64) -> Any:
        values = np.array([value for row in rows for value in row], kind)
        table = np.full(real.shape + values.shape[1:], padding, kind)
        table[real] = values
        return table

    versions = ([-1 if v is None else v for v in each.versions] for each in sequences)
    arrays = [
        spread((each.token_ids for each in sequences), pad_token_id),
        real.astype(np.int64),
        spread(map(range, lengths), 0),
        spread((each.loss_mask for each in sequences), 0),
        spread((each.logprobs for each in sequences), 0, np.float32),
        spread(versions, -1),
        np.array(
            [first_places.setdefault(e.group or place, place) for place, e in found], np.int64
        ),
        np.cumsum([0, *lengths], dtype=np.int32),
        np.array([each.aborted for each in sequences], bool),
        np.array(
            [
                episodes.setdefault(e.episode_id or place, len(episodes))
                for place, e in enumerate(sequences)
            ],
            np.int64,
        ),
        np.array([each.reward for each in sequences], np.float32),
    ]
    batch = Packed(*arrays)
    if rows := _column(sequences, "untruncated_logprobs", 0.0):
        batch.untruncated_logprobs = spread(rows, 0, np.float32)
    if rows := _column(sequences, "sampling_mask", []):
        batch.sampling_mask_sizes = spread((map(len, row) for row in rows), 0)
        batch.sampling_mask = np.array([e for row in rows for mask in row for e in mask], np.int64)
    if routed := next((each.routed_experts for each in sequences if each.routed_experts), None):
        batch.routed_experts = np.full(real.shape + np.shape(routed)[1:], -1, np.int16)
        for each, (row, start) in zip(
            sequences, np.argwhere(real)[batch.cu_seqlens[:-1]], strict=True
        ):
            if own := each.routed_experts:
                batch.routed_experts[row, start : start + len(own)] = own
    if return_tensors == "pt":
        convert = importlib.import_module("torch").from_numpy
        return Packed(*(each if each is None else convert(each) for each in vars(batch).values()))
    return batch


def _column(sequences: list[Trajectory], name: str, blank: Any) -> list[list[Any]]:
    """With an entry for every token, or empty if no sequence has it."""
    rows = [getattr(each, name) or [] for each in sequences]
    gaps = (len(each.token_ids) - len(row) for each, row in zip(sequences, rows, strict=True))
    return [row + [blank] * gap for row, gap in zip(rows, gaps, strict=True)] if any(rows) else []


def _sequences(item: Item) -> Iterator[Trajectory]:
    if isinstance(item, Trajectory | Episode | AsyncEpisode):
        yield from [item] if isinstance(item, Trajectory) else item.trajectories
        return
    if not isinstance(item, Group):
        yield from (each for episode in item for each in episode.trajectories)
        return
    if item.error is not None:  # Leaving it out would shift the rows against their rewards.
        raise item.error.exception()
    for sample in item.samples:
        yield (own := Trajectory())
        own._add(item.prompt_token_ids, sample)
