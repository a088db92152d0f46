"""An episode's turns, and which of them a chat goes on from, found from its messages alone.

A turn is known by a digest of all that was asked before it, and by its own message. Agents do not
send that back as they got it, so reasoning, white space and the form of arguments do not count.
"""

import hashlib
import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollserve.core.requests import Prompt, image_urls
from rollserve.ingress.chat_template import Message, text_of
from rollserve.store.episodes import Attempt, Echo, StoredTurn

_ID_CHARACTERS = 16


def call_id_tail(call_id: object) -> str:
    """Each API has its own prefix for a call's id."""
    return re.sub("[^A-Za-z0-9]", "", str(call_id))[-_ID_CHARACTERS:]


def _digest(*texts: str) -> str:
    made = hashlib.sha256()
    for data in (text.encode(errors="surrogatepass") for text in texts):
        made.update(len(data).to_bytes(8, "little"))
        made.update(data)
    return made.hexdigest()[:32]


def _call_text(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return repr(call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return json.dumps([function.get("name"), arguments], sort_keys=True, ensure_ascii=False)


def echo_of(message: Message) -> Echo:
    calls = found if isinstance(found := message.get("tool_calls"), list) else []
    texts = list(map(_call_text, calls))
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    return Echo(
        content=_digest("".join(text_of(message).split())),
        reasoning=_digest("".join(str(reasoning).split())),
        calls=_digest(*texts),
        call_ids=[call_id_tail(each.get("id")) for each in calls if isinstance(each, dict)],
        call_characters=sum(map(len, texts)),
    )


def _likeness(own: Echo, sent: Echo) -> tuple[bool, bool] | None:
    """None for another message. An agent may repair a call, but to cut it short is an edit."""
    same_ids = len(own.call_ids) == len(sent.call_ids) > 0 and all(
        map(str.endswith, sent.call_ids, own.call_ids)
    )
    repaired = same_ids and 2 * sent.call_characters >= own.call_characters
    if own.content != sent.content or not (own.calls == sent.calls or repaired):
        return None
    return same_ids, own.reasoning == sent.reasoning


class Chat(NamedTuple):
    asked: str
    """A digest of its tools, its template's variables and its messages."""
    turns: list[tuple[int, str, Echo]]
    """Each assistant's message with its place, and the digest of all before it."""


def read_chat(prompt: Prompt) -> Chat:
    variables, messages, turns = dict(prompt.chat_template_kwargs), prompt.messages or [], []
    unfinished = len(messages) - bool(variables.pop("continue_final_message", False))
    asked = _digest(json.dumps([prompt.tools, variables], sort_keys=True))
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and place < unfinished:
            turns.append((place, asked, echo := echo_of(message)))
            asked = _digest(asked, "assistant", echo.content, echo.calls)
        else:
            said = text_of(message).strip(), *image_urls([message])
            asked = _digest(asked, message["role"], *said)
    return Chat(asked, turns)


@dataclass(slots=True)
class Node:
    echo: Echo
    attempt: Attempt
    parent: int | None
    kept: int
    ids: "array[int]"
    """What follows the kept ones, up to its sample's end."""
    is_followed: bool = False

    def __len__(self) -> int:
        return self.kept + len(self.ids)


@dataclass
class Tree:
    nodes: list[Node] = field(default_factory=list)
    tokens: int = 0
    _by_asked: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def add(self, turn: StoredTurn) -> None:
        ids = array("i", turn.token_ids + turn.columns.get("token_ids", b""))
        self._by_asked[turn.asked].append(len(self.nodes))
        self.nodes.append(Node(turn.echo, turn.attempt, turn.parent, turn.kept, ids))
        self.tokens += len(ids)
        if turn.continues and turn.parent is not None:
            self.nodes[turn.parent].is_followed = True

    def find(self, chat: Chat) -> tuple[int, int] | None:
        """The last message that is one of the turns: its place, and that turn's number."""
        for place, asked, echo in reversed(chat.turns):
            found = (
                (_likeness(self.nodes[e].echo, echo), e) for e in self._by_asked.get(asked, ())
            )
            if alike := [(likeness, number) for likeness, number in found if likeness is not None]:
                return place, max(alike)[1]
        return None

    def earlier_try(self, asked: str, attempt: Attempt, turns_at_start: int) -> int | None:
        """The turn that another try of the same request has recorded. One that a later turn has
        followed was seen by the agent, so it is nobody's lost answer."""
        for number in reversed(self._by_asked.get(asked, ())):
            other = (node := self.nodes[number]).attempt
            if attempt.idempotency_key or other.idempotency_key:
                if attempt.idempotency_key == other.idempotency_key:
                    return number
            elif not node.is_followed and (
                attempt.is_retry or (other.is_retry and number >= turns_at_start)
            ):
                return number
        return None

    def ids(self, number: int) -> "array[int]":
        """A turn's whole prompt and sample."""
        return array("i", b"".join(reversed(list(self._pieces(number)))))

    def shared(self, number: int, ids: "array[int]") -> int:
        """How many of these ids begin that turn's too."""
        own = self.ids(number)
        count = min(len(own), len(ids))
        differ = np.frombuffer(own, np.int32, count) != np.frombuffer(ids, np.int32, count)
        return int(differ.argmax()) if differ.any() else count

    def _pieces(self, number: int | None) -> Iterator["array[int]"]:
        end = None
        while number is not None:
            node = self.nodes[number]
            end = len(node) if end is None else end
            yield node.ids[: max(0, end - node.kept)]
            number, end = node.parent, min(end, node.kept)
