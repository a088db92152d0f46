"""What our parts tell each other, inside the messages that vLLM passes between its processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Self

KEY = "rollserve"
"""Our entry in vLLM's `additional_config` and `extra_args`."""

CHUNK_TOKENS = 32


class Options(NamedTuple):
    """From the replica to the engine core and the workers, at their start."""

    patches: list[str]
    kernels: bool
    """Whether our Triton kernels may run."""
    bursts: bool
    expert_adapters: bool
    routing_replay: bool
    full_weights: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(**config.additional_config[KEY])


class Ask(NamedTuple):
    """What one sample asks for, beyond vLLM's sampling parameters."""

    chunk_tokens: int = CHUNK_TOKENS
    bursts: bool = False
    """Whether the worker can take it from one step to the next without the host."""
    scope: int = 0
    """Samples with the same scope draft from each other. With 0 it gets no drafts."""
    masks: bool = False
    untruncated: bool = False
    experts: bool = False
    scores: int | None = None
    """Score the prompt, with this many of the likeliest tokens at each position."""
    score_temperature: float = 1.0
    score_last: int | None = None
    """A last token to score. It is not in the prompt, since vLLM wants room to sample one."""
    forced: Sequence[int] = ()

    @classmethod
    def of(cls, params: Any) -> Self:
        """vLLM's own warm-up requests ask for nothing."""
        return cls(*(params.extra_args or {}).get(KEY, ()))


class StepKind(Enum):
    SINGLE = auto()
    """One of vLLM's own steps."""
    MIXED = auto()
    """One of vLLM's own steps, and then a burst for the samples that can take one."""
    BURST = auto()
    """Only a burst, whose first step is the one that vLLM has scheduled."""


@dataclass(slots=True)
class StepPlan:
    """From the scheduler to the workers, beside each of vLLM's `SchedulerOutput`s."""

    kind: StepKind = StepKind.SINGLE
    pending_drafts: int = 0
    """Any sample may be this much shorter than the scheduler counts, if drafts in flight fail."""
    steps: int = 0
    drafts: int = 0
    """For each sample, in each step of the burst."""
    ends: dict[str, int] = field(default_factory=dict)
    """The burst's samples, with the most positions that each will have computed after it."""
    blocks: list[tuple[str, tuple[list[int], ...]]] = field(default_factory=list)
    """KV blocks to append for the burst, by sample and then by group of layers."""

    @property
    def positions(self) -> int:
        """What the burst adds to those that vLLM has scheduled for a sample."""
        return self.steps * (1 + self.drafts) - (1 if self.kind is StepKind.BURST else 0)


class Scores(NamedTuple):
    """A piece of a prompt. Each row has a token and then the likeliest at its position."""

    start: int
    ids: Any
    logprobs: Any


@dataclass(slots=True)
class StepReport:
    """From the worker to the scheduler, beside each of vLLM's `ModelRunnerOutput`s."""

    mask_spans: list[list[int]] = field(default_factory=list)
    """For each row of logprobs, where its sampling mask is in `mask_ids`. Empty if too large."""
    mask_ids: Any = None
    experts: Any = None
    """For each row of logprobs, those of the position before its token."""
    prompt_experts: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)
    right: list[int] = field(default_factory=list)
    """At each n, how often just n of a sample's guesses in a step of the burst were right."""
    burst_seconds: float = 0
    idle_seconds: float = 0
    """How long the device waited for the host before the burst."""
