"""One assistant's turn as consecutive blocks, which the Responses and Messages APIs both want.

Each translates its request into a chat, and these steps into its own events. A whole reply is
built from the same steps as a stream.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import Response
from pydantic_core import to_json

from rollserve.api import encoding
from rollserve.api.encoding import Json, json_chunks
from rollserve.api.http import Call, event_stream, lazy_reply, patient_reply
from rollserve.api.openai.dialects import Chat, Piece
from rollserve.api.openai.replies import Reply
from rollserve.api.openai.requests import ChatRequest, Extensions
from rollserve.core.pacing import offload
from rollserve.core.schema import parse
from rollserve.errors import BadRequestError, quote
from rollserve.ingress.chat_history import ID_FIELDS
from rollserve.ingress.episode_tree import call_id_tail


class TurnRequest(Extensions):
    @abstractmethod
    def chat_fields(self, reasons: bool) -> Json:
        """`reasons` tells whether the service has a reasoning parser."""

    def chat(self, reasons: bool) -> ChatRequest:
        own = self.model_dump(include={*Extensions.model_fields}, exclude_unset=True)
        return parse(ChatRequest, own | self.chat_fields(reasons))


def text_of(content: Any) -> str:
    """Of a string, or of a list of parts."""
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        match part:
            case str(text) | {"text": str(text)}:
                texts.append(text)
            case {"type": str(kind)}:
                raise BadRequestError(f"content of the type {quote(kind)} is not supported")
            case _:
                raise BadRequestError("content must be text, or a list of parts with text")
    return "\n".join(texts)


def content_of(content: Any) -> str | list[Json]:
    """As a chat has it. Either API's images are known."""
    parts: list[Json] = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "image", "source": {"media_type": kind, "data": str(data)}}:
                parts.append({"type": "image_url", "image_url": f"data:{kind};base64,{data}"})
            case {"type": "input_image", "image_url": str(url)} | {
                "type": "image",
                "source": {"url": str(url)},
            }:
                parts.append({"type": "image_url", "image_url": url})
            case _:
                parts.append({"type": "text", "text": text_of([part or ""])})
    return text_of(parts) if all("text" in part for part in parts) else parts


def add_to_turn(messages: list[Json], source: Json, call: Json | None = None, **texts: str) -> None:
    """An assistant's consecutive blocks are one message. `source` may carry the turn's ids."""
    if not messages or messages[-1]["role"] != "assistant" or ID_FIELDS[0] in messages[-1]:
        messages.append({"role": "assistant", "content": "", "tool_calls": []})
    message = messages[-1]
    message |= {name: source[name] for name in ID_FIELDS if source.get(name) is not None}
    message |= {name: message.get(name, "") + text for name, text in texts.items()}
    if call is not None:
        message["tool_calls"].append({"id": call.pop("id"), "type": "function", "function": call})


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    name: str = ""
    """A call's function."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    parts: list[str] = field(default_factory=list)
    last: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Turn(ABC):
    def __init__(self, call: Call, request: TurnRequest) -> None:
        self.chat = request.chat(bool(call.service.settings.reasoning_parser))
        self.reply = Reply(call, Chat, self.chat)
        self.model = request.model or call.service.settings.model_name
        self.blocks: list[Block] = []
        self.piece: Piece

    @classmethod
    async def answer(cls, call: Call, request: TurnRequest) -> Response:
        turn = await offload(len(await call.body()), cls, call, request)
        if turn.chat.stream:
            return await event_stream(
                turn._stream(), lambda error: _event(turn.numbered(turn.failed(error)))
            )
        if call.episode is not None:
            return await patient_reply(turn._events(), turn.whole)
        async for _ in turn._events():
            pass
        return await lazy_reply(turn.whole())

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def started(self) -> Iterator[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def ended(self) -> Iterator[Json]: ...

    @abstractmethod
    def failed(self, error: Exception) -> Json: ...

    def exact(self, block: Block) -> Json:
        """For the last block. Sent back with it, the ids keep the next turn exact."""
        if not (block.last and self.chat.return_token_ids and (sample := self.piece.sample)):
            return {}
        return {
            "prompt_token_ids": encoding.prompt_ids(self.piece.group),
            "generation_token_ids": encoding.token_ids(sample.columns),
            "generation_log_probs": encoding.logprobs(sample.columns),
            "versions": sample.versions,
        }

    @abstractmethod
    def waiting(self) -> Iterator[Json]:
        """Some agents time out on a stream that has only comments."""

    def numbered(self, event: Json) -> Json:
        return event

    async def _stream(self) -> AsyncGenerator[bytes]:
        async with aclosing(self._events()) as events:
            async for found in events:
                for event in self.waiting() if found is None else [found]:
                    name = b"event: %b\ndata: " % event["type"].encode()
                    async for chunk in json_chunks(self.numbered(event), name, b"\n\n"):
                        yield chunk

    async def _events(self) -> AsyncGenerator[Json | None]:
        async with aclosing(self.reply.pieces()) as pieces:
            async for piece in pieces:
                for event in [None] if piece is None else self._steps(piece):
                    yield event

    def _steps(self, piece: Piece) -> Iterator[Json]:
        self.piece = piece
        if not piece.start:
            yield from self.started()
        if piece.said.reasoning:
            yield from self._add("reasoning", piece.said.reasoning)
        if piece.said.content:
            yield from self._add("text", piece.said.content)
        if piece.sample is None:
            return
        assert isinstance(self.reply.dialect, Chat)
        for call in self.reply.dialect.message(piece.sample)["tool_calls"]:
            yield from self._add(
                "call", call["function"]["arguments"], call["function"]["name"], call["id"]
            )
        if not self.blocks:
            yield from self._add("text", "")
        self.blocks[-1].last = True
        yield from self.closed(self.blocks[-1])
        yield from self.ended()

    def _add(self, kind: Any, text: str, name: str = "", call_id: str = "") -> Iterator[Json]:
        if not self.blocks or kind == "call" or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.closed(self.blocks[-1])
            self.blocks.append(Block(kind, len(self.blocks), name))
            self.blocks[-1].id = self.blocks[-1].id[:16] + call_id_tail(call_id)  # For episodes.
            yield from self.opened(self.blocks[-1])
        self.blocks[-1].parts.append(text)
        yield self.added(self.blocks[-1], text)


def _event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))
