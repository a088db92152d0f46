"""A chat's next prompt, starting with the very tokens that the model has seen and generated.

Templates rewrite history, and text does not tokenize back to the ids that were sampled. So only
what follows the last assistant turn is taken from the template. A mark in the turn tells where.
"""

import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from rollserve.errors import BadRequestError
from rollserve.ingress.chat_template import ChatTemplate, Message, marked, require_shown

_MARK = uuid.uuid4().hex
_LONGEST_ENDING = 8
_SPOKEN: Message = {"role": "assistant", "content": _MARK}


def extend(
    prefix: list[int],
    messages: list[Message],
    place: int,
    template: ChatTemplate,
    encode: Callable[[str], list[int]],
    eos: Collection[int],
) -> list[int]:
    """`prefix` stands for the messages up to and including the assistant's at `place`."""
    before, new = messages[:place], messages[place + 1 :]
    (probe, marks), refusal = marked(new), None
    for turn in _stand_ins(messages[place]):
        try:
            shown = _after_mark(template.render([*before, turn, *probe]))
            require_shown(marks, shown)
        except BadRequestError as error:
            refusal = error
            continue
        tokens = encode(tail := _after_mark(template.render([*before, turn, *new])))
        if turn is not _SPOKEN:  # The rest of the call comes first, and the sample had that.
            between = encode(shown.partition(next(iter(marks), _MARK))[0])
            if (end := next((token for token in between if token in eos), None)) is None:
                continue
            tokens = tokens[tokens.index(end) :]
        elif tail[:1].isspace() and tokens[1:] and tokens[1] in eos:
            del tokens[0]
        if prefix[-1] in tokens[1:_LONGEST_ENDING]:  # A turn may end with several marks.
            ending = encode(_ending(before, template))
            written = tokens.index(prefix[-1]) + 1
            if written <= len(ending) and (
                prefix[-1] in eos or prefix[-written:] == tokens[:written]
            ):
                return prefix + tokens[written:]
        if tokens and tokens[0] != prefix[-1] and prefix[-1] in eos:
            ended = _ends_turns(tokens[0], before, template, encode, eos)
            return prefix + tokens[ended:]
        return prefix + tokens[tokens[:1] == prefix[-1:] :]
    assert refusal is not None
    raise refusal


def _stand_ins(message: Message) -> Iterator[Message]:
    """Some templates need a turn's calls to render their results, and put its content anywhere."""
    match message.get("tool_calls"):
        case [*earlier, {"function": dict(function)} as last]:
            call = last | {"function": function | {"arguments": f'{{"mark": "{_MARK}"}}'}}
            yield {"role": "assistant", "tool_calls": [*earlier, call]}
        case [*earlier, dict(last)]:
            call = last | {"arguments": {"mark": _MARK}}
            yield {"role": "assistant", "tool_calls": [*earlier, call]}
    yield _SPOKEN


def _after_mark(text: str) -> str:
    if _MARK not in text:
        raise BadRequestError(
            "the chat template does not show the assistant's turn, so it cannot go on"
        )
    return text.rpartition(_MARK)[2]


def _ending(before: list[Message], template: ChatTemplate) -> str:
    """What follows the content of an assistant's turn that is the last."""
    with suppress(BadRequestError):
        return _after_mark(template.finished().render([*before, _SPOKEN]))
    return ""


def _ends_turns(
    token: int,
    before: list[Message],
    template: ChatTemplate,
    encode: Callable[[str], list[int]],
    eos: Collection[int],
) -> bool:
    """A sample may end with another mark than history does, and one of the two is enough.

    Where turns have no end, it stops at the start of the next, which is never left out.
    """
    with suppress(BadRequestError):
        if _ending(before, template).strip():
            earlier = template.finished().render(marked(before)[0]).rstrip()
            return token in eos or encode(earlier)[-1:] == [token]
    return False
