"""What a rollout gives back."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from rollserve.core.experts import RoutedExperts
from rollserve.core.schema import Output
from rollserve.errors import RollserveError, UnavailableError, from_wire

FinishReason = Literal["stop", "length", "abort"]


class VersionSpan(Output):
    """Tokens `start` to `end - 1` of a sample come from `version`. The base model is 0."""

    version: int
    start: int
    end: int


class TopLogprobs(Output):
    """The likeliest tokens at one position, likeliest first, without those of probability zero."""

    token_ids: list[int] = []
    logprobs: list[float] = []


class Sample(Output):
    token_ids: list[int] = []
    logprobs: list[float] = []
    """For each token, its logprob in the distribution that it was sampled from."""
    versions: list[VersionSpan] = []
    finish_reason: FinishReason
    stop_reason: int | str | None = None
    """The token id or string that stopped the sample, or the cause of an abort."""
    text: str | None = None
    top_logprobs: list[TopLogprobs] | None = None
    untruncated_logprobs: list[float] | None = None
    sampling_mask: list[list[int]] | None = None
    """For each token, the ids that it was sampled from."""
    routed_experts: RoutedExperts | None = Field(
        None, validation_alias=AliasChoices("routed_experts", "packed_experts")
    )
    """By position in the prompt and the sample, all but the last, and then by layer."""
    message: dict[str, Any] | None = None
    """The sample as an assistant's message in OpenAI's form, if the prompt asked for it."""


class ErrorInfo(Output):
    code: str
    message: str

    @classmethod
    def of(cls, error: RollserveError) -> "ErrorInfo":
        return cls(code=error.code, message=str(error))

    def exception(self) -> RollserveError:
        return from_wire(self.message, self.code)


class ErrorReply(Output):
    error: ErrorInfo


class ImagePlace(Output):
    """An image's tokens lie from `start` to `end - 1` of the prompt's."""

    start: int
    end: int
    width: int
    height: int
    grid_thw: list[int] | None = None
    """The processor's `image_grid_thw`, if it has one."""


class Timing(Output):
    """Where a group's seconds went. The four stages add up to its time in the service."""

    started_at: float = 0.0
    """When its request arrived, in seconds since the epoch."""
    queued: float = 0.0
    """In no other stage: tokenized, paused, on its way, or waiting for room."""
    loading: float = 0.0
    """On a replica that did not have its adapter ready."""
    prefill: float = 0.0
    decode: float = 0.0
    """From its first token to the end of its last sample."""
    cached_tokens: int = 0
    """Of the prompt."""
    preemptions: int = 0
    """How often a sample had to give up its KV cache, and be computed again."""
    replica: str | None = None
    """The last that had it."""


class Group(Output):
    """One prompt's samples, or its error."""

    index: int
    id: str | int | None = None
    """Its prompt's."""
    prompt_token_ids: list[int] = []
    samples: list[Sample] = []
    prompt_logprobs: list[float | None] | None = None
    """For each prompt token, the model's unscaled logprob. The first token has none."""
    prompt_top_logprobs: list[TopLogprobs] | None = None
    continuation_start: int | None = None
    """Where the prompt's continuation starts among its ids."""
    images: list[ImagePlace] | None = None
    timing: Timing | None = None
    error: ErrorInfo | None = None

    def __eq__(self, other: object) -> bool:
        """Two runs with one seed give equal groups, however long they took."""
        untimed = {"timing": None}
        return isinstance(other, Group) and vars(self) | untimed == vars(other) | untimed


class Score(Output):
    """One sequence's logprobs, or its error."""

    index: int
    id: str | int | None = None
    token_ids: list[int] = []
    logprobs: list[float | None] = []
    """One for each token, at the request's temperature. The first is null."""
    top_logprobs: list[TopLogprobs] | None = None
    continuation_start: int | None = None
    version: int = 0
    error: ErrorInfo | None = None


def unscored(cause: object) -> ErrorInfo:
    return ErrorInfo.of(UnavailableError(f"it was aborted before it was scored: {cause}"))


class RolloutStart(Output):
    request_id: str
    policy: str | None = None
    metadata: dict[str, dict[str, Any]]
    """By version, the metadata that it was pushed with."""
    newest_only: bool | None = None
    """With full weights: once there is a newer version, this one cannot be asked for."""


class RolloutResult(RolloutStart):
    groups: list[Group]


class ScoreResult(RolloutStart):
    scores: list[Score]


class RolloutEvent(Output):
    """A message of a stream. With no field set, it is a heartbeat."""

    start: RolloutStart | None = None
    group: Group | None = None
    metadata: dict[str, dict[str, Any]] | None = None
    """Of a version that the rollout has switched to. It comes before any group that used it."""


class Aborted(Output):
    request_id: str
