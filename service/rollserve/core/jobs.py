"""What passes between the ingress and a replica."""

import uuid
from array import array
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

from rollserve.core.columns import Columns
from rollserve.core.holds import PauseMode
from rollserve.core.inputs import ModelInput
from rollserve.core.policies import VersionId
from rollserve.core.requests import Sampling
from rollserve.core.results import FinishReason


class Finish(NamedTuple):
    reason: FinishReason
    stop_reason: int | str | None = None


class HandBack(Enum):
    """Why a replica gives a sample back unfinished. The values are those of replies and metrics."""

    UPDATE = "update"
    """Its policy has a new version."""
    PAUSE_ABORT = "paused"
    PAUSE_KEEP = "kept"
    DRAINED = "drained"
    """The replica is leaving."""
    MOVED = "moved"
    """The replica holds other full weights."""
    BALANCED = "balanced"
    """The ingress has a replica with less to do."""


Ending = Finish | HandBack
Awaited = Literal["cache", "version"]
"""What a group waits for on a replica: room for its episode, or its version to be loaded."""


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
            return HandBack.PAUSE_KEEP
        return HandBack.PAUSE_ABORT if self.mode == "abort" else None


class Flow(NamedTuple):
    """Whose work a group is. Lower priorities go first, and each later field divides evenly."""

    priority: int = 0
    caller: str = ""
    policy: str = ""
    version: int = 0
    request_id: str = ""
    share: float = 1.0
    """The caller's weight among callers."""

    @property
    def levels(self) -> tuple[Any, ...]:
        return self[:-1]


@dataclass(frozen=True, slots=True)
class SampleJob:
    index: int
    generated: "array[int]" = field(default_factory=lambda: array("i"))
    """The tokens of an earlier attempt, to continue from."""
    seed: int | None = None
    score_prompt: bool = False
    forced: tuple[int, ...] = ()
    """For the self-check: the tokens to decode, in place of those that are drawn."""


@dataclass(frozen=True, slots=True)
class Terms:
    """What a group runs on, and when it must stop early."""

    version: VersionId | None = None
    cleared_pause: int = 0
    yields_to_update: bool = False
    generates_first: bool = False
    """Each sample gets a token before it yields, or pushes quicker than a prefill starve it."""
    cache_salt: str | None = None
    flow: Flow = field(default_factory=Flow)
    live: bool = False
    """Someone reads it as it comes, so tokens are not gathered into chunks."""


@dataclass(frozen=True, slots=True)
class GroupJob:
    terms: Terms
    prompt: ModelInput
    sampling: Sampling
    max_tokens: int
    samples: list[SampleJob]
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """They tell some parsers whether there is reasoning, which a grammar must wait for."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True, slots=True)
class ParseJob:
    prompt_end: list[int]
    samples: "list[tuple[array[int], Finish]]"
    sampling: Sampling
    tools: list[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Format:
    """How the service's parsers divide a sample's text, as far as a stream can know beforehand."""

    bare: Literal["reasoning", "content"] | None = "content"
    """What text is that does not start with `opens`. None if that shows only at its end."""
    opens: str = ""
    closes: str = ""
    """The marks around reasoning."""
    calls: tuple[str, ...] | None = ()
    """What a tool call starts with. None if any content may turn out to be one."""
    stripped: frozenset[str] = frozenset()
    """Of `reasoning` and `content`, those that lose the white space around them."""
    needs_special_tokens: bool = False


@dataclass(slots=True)
class Chunk:
    """One sample's next tokens."""

    index: int
    columns: Columns
    ending: Ending | None = None
    prompt_scores: Columns | None = None
    cached_tokens: int = 0
    """Of the prompt."""
    prompt_experts: "array[int] | None" = None
    """With a sample's first token, the experts of all of the prompt's positions but the last."""
    scheduled_at: float | None = None
    """When the engine began the sample's prefill, on the replica's monotonic clock."""
    preemptions: int = 0
    """Of the sample, so far."""


class Spent(NamedTuple):
    """A group's seconds on one replica so far, and its preemptions there."""

    loading: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    preemptions: int = 0


class ChunkBatch(NamedTuple):
    """A replica's message about one group."""

    replica: str
    """Serve may deliver a job to another one than was chosen."""
    chunks: list[Chunk]
    awaits: Awaited | None = None
    """Then the group takes no room in the engine."""
    spent: Spent = Spent()


GroupReply = ChunkBatch | Exception | None
"""None is the end of a group."""
