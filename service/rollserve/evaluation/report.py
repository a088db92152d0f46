"""Writes groups or episodes as one HTML file.

The page's script reads one table of all samples at once. A group's tokens are compressed into an
element of their own, and unpacked when someone opens it. Text gets into the page only as data.
"""

import base64
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources
from statistics import fmean
from typing import Any, TextIO

from rollserve.client.episode import Episode
from rollserve.client.trajectory import Trajectory, last_turns
from rollserve.core.results import Timing
from rollserve.core.text import CONTEXT_TOKENS, INCOMPLETE, Decode
from rollserve.evaluation.results import SavedGroup

_DATA_MARK = "<!-- data -->"


@dataclass
class Item:
    """A group or an episode."""

    name: str
    prompt: list[int]
    samples: list[tuple[Trajectory, str]]
    """Each with how it ended."""
    timings: list[tuple[Timing, float]]
    """Each with the seconds before it that the agent spent elsewhere."""
    part: str = "sample"
    error: str | None = None

    @classmethod
    def of_group(cls, group: SavedGroup) -> "Item":
        samples: list[tuple[Trajectory, str]] = []
        for sample in group.samples:
            samples.append((row := Trajectory(reward=sample.reward), sample.finish_reason))
            row._add([], sample)
        timings = [(group.timing, 0.0)] if group.timing else []
        error = group.error.message if group.error else None
        return cls(group.name, group.prompt_token_ids, samples, timings, error=error)

    @classmethod
    def of_episode(cls, episode: Episode) -> "Item":
        info, turns, timings = episode.info, episode.turns, []
        for turn in turns:
            free_at = info.opened_at if turn.parent is None else _end(turns[turn.parent].timing)
            timings.append((turn.timing, max(0.0, turn.timing.started_at - free_at)))
        endings: list[str] = [
            "abort" if info.aborted else e.sample.finish_reason for e in last_turns(turns)
        ]
        name = f"{info.group} {episode.id}" if info.group else episode.id
        return cls(
            name, [], list(zip(episode.trajectories, endings, strict=True)), timings, "branch"
        )


def write_report(file: TextIO, title: str, items: Iterable[Item], decode: Decode) -> int:
    """Gives the number of samples."""
    page = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    head, tail = page.split(_DATA_MARK)
    file.write(head)
    texts = _token_texts(decode)
    table: list[dict[str, Any]] = []
    for number, item in enumerate(items):
        body = {
            "prompt": decode(item.prompt),
            "samples": [_tokens(row, texts) for row, _ in item.samples],
        }
        packed = base64.b64encode(zlib.compress(json.dumps(body).encode(), 3)).decode()
        file.write(f'<script type="text/plain" id="tokens-{number}">{packed}</script>\n')
        table.append(
            {
                "name": item.name,
                "part": item.part,
                "error": item.error,
                "samples": [_figures(*each) for each in item.samples],
                "timings": [timing.wire() | {"tool": tool} for timing, tool in item.timings],
            }
        )
    data = json.dumps({"title": title, "items": table}).replace("<", "\\u003c")
    file.write(f'<script type="application/json" id="data">{data}</script>{tail}')
    return sum(len(each["samples"]) for each in table)


def _end(timing: Timing) -> float:
    return timing.started_at + timing.queued + timing.loading + timing.prefill + timing.decode


def _figures(row: Trajectory, finish: str) -> dict[str, Any]:
    own = [each for each, v in zip(row.logprobs, row.versions, strict=False) if v is not None]
    return {
        "reward": row.reward,
        "length": len(own),
        "logprob": round(fmean(own), 3) if own else None,
        "finish": finish,
        "versions": sorted({each for each in row.versions if each is not None}),
    }


def _tokens(row: Trajectory, texts: Callable[[list[int]], Iterator[str]]) -> dict[str, Any]:
    return {
        "texts": list(texts(row.token_ids)),
        "logprobs": [round(each, 3) for each in row.logprobs],
        "versions": row.versions,
        "trained": row.loss_mask,
    }


def _token_texts(decode: Decode) -> Callable[[list[int]], Iterator[str]]:
    """A character that spans tokens shows in the last of them."""

    @cache
    def text_of(*ids: int) -> str:
        # Decoders drop a space at the start, so the ids are decoded behind themselves.
        alone, twice = decode(list(ids)), decode([*ids, *ids])
        return twice.removeprefix(alone) if INCOMPLETE not in alone else alone

    def texts(ids: list[int]) -> Iterator[str]:
        held: list[int] = []
        for count, token in enumerate(ids, 1):
            text = text_of(*held, token)
            goes_on = text.endswith(INCOMPLETE) and len(held) < 2 * CONTEXT_TOKENS
            held = [*held, token] if goes_on and count < len(ids) else []
            yield "" if held else text

    return texts
