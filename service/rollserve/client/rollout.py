"""Builds a rollout from what a trainer holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from rollserve.core.requests import Batch
from rollserve.core.results import Group
from rollserve.core.schema import parse
from rollserve.errors import BadRequestError

PromptLike = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""Text, token ids (a list, array or tensor), a chat's messages, or a prompt object as in REST."""


class RolloutOptions(TypedDict, total=False):
    """The request's fields and its sampling, side by side. docs/api.md explains each."""

    policy: str | None
    n: int
    on_update: Literal["finish", "switch", "abort"]
    request_id: str | None
    timeout_seconds: float | None
    cache_salt: str | None
    priority: int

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
    detokenize: bool | None
    skip_special_tokens: bool
    include_stop_str_in_output: bool


_REQUEST_OPTIONS = RolloutOptions.__annotations__.keys() & Batch.model_fields.keys()


class Groups(list[Group]):
    """A rollout's groups, in the order of its prompts."""

    request_id: str
    metadata: dict[int, dict[str, Any]]
    """By version, the metadata that it was pushed with."""


def build_batch(prompts: Iterable[PromptLike], options: Mapping[str, Any]) -> Batch:
    if isinstance(prompts, str | Mapping):
        raise BadRequestError("prompts is a list of prompts; put a single one in a list")
    plain = {name: _plain(value) for name, value in options.items()}
    own = {name: plain.pop(name) for name in _REQUEST_OPTIONS & plain.keys()}
    return parse(Batch, own | {"prompts": list(map(_prompt, prompts)), "sampling": plain})


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python values."""
    if isinstance(value, list | tuple) and not {int} >= set(map(type, value)):
        return [item.tolist() if hasattr(item, "tolist") else item for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _prompt(prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        return {name: _plain(value) for name, value in prompt.items()}
    match prompt := _plain(prompt):
        case str():
            return {"text": prompt}
        case [Mapping(), *_]:
            return {"messages": prompt}
    return {"token_ids": prompt}
