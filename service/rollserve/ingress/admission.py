"""Checks a prompt and its sampling against the model, so that no engine dies of them."""

from collections.abc import Collection

from rollserve.core.model import ModelCard
from rollserve.core.requests import Sampling
from rollserve.errors import BadRequestError, ContextLengthError


def admit(prompt: list[int], sampling: Sampling, card: ModelCard) -> int:
    """Returns how many tokens each sample may draw."""
    room = card.max_model_len - len(prompt)
    if not prompt:
        raise BadRequestError("the prompt is empty")
    if room < 1:
        raise ContextLengthError(
            f"the prompt has {len(prompt)} tokens, which leaves no room in the model's "
            f"context length of {card.max_model_len}"
        )
    check_ids("the prompt", prompt, card)
    check_ids("stop_token_ids", sampling.stop_token_ids, card)
    check_ids("allowed_token_ids", sampling.allowed_token_ids or [], card)
    check_ids("logit_bias", sampling.logit_bias, card)
    _check_some_token_remains(sampling, card)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise BadRequestError("min_tokens is greater than max_tokens")
    return min(room, sampling.max_tokens or room)


def check_ids(where: str, ids: Collection[int], card: ModelCard) -> None:
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < card.vocab_size:
            raise BadRequestError(
                f"{where} holds the token id {extreme}, outside the vocabulary "
                f"(0 to {card.vocab_size - 1})"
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
