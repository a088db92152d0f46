"""Tokens as a trainer wants them."""

from dataclasses import dataclass, field

import numpy as np

from rollserve.core.episodes import EpisodeInfo, Turn
from rollserve.core.experts import RoutedExperts
from rollserve.core.results import Sample


@dataclass
class Trajectory:
    """A whole conversation as one sequence. The lists have one entry for each token."""

    token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    """1 where the model generated the token, and this is the row to train it in."""
    logprobs: list[float] = field(default_factory=list)
    """0.0 where the model did not generate it."""
    versions: list[int | None] = field(default_factory=list)
    """None where it did not."""
    aborted: bool = False
    """Its last sample or its episode was cut off."""
    untruncated_logprobs: list[float] | None = None
    sampling_mask: list[list[int]] | None = None
    """Empty where the model did not generate the token."""
    routed_experts: RoutedExperts | None = None
    """For each token but the last."""
    images: list[str] = field(default_factory=list)
    """In an episode, the URL of each image, in order."""
    episode_id: str | None = None
    group: str | None = None
    reward: float | None = None

    def _add(self, given: list[int], sample: Sample, trains: bool = True) -> None:
        versions = [span.version for span in sample.versions for _ in range(span.start, span.end)]
        self.aborted = sample.finish_reason == "abort"
        self.token_ids += given + sample.token_ids
        self.loss_mask += [0] * len(given) + [int(trains)] * len(sample.token_ids)
        self.logprobs += [0.0] * len(given) + sample.logprobs
        self.versions += [None] * len(given) + versions
        for name, blank in (("untruncated_logprobs", float), ("sampling_mask", list)):
            own, more = getattr(self, name), getattr(sample, name) or []
            if own or more:
                gap = len(self.token_ids) - len(own := own or []) - len(more)
                own += [blank() for _ in range(gap)] + more
                setattr(self, name, own)
        if sample.routed_experts:  # They may cover earlier turns again.
            start = len(self.token_ids) - 1 - len(new := np.asarray(sample.routed_experts))
            earlier = np.asarray(self.routed_experts or new[:0])[:start]
            self.routed_experts = RoutedExperts(np.concatenate([earlier, new]))


def last_turns(turns: list[Turn]) -> list[Turn]:
    """Those that no other continues."""
    continued = {turn.parent for turn in turns if turn.continues}
    return [turn for turn in turns if turn.number not in continued]


def trajectories_of(episode: EpisodeInfo, turns: list[Turn]) -> list[Trajectory]:
    """A row for each of the last turns. A shared turn has its loss in the first."""
    rows, trained = [], set()
    for last in last_turns(turns):
        path = [last]
        while path[-1].continues and path[-1].parent is not None:
            path.append(turns[path[-1].parent])
        row = Trajectory(episode_id=episode.episode_id, group=episode.group)
        for turn in reversed(path):
            given = turn.token_ids if turn.continues else _kept_ids(turns, turn) + turn.token_ids
            row._add(given, turn.sample, turn.trainable and turn.number not in trained)
            row.images += turn.images
            trained.add(turn.number)
        row.aborted = episode.aborted
        rows.append(row)
    return rows


def _kept_ids(turns: list[Turn], turn: Turn) -> list[int]:
    pieces, end = [], turn.kept
    while turn.parent is not None and end:
        turn = turns[turn.parent]
        if end > turn.kept:
            pieces.append((turn.token_ids + turn.sample.token_ids)[: end - turn.kept])
        end = min(end, turn.kept)
    return [token for piece in reversed(pieces) for token in piece]
