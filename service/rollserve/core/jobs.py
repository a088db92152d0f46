"""What passes between the ingress and a replica."""

from dataclasses import dataclass, field

from rollserve.core.policies import VersionId
from rollserve.core.requests import Sampling
from rollserve.core.results import FinishReason

Top = tuple[list[int], list[float]]


@dataclass(frozen=True, slots=True)
class SampleJob:
    index: int
    drawn: list[int]
    """Tokens drawn by an earlier attempt, to continue from."""
    seed: int | None
    score_prompt: bool


@dataclass(frozen=True, slots=True)
class GroupJob:
    version: VersionId | None
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    samples: list[SampleJob]


@dataclass(slots=True)
class Chunk:
    """One sample's next tokens."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    top: list[Top] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    prompt_scores: tuple[list[float], list[Top]] | None = None
    """From the prompt's second token on."""

    def stop_after(self, count: int, stop: str) -> None:
        del self.token_ids[count:], self.logprobs[count:], self.top[count:]
        self.finish_reason, self.stop_reason = "stop", stop
