"""Checks a prompt and its sampling, so that no engine dies of them and no reply is endless."""

from array import array
from collections.abc import Collection

import numpy as np

from rollserve.core import limits
from rollserve.core.inputs import ModelInput
from rollserve.core.model import ModelCard
from rollserve.core.pacing import breathe
from rollserve.core.requests import RolloutRequest, Sampling
from rollserve.errors import BadRequestError, ContextLengthError, TooLargeError

# An id and its logprob.
_ENTRY_BYTES = 8


def admit(prompt: ModelInput, n: int, sampling: Sampling, card: ModelCard) -> int:
    """Returns how many tokens each sample may get."""
    room = card.max_model_len - len(prompt)
    if not prompt:
        raise BadRequestError("the prompt is empty")
    if room < (0 if sampling.only_scores else 1):
        raise ContextLengthError(
            f"the prompt has {len(prompt)} tokens, which leaves no room in the model's "
            f"context length of {card.max_model_len}"
        )
    check_ids("the prompt", prompt.token_ids, card)
    check_ids("stop_token_ids", sampling.stop_token_ids, card)
    check_ids("allowed_token_ids", sampling.allowed_token_ids or [], card)
    check_ids("logit_bias", sampling.logit_bias, card)
    _check_some_token_remains(sampling, card)
    _check_scoring(n, sampling)
    if sampling.return_routed_experts and card.routing_shape is None:
        raise BadRequestError(
            "return_routed_experts needs a mixture of experts, served with the engine argument "
            "enable_return_routed_experts"
        )
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise BadRequestError("min_tokens is greater than max_tokens")
    check_reply_size(_expected_bytes(len(prompt), n, sampling, room), whole=False)
    return room if sampling.max_tokens is None else min(room, sampling.max_tokens)


async def check_whole_reply(request: RolloutRequest, card: ModelCard | None) -> None:
    if card is None:
        return
    size = 0
    for prompt in request.prompts:
        await breathe()
        known = len(prompt.token_ids or ())
        room = max(0, card.max_model_len - known)
        size += _expected_bytes(known, prompt.n or request.n, request.sampling_for(prompt), room)
    check_reply_size(size, whole=True)


def check_reply_size(size: int, whole: bool) -> None:
    if size > limits.REPLY_BYTES:
        what, cure = ("the reply", "stream it, or lower n") if whole else ("the group", "lower n")
        raise TooLargeError(
            f"{what} would take {size // limits.MIB} MiB or more, at {_ENTRY_BYTES} bytes for a "
            f"token and for each of its top logprobs, and the limit is "
            f"{limits.REPLY_BYTES // limits.MIB} MiB; {cure}, max_tokens or logprobs"
        )


def _expected_bytes(prompt: int, n: int, sampling: Sampling, room: int) -> int:
    """`max_tokens` is mostly far above the truth, so it counts only where it is sure or costly."""
    tokens = sampling.min_tokens
    if sampling.ignore_eos or (sampling.logprobs and sampling.max_tokens):
        tokens = room if sampling.max_tokens is None else sampling.max_tokens
    entries = n * min(tokens, room) * (1 + sampling.logprobs)
    if sampling.prompt_logprobs is not None:
        entries += prompt * (1 + sampling.prompt_logprobs)
    return entries * _ENTRY_BYTES


def check_ids(where: str, ids: Collection[int], card: ModelCard) -> None:
    if not ids:
        return
    values = np.asarray(ids) if isinstance(ids, array) else np.fromiter(ids, np.int32, len(ids))
    for extreme in (values.min(), values.max()):
        if not 0 <= extreme < card.vocab_size:
            raise BadRequestError(
                f"{where} holds the token id {extreme}, outside the vocabulary "
                f"(0 to {card.vocab_size - 1})"
            )


def _check_scoring(n: int, sampling: Sampling) -> None:
    if sampling.only_scores:
        if sampling.prompt_logprobs is None or n != 1 or sampling.structured_outputs:
            raise BadRequestError(
                "max_tokens 0 only scores the prompt, so it needs prompt_logprobs, an n of 1 and "
                "no grammar"
            )
    elif (sampling.prompt_logprobs or 0) > limits.TOP_LOGPROBS:
        raise BadRequestError(
            f"prompt_logprobs may be at most {limits.TOP_LOGPROBS}, unless max_tokens is 0"
        )


def _check_some_token_remains(sampling: Sampling, card: ModelCard) -> None:
    """vLLM samples even when masks have removed every token, and the result is garbage."""
    if sampling.structured_outputs is not None:
        for name in ("allowed_token_ids", "min_tokens", "ignore_eos"):
            if getattr(sampling, name):
                raise BadRequestError(f"structured_outputs cannot be combined with {name}")
    stops = {*sampling.stop_token_ids, *card.eos_token_ids}
    if (
        sampling.min_tokens
        and sampling.allowed_token_ids
        and stops >= {*sampling.allowed_token_ids}
    ):
        raise BadRequestError("min_tokens forbids every token in allowed_token_ids")
