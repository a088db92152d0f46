"""Builds a rollout request, and after a fault asks again for the groups that it lacks."""

import sys
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal, TypedDict

from rollserve.client.retry import RetryBudget
from rollserve.client.transport import Transport
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import ErrorInfo, Group, RolloutEvent, RolloutStart
from rollserve.core.schema import parse
from rollserve.core.seeds import derive_seed
from rollserve.errors import BadRequestError, ConflictError, UnavailableError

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
    logprobs: int
    prompt_logprobs: int | None
    detokenize: bool | None
    skip_special_tokens: bool
    include_stop_str_in_output: bool


_REQUEST_OPTIONS = RolloutOptions.__annotations__.keys() & RolloutRequest.model_fields.keys()


class Groups(list[Group]):
    """A rollout's groups, in the order of its prompts."""

    request_id: str
    metadata: dict[int, dict[str, Any]]
    """By version, the metadata that it was pushed with."""


def build_request(prompts: Iterable[PromptLike], options: Mapping[str, Any]) -> RolloutRequest:
    if isinstance(prompts, str | Mapping):
        raise BadRequestError("prompts is a list of prompts; put a single one in a list")
    plain = {name: _plain(value) for name, value in options.items()}
    own = {name: plain.pop(name) for name in _REQUEST_OPTIONS & plain.keys()}
    return parse(RolloutRequest, own | {"prompts": list(map(_prompt, prompts)), "sampling": plain})


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python values."""
    if isinstance(value, list | tuple) and not all(type(item) is int for item in value):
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


async def stream(
    transport: Transport, request: RolloutRequest, patience: RetryBudget
) -> AsyncGenerator[RolloutEvent]:
    """One start, each group once, and the metadata of any further version."""
    body = request.model_dump(exclude_unset=True, by_alias=True)
    missing = dict(enumerate(body["prompts"]))
    start: RolloutStart | None = None
    began = time.monotonic()
    async for attempt in patience.attempts():
        with attempt:
            tries = attempt.retry_state.attempt_number
            places = list(missing)
            asked = body if tries == 1 else _ask_again(body, missing, start, tries)
            if request.timeout_seconds is not None and tries > 1:
                left = request.timeout_seconds - (time.monotonic() - began)
                asked["timeout_seconds"] = max(left, sys.float_info.epsilon)
            try:
                async with aclosing(transport.stream(asked)) as events:
                    async for event in events:
                        if event.group is not None:
                            event.group.index = places[event.group.index]
                            del missing[event.group.index]
                            patience.renew()
                            yield event
                        elif event.start is not None and start is None:
                            start = event.start
                            yield event
                        elif metadata := event.start.metadata if event.start else event.metadata:
                            yield RolloutEvent(metadata=metadata)
            except ConflictError as error:
                if tries == 1:
                    raise
                raise UnavailableError(f"the last try has not ended yet: {error}") from error
            except BadRequestError as error:
                if len(places) == len(request.prompts):
                    raise
                # Only the prompts that were left have failed, and the others must not sink.
                for index in list(missing):
                    del missing[index]
                    yield RolloutEvent(group=Group(index=index, error=ErrorInfo.of(error)))
            except UnavailableError:
                if missing:
                    raise
            if missing:
                raise UnavailableError("the reply was cut short")


def _ask_again(
    body: dict[str, Any], missing: dict[int, dict[str, Any]], start: RolloutStart | None, tries: int
) -> dict[str, Any]:
    def reseeded(holder: dict[str, Any]) -> dict[str, Any]:
        """Prompts have moved up, and would otherwise repeat the streams of those they replace."""
        sampling = holder.get("sampling", {})
        if "seed" not in sampling or len(missing) == len(body["prompts"]):
            return holder
        return holder | {"sampling": sampling | {"seed": derive_seed(sampling["seed"], tries)}}

    again = reseeded(body) | {"prompts": list(map(reseeded, missing.values()))}
    # On another setting the newest version is what the caller wants, and spans tell which it was.
    if (
        start is not None
        and start.policy is not None
        and body.get("on_update", "finish") == "finish"
    ):
        again["policy"] = f"{start.policy}@{min(map(int, start.metadata))}"
    return again
