"""Logprobs in the shapes of OpenAI and vLLM. Only a prompt's first token has none."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate
from typing import Any

from rollserve.api.encoding import Json, Runs, per_token
from rollserve.core.columns import Columns, Top

TokenText = Callable[[int], str]


@cache
def as_id(token: int) -> str:
    return f"token_id:{token}"


def for_completion(runs: list[Columns], name: TokenText, count: int, offset: int) -> Json:
    def names(run: Columns) -> list[str]:
        return list(map(name, run.token_ids))

    def offsets(run: Columns) -> list[int]:
        nonlocal offset
        *starts, offset = accumulate(map(len, names(run)), initial=offset)
        return starts

    def tops(run: Columns) -> list[Json | None]:
        own = zip(names(run), run.logprob_list(), strict=True)
        found = [None if logprob is None else {text: logprob} for text, logprob in own]
        for named, (ids, logprobs) in zip(found, run.tops() if count else (), strict=False):
            if named is not None:
                named.update(likeliest := list(zip(map(name, ids[:count]), logprobs, strict=False)))
                named.update(reversed(likeliest))  # Of tokens with one text, the likeliest stands.
        return found

    return {
        "text_offset": per_token(offsets, *runs),
        "token_logprobs": per_token(Columns.logprob_list, *runs),
        "tokens": per_token(names, *runs),
        "top_logprobs": per_token(tops, *runs),
    }


def for_chat(columns: Columns, name: TokenText, text: TokenText | None) -> Json:
    """Without `text`, entries have the token's id in place of its bytes, as later vLLMs do."""

    def entry(token: int, logprob: float | None) -> Json:
        extra = (
            {"bytes": list(text(token).encode())} if text else {"bytes": None, "token_id": token}
        )
        return {"token": name(token), "logprob": logprob, **extra}

    def entries(run: Columns) -> list[Json]:
        return [
            entry(token, logprob) | {"top_logprobs": list(map(entry, *top))}
            for token, logprob, top in _positions(run)
        ]

    return {"content": per_token(entries, columns)}


def for_prompt(scores: Columns | None, text: TokenText | None) -> Runs | list[Any] | None:
    """At each position the prompt's own token comes first. Only the likeliest have a rank."""

    def entries(token: int, logprob: float | None, top: Top) -> dict[int, Json] | None:
        ranked = enumerate(zip(*top, strict=True), 1)
        found = {token: (logprob, None)} | {other: (value, rank) for rank, (other, value) in ranked}
        if logprob is None:
            return None
        return {
            other: {"logprob": value, "rank": rank, "decoded_token": text(other) if text else None}
            for other, (value, rank) in found.items()
        }

    if scores is None:
        return None
    return per_token(lambda run: [entries(*each) for each in _positions(run)], scores)


def _positions(run: Columns) -> Iterator[tuple[int, float | None, Top]]:
    return zip(run.token_ids, run.logprob_list(), run.tops(), strict=True)
