"""What passes between the ingress and a replica."""

from array import array
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rollserve.core.holds import PauseMode
from rollserve.core.policies import VersionId
from rollserve.core.requests import Sampling
from rollserve.core.results import FinishReason, Sample

Top = tuple[list[int], list[float]]

HandBack = Literal["update", "paused", "kept", "drained", "moved"]
"""Why a replica gives samples back: a new version, a pause to abort or keep, its leaving, or its
holding other full weights."""


class PauseNotice(NamedTuple):
    """The latest pause. Its mode is None once it has ended."""

    number: int = 0
    mode: PauseMode | None = None

    def supersedes(self, other: "PauseNotice") -> bool:
        return (self.number, self.mode is None) > (other.number, other.mode is None)

    def stops(self, cleared: int, sampling: Sampling) -> HandBack | None:
        """What it does to samples that were let past the pause numbered `cleared`."""
        if self.number <= cleared:
            return None
        if self.mode == "keep" and sampling.can_continue:
            return "kept"
        return "paused" if self.mode == "abort" else None


@dataclass(frozen=True, slots=True)
class SampleJob:
    index: int
    drawn: list[int]
    """Tokens drawn by an earlier attempt, to continue from."""
    seed: int | None
    score_prompt: bool


@dataclass(frozen=True, slots=True)
class Terms:
    """What a group runs on, and when it must stop early."""

    version: VersionId | None = None
    cleared_pause: int = 0
    yields_to_update: bool = False
    draws_first: bool = False
    """Each sample draws before it yields, or pushes quicker than a prefill would starve it."""
    cache_salt: str | None = None


@dataclass(frozen=True, slots=True)
class GroupJob:
    terms: Terms
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    samples: list[SampleJob]


@dataclass(frozen=True, slots=True)
class ParseJob:
    prompt_end: list[int]
    samples: list[Sample]
    sampling: Sampling
    tools: list[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any]


@dataclass(slots=True)
class Chunk:
    """One sample's next tokens. A hand-back is an empty chunk that ends with `abort`."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    top: list[Top] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    prompt_scores: tuple[list[float], list[Top]] | None = None
    """From the prompt's second token on."""

    def extend(self, later: "Chunk") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.top += later.top
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason

    def __reduce__(self) -> tuple[Any, ...]:
        """It crosses to the ingress as packed arrays."""
        rest = self.top, self.finish_reason, self.stop_reason, self.prompt_scores
        return _unpack, (self.index, array("i", self.token_ids), array("f", self.logprobs), *rest)

    def stop_after(self, count: int, stop: str) -> None:
        del self.token_ids[count:], self.logprobs[count:], self.top[count:]
        self.finish_reason, self.stop_reason = "stop", stop


def _unpack(index: int, token_ids: "array[int]", logprobs: "array[float]", *rest: Any) -> Chunk:
    return Chunk(index, token_ids.tolist(), logprobs.tolist(), *rest)
