"""A chat's next prompt, starting with the very tokens that the model has seen and generated.

Templates rewrite history, and text does not tokenize back to the ids that were sampled. So only
what follows the last assistant turn is taken from the template.
"""

import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from rollserve.errors import BadRequestError

Message = dict[str, Any]

ID_FIELDS = ("prompt_token_ids", "generation_token_ids")


def carried_prefix(messages: list[Message]) -> tuple[int, list[int]] | None:
    """The last assistant message that carries its ids: its place, and all ids up to its end."""
    for place, message in reversed(list(enumerate(messages))):
        parts = [message.get(field) for field in ID_FIELDS]
        if message["role"] == "assistant" and parts != [None, None]:
            if not all(isinstance(part, list) and {*map(type, part)} <= {int} for part in parts):
                raise BadRequestError(f"a message needs both of {' and '.join(ID_FIELDS)}, as ids")
            return place, [token for part in parts for token in part or []]
    return None


def extend(
    prefix: list[int],
    messages: list[Message],
    place: int,
    render: Callable[[list[Message]], str],
    encode: Callable[[str], list[int]],
    eos: Collection[int],
) -> list[int]:
    """`prefix` stands for the messages up to and including the assistant's at `place`."""
    for tail, holds_calls in _tails(messages, place, render):
        tokens = encode(tail)
        end = next((index for index, token in enumerate(tokens) if token in eos), None)
        if holds_calls and end is None:
            continue
        if end is not None and (holds_calls or (end == 1 and tail[0].isspace())):
            tokens = tokens[end:]
        # A sample that ended by itself has already generated the end of its turn.
        ended = bool(tokens) and (
            tokens[0] == prefix[-1] or (tokens[0] in eos and prefix[-1] in eos)
        )
        return prefix + tokens[ended:]
    raise BadRequestError(
        "the chat template does not show the assistant's turn, so it cannot go on"
    )


def _tails(
    messages: list[Message], place: int, render: Callable[[list[Message]], str]
) -> Iterator[tuple[str, bool]]:
    """The text after the assistant's content, found by a mark in its place.

    Some templates need its tool calls to render their results, and others then drop the content.
    """
    mark = uuid.uuid4().hex
    plain: Message = {"role": "assistant", "content": mark}
    if calls := messages[place].get("tool_calls"):
        with suppress(BadRequestError):
            text = render(
                [*messages[:place], plain | {"tool_calls": calls}, *messages[place + 1 :]]
            )
            if mark in text:
                yield text.partition(mark)[2], True
    if mark in (text := render([*messages[:place], plain, *messages[place + 1 :]])):
        yield text.partition(mark)[2], False
