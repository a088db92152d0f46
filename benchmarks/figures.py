"""Figures of alternating rounds: printed as they come, and summed up as ratios of medians."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

OURS, PEER = "rollserve", "vllm serve"


def alternating(arms: Sequence[T], rounds: int) -> Iterator[T]:
    """An engine drifts between minutes, so each round turns the last one's order around."""
    for turn in range(rounds):
        yield from arms[:: -1 if turn % 2 else 1]


class Figures:
    def __init__(self, hardware: str, output: Path | None) -> None:
        self._hardware = hardware
        self._output = output
        self._values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def note(self, figure: str, arm: str, value: float) -> None:
        self._values[figure][arm].append(float(value))
        print(f"  {figure}: {arm}: {value:.2f}", flush=True)
        if self._output is not None:
            kept = json.loads(self._output.read_text())["figures"] if self._output.exists() else {}
            self._output.write_text(
                json.dumps({"hardware": self._hardware, "figures": kept | self._values})
            )

    def summarize(self) -> None:
        print(f"\n{self._hardware}: median (lowest to highest), and ours over it")
        for figure, arms in self._values.items():
            print(figure)
            for arm, values in arms.items():
                median = statistics.median(values)
                spread = f"({min(values):.2f} to {max(values):.2f})"
                ratio = statistics.median(arms.get(OURS, values)) / (median or float("nan"))
                print(f"  {arm:36} {median:10.2f} {spread}  {ratio:.3f}")
