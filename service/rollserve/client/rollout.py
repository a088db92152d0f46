"""Builds a rollout from what a trainer holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from rollserve.client.images import as_url, with_urls
from rollserve.core.requests import Batch, Scoring, as_prompt
from rollserve.core.results import Group, Score, unscored
from rollserve.core.schema import parse
from rollserve.errors import BadRequestError

PromptLike = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""Text, token ids (a list, array or tensor), a chat's messages, or a prompt object as in REST."""


class SamplingOptions(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int] | None
    structured_outputs: Mapping[str, Any] | None
    thinking_token_budget: int | None
    logprobs: int
    prompt_logprobs: int | None
    return_sampling_mask: bool
    return_untruncated_logprobs: bool
    return_routed_experts: bool
    detokenize: bool | None
    skip_special_tokens: bool
    include_stop_str_in_output: bool


class RolloutOptions(SamplingOptions, total=False):
    """The request's fields and its sampling, side by side. docs/api.md explains each."""

    policy: str | None
    n: int
    on_update: Literal["finish", "switch", "abort"]
    request_id: str | None
    timeout_seconds: float | None
    cache_salt: str | None
    priority: int
    hold_seconds: float


_REQUEST_OPTIONS = RolloutOptions.__annotations__.keys() & Batch.model_fields.keys()


class Groups(list[Group]):
    """A rollout's groups, in the order of its prompts."""

    request_id: str
    metadata: dict[int, dict[str, Any]]
    """By version, the metadata that it was pushed with."""
    _versions: Mapping[int, int] = {}
    _newest_only = False


class ScoreOptions(TypedDict, total=False):
    policy: str | None
    temperature: float
    logprobs: int
    request_id: str | None
    timeout_seconds: float | None
    priority: int


def build_batch(prompts: Iterable[PromptLike], options: Mapping[str, Any]) -> Batch:
    fields = plain_fields(options)
    own = {name: fields.pop(name) for name in _REQUEST_OPTIONS & fields.keys()}
    if fields.get("return_routed_experts"):
        fields["pack_routed_experts"] = True
    return parse(Batch, own | {"prompts": _prompts(prompts), "sampling": fields})


def build_scoring(sequences: Iterable[PromptLike], options: Mapping[str, Any]) -> Batch:
    fields = plain_fields(options) | {"sequences": _prompts(sequences)}
    return parse(Scoring, fields).as_rollout(Batch)


def read_score(group: Group, version: int) -> Score:
    aborted = group.error is None and group.prompt_logprobs is None
    return Score.model_construct(
        index=group.index,
        id=group.id,
        token_ids=group.prompt_token_ids,
        logprobs=group.prompt_logprobs or [],
        top_logprobs=group.prompt_top_logprobs,
        continuation_start=group.continuation_start,
        version=version,
        error=unscored(group.samples[0].stop_reason) if aborted else group.error,
    )


def plain_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in fields.items()}


def prompt_fields(prompt: PromptLike) -> Any:
    fields = plain_fields(prompt) if isinstance(prompt, Mapping) else as_prompt(_plain(prompt))
    for name, convert in (("images", as_url), ("messages", with_urls)):
        if isinstance(fields, dict) and isinstance(fields.get(name), list):
            fields[name] = list(map(convert, fields[name]))
    return fields


def _prompts(prompts: Iterable[PromptLike]) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        raise BadRequestError("prompts is a list of prompts; put a single one in a list")
    return list(map(prompt_fields, prompts))


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python values."""
    if isinstance(value, list | tuple) and not {int} >= set(map(type, value)):
        return [item.tolist() if hasattr(item, "tolist") else item for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
