"""Renders messages in OpenAI's form with the model's chat template, and sees that none is lost."""

import inspect
import json
import uuid
from contextlib import suppress
from copy import copy
from enum import Enum, auto
from itertools import takewhile
from typing import Any, Self

from rollserve.core.requests import Prompt, image_url
from rollserve.errors import BadRequestError, quote

Message = dict[str, Any]

# The arguments of apply_chat_template that only reach the template.
_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "documents"}
_SYSTEM_ROLES = ("system", "developer")
_IMAGE = {"type": "image"}
_FINISHED = {"add_generation_prompt": False, "continue_final_message": False}


class Form(Enum):
    """How a template wants its messages. Given another form, it fails or drops them."""

    USUAL = auto()
    CONTENT_AS_PARTS = auto()
    ARGUMENTS_AS_TEXT = auto()


class ChatTemplate:
    def __init__(self, tokenizer: Any, prompt: Prompt, form: Form, moves_system: bool) -> None:
        """`moves_system` is for a template that takes only one system message, at the start."""
        if not tokenizer.chat_template:
            raise BadRequestError("the model has no chat template; send text or token_ids")
        self._apply, variables = tokenizer.apply_chat_template, prompt.chat_template_kwargs
        reserved = inspect.signature(self._apply).parameters.keys() - _TEMPLATE_ARGUMENTS
        for name in reserved & variables.keys():
            raise BadRequestError(f"chat_template_kwargs cannot set {name}")
        opens = not variables.get("continue_final_message")
        self._variables = {"add_generation_prompt": opens, "tools": prompt.tools} | variables
        self._form, self._moves_system = form, moves_system
        self._knows_developer = "developer" in str(tokenizer.chat_template)

    def render(self, messages: list[Message], **changes: Any) -> str:
        variables = self._variables | changes
        messages = _with_one_system(messages) if self._moves_system else messages
        messages = list(map(self._for_template, messages))
        try:
            return str(self._apply(messages, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and fails in any way it likes.
            raise BadRequestError(f"the chat template failed: {quote(str(error))}") from None

    def finished(self) -> Self:
        """The same, without opening the assistant's next turn."""
        made = copy(self)
        made._variables = self._variables | _FINISHED
        return made

    def render_whole(self, messages: list[Message]) -> str:
        probe, marks = marked(messages)
        require_shown(marks, self.render(probe))
        return self.render(messages)

    def require_tools_shown(self, messages: list[Message]) -> None:
        """A template writes them by the first user's message, if at all."""
        if not self._variables["tools"]:
            return
        roles = [*(message["role"] for message in messages), "user"]
        opening = marked(messages[: roles.index("user") + 1])[0]
        if self.render(opening) == self.render(opening, tools=None):
            raise BadRequestError("the model's chat template has no place for tools")

    def _for_template(self, message: Message) -> Message:
        """Templates test for a key, not for null."""
        plain = {key: value for key, value in message.items() if value not in (None, [])}
        parts = _parts(message.get("content"))
        if _IMAGE in parts:
            plain["content"] = parts
        elif self._form is Form.CONTENT_AS_PARTS:
            plain["content"] = [{"type": "text", "text": _text_of(parts)}]
        else:
            plain["content"] = _text_of(parts)
        if plain["role"] == "developer" and not self._knows_developer:
            plain["role"] = "system"
        if "reasoning" in plain:
            plain.setdefault("reasoning_content", plain["reasoning"])
        if (
            isinstance(calls := plain.get("tool_calls"), list)
            and self._form is not Form.ARGUMENTS_AS_TEXT
        ):
            plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
        return plain


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Those at the start are joined, and a later one becomes the user's."""
    first = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    joined = [{"role": "system", "content": "\n\n".join(map(text_of, first))}] if first else []
    rest = messages[len(first) :]
    return joined + [e | {"role": "user"} if e["role"] in _SYSTEM_ROLES else e for e in rest]


def marked(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """The messages with marks for their texts, and each mark's role.

    An assistant's keeps its text, which templates leave out on purpose, as beside a tool call.
    """
    probe, marks, stem = [], {}, uuid.uuid4().hex
    for place, message in enumerate(messages):
        if message["role"] != "assistant" and text_of(message).strip():
            marks[mark := f"{stem}{place:08}"] = message["role"]
            message = message | {"content": mark}
        probe.append(message)
    return probe, marks


def require_shown(marks: dict[str, str], text: str) -> None:
    if not marks:
        return
    stem = next(iter(marks))[:-8]
    shown = {stem + rest[:8] for rest in text.split(stem)[1:]}
    for mark, role in marks.items():
        if mark not in shown:
            raise BadRequestError(
                f"the model's chat template would drop a message with the role {quote(role)}"
            )


def text_of(message: Message) -> str:
    return _text_of(_parts(message.get("content")))


def _parts(content: Any) -> list[dict[str, str]]:
    parts = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case str() if part is content:
                parts.append({"type": "text", "text": part})
            case _ if image_url(part) is not None and part is not content:
                parts.append(_IMAGE)
            case _:
                raise BadRequestError(
                    "a message's content must be text, or a list of text and image_url parts"
                )
    return parts


def _text_of(parts: list[dict[str, str]]) -> str:
    """Given a list of parts or null, many templates would print its Python form into the prompt."""
    return "\n".join(part["text"] for part in parts if part is not _IMAGE)


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with suppress(ValueError, RecursionError):
                return call | {"function": function | {"arguments": json.loads(text or "{}")}}
    return call
