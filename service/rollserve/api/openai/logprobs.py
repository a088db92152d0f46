"""Logprobs in the shapes of OpenAI and vLLM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

from rollserve.core.results import Group, TopLogprobs

TokenText = Callable[[int], str]

_NONE = TopLogprobs()


@dataclass(frozen=True)
class Scored:
    """A run of tokens. Only a prompt's first has no logprob."""

    token_ids: list[int]
    logprobs: list[float | None] | list[float]
    top: list[TopLogprobs] | None

    @classmethod
    def of_prompt(cls, group: Group) -> "Scored":
        return cls(group.prompt_token_ids, group.prompt_logprobs or [], group.prompt_top_logprobs)

    def positions(self) -> zip:  # type: ignore[type-arg]
        top = self.top or [_NONE] * len(self.logprobs)
        return zip(self.token_ids, self.logprobs, top, strict=False)


@cache
def as_id(token: int) -> str:
    return f"token_id:{token}"


def for_completion(runs: list[Scored], name: TokenText, count: int, offset: int) -> dict[str, Any]:
    tokens, logprobs, tops = [], [], []
    for run in runs:
        for token, logprob, top in run.positions():
            tokens.append(name(token))
            logprobs.append(logprob)
            named = {tokens[-1]: logprob}
            likeliest = list(zip(map(name, top.token_ids[:count]), top.logprobs, strict=False))
            named.update(likeliest)
            named.update(reversed(likeliest))  # Of tokens with one text, the likeliest stands.
            tops.append(None if logprob is None else named)
    offsets = list(accumulate(map(len, tokens), initial=offset))[:-1]
    return {
        "text_offset": offsets,
        "token_logprobs": logprobs,
        "tokens": tokens,
        "top_logprobs": tops,
    }


def for_chat(run: Scored, name: TokenText, text: TokenText | None) -> dict[str, Any]:
    """Without `text`, entries have the token's id in place of its bytes, as later vLLMs do."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        extra = (
            {"bytes": list(text(token).encode())} if text else {"bytes": None, "token_id": token}
        )
        return {"token": name(token), "logprob": logprob, **extra}

    return {
        "content": [
            entry(token, logprob) | {"top_logprobs": list(map(entry, top.token_ids, top.logprobs))}
            for token, logprob, top in run.positions()
        ]
    }


def for_prompt(group: Group, text: TokenText | None) -> list[dict[int, Any] | None] | None:
    """At each position the prompt's own token comes first. Only the likeliest have a rank."""
    if group.prompt_logprobs is None:
        return None
    positions: list[dict[int, Any] | None] = []
    for token, logprob, top in Scored.of_prompt(group).positions():
        ranked = enumerate(zip(top.token_ids, top.logprobs, strict=True), 1)
        found = {token: (logprob, None)} | {other: (value, rank) for rank, (other, value) in ranked}
        entries = {
            other: {"logprob": value, "rank": rank, "decoded_token": text(other) if text else None}
            for other, (value, rank) in found.items()
        }
        positions.append(None if logprob is None else entries)
    return positions
