"""Finds the ids that assistant messages carry, if they still stand for the chat that was sent.

An agent may edit, drop or add a message, and leave the ids on a later one. So their text is walked
beside the messages. Tokenizers move spaces around special tokens, so the walk ignores white space.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from os.path import commonprefix

from rollserve.errors import BadRequestError
from rollserve.ingress import chat_prefix
from rollserve.ingress.chat_template import ChatTemplate, Message, text_of

ID_FIELDS = ("prompt_token_ids", "generation_token_ids")
_ANSWER: Message = {"role": "assistant", "content": "Yes."}
_ESCAPES = re.compile(r"\\u....|\\.|\bnull\b")


def assistant_places(messages: list[Message]) -> list[int]:
    return [place for place, message in enumerate(messages) if message["role"] == "assistant"]


def _ids_of(message: Message) -> list[list[int]]:
    """The prompt's and the sample's, or nothing."""
    if (parts := [message.get(field) for field in ID_FIELDS]) == [None, None]:
        return []
    if not all(isinstance(part, list) and {*map(type, part)} <= {int} for part in parts):
        raise BadRequestError(f"a message needs both of {' and '.join(ID_FIELDS)}, as ids")
    return [part or [] for part in parts]


def _squeezed(text: str) -> str:
    return "".join(text.replace("\ufffd", "").split())


@dataclass(frozen=True)
class History:
    messages: list[Message]
    template: ChatTemplate
    encode: Callable[[str], list[int]]
    decode: Callable[..., str]
    eos: Collection[int]

    def known_prefix(self) -> tuple[int, list[int]]:
        """The place of the last assistant message whose ids hold, and all ids up to its end."""
        turns = assistant_places(self.messages)
        while turns:
            if (ids := _ids_of(self.messages[turns[-1]])) and self._hold(turns, *ids):
                return turns[-1], ids[0] + ids[1]
            turns.pop()
        return 0, []

    def _hold(self, turns: list[int], prompt: list[int], sample: list[int]) -> bool:
        exact = self.decode(prompt)
        text, stretches = _squeezed(exact), self._stretches(turns)
        opening = next(next(stretches))
        if not (
            text.startswith(_squeezed(opening)) and self._has_spaces(exact, opening, 0, turns[0])
        ):
            return False
        at = len(_squeezed(opening))
        for (turn, following), forms in zip(pairwise(turns), stretches, strict=True):
            stretch = next((each for each in forms if text.find(_squeezed(each), at) >= 0), None)
            if stretch is None or not self._has_spaces(exact, stretch, turn + 1, following):
                return False
            start = text.find(_squeezed(stretch), at)
            if not self._is_turn(self.messages[turn], text[at:start]):
                return False
            at = start + len(_squeezed(stretch))
        return self._is_turn(self.messages[turns[-1]], text[at:] + _squeezed(self.decode(sample)))

    def _stretches(self, turns: list[int]) -> Iterator[Iterator[str]]:
        """What the template writes before the first turn, and between each two.

        A stretch is first rendered after the opening alone, which keeps the cost linear.
        """
        opening = self.messages[: turns[0]]
        yield iter([self._up_to_turn([], opening) if opening else ""])
        for turn, following in pairwise(turns):
            befores = [*opening, self.messages[turn]], self.messages[: turn + 1]
            yield map(partial(self._up_to_turn, new=self.messages[turn + 1 : following]), befores)

    def _up_to_turn(self, before: list[Message], new: list[Message]) -> str:
        """The text for `new`, and as much of the next turn's start as history keeps."""
        asking = self._text(self.template, before, new)
        answered = self._text(self.template.finished(), before, [*new, _ANSWER])
        return commonprefix([asking, answered])  # noqa: RUF071 - These are texts, not paths.

    def _text(self, template: ChatTemplate, before: list[Message], new: list[Message]) -> str:
        if not before:
            return self.decode(self.encode(template.render(new)))
        shown, place = [*before, *new], len(before) - 1
        ids = chat_prefix.extend([-1], shown, place, template, self.encode, self.eos)
        return self.decode(ids[2:])  # The sample may have ended its turn with another mark.

    @cached_property
    def _turn_ends(self) -> str:
        """A pattern for what only comes once a turn is over."""
        question = {"role": "user", "content": "\0"}
        opens = self._text(self.template, [question, _ANSWER], [question]).partition("\0")[0]
        marks = [opens, *(self.decode([each]) for each in self.eos)]
        return "|".join(map(re.escape, filter(None, map(_squeezed, marks))))

    def _has_spaces(self, exact: str, stretch: str, start: int, end: int) -> bool:
        texts = (text_of(each).strip() for each in self.messages[start:end])
        return all(text in exact for text in texts if text in stretch)

    def _is_turn(self, message: Message, text: str) -> bool:
        """The text says what the message does, and is no more than one turn."""
        calls = _ESCAPES.sub(" ", " ".join(map(_call_text, message.get("tool_calls") or ())))
        words, lowered = re.findall("[a-z0-9]+", calls.lower()), text.lower()
        plain = _squeezed(self.decode(self.encode(text), skip_special_tokens=True))
        lines = map(_squeezed, text_of(message).splitlines())
        if not (all(e in text or e in plain for e in lines) and all(e in lowered for e in words)):
            return False
        if ids := _ids_of(message):  # With `ignore_eos`, a sample has end marks anywhere.
            text = text.replace(_squeezed(self.decode(ids[1][:-1])), "", 1)
        return not (self._turn_ends and any(re.split(self._turn_ends, text)[1:]))


def _call_text(call: object) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name} {arguments}"
    return ""
