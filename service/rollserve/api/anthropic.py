"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field, StrictInt
from pydantic_core import from_json, to_json

from rollserve.api.encoding import Json
from rollserve.api.http import Call, GuardedRoute, guarded_router, json_reply, understood
from rollserve.api.openai.requests import Object
from rollserve.api.turns import Block, Turn, TurnRequest, add_to_turn, content_of, text_of
from rollserve.core.pacing import offload
from rollserve.core.requests import Prompt
from rollserve.core.schema import parse
from rollserve.errors import BadRequestError, ContextLengthError, quote

_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Claude Code begins each request with another such block, which would defeat the prefix cache.
_STAMP = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _describe(error: BaseException) -> tuple[Json, int]:
    known, status = understood(error)
    # Agents look for these words, and then shorten their history.
    message = "prompt is too long: " * isinstance(known, ContextLengthError) + str(known)
    kind = _ERRORS.get(status, _ERRORS[400])
    return {"type": "error", "error": {"type": kind, "message": message}}, status


class _Route(GuardedRoute):
    @staticmethod
    def refuse(error: BaseException) -> Response:
        body, status = _describe(error)
        return json_reply(to_json(body), status)

    @staticmethod
    def authorization(request: Request) -> str | None:
        key = request.headers.get("x-api-key")
        return request.headers.get("authorization") or (key and f"Bearer {key}")


router = guarded_router(_Route)


class CountRequest(TurnRequest):
    messages: Annotated[list[Object], Field(min_length=1)]
    system: str | list[Object] | None = None
    max_tokens: StrictInt | None = None
    stop_sequences: list[str] | None = None
    tools: list[Object] = []
    tool_choice: Object = {"type": "auto"}
    thinking: Object = {}
    output_config: Object = {}
    cache_control: Object | None = None
    """Ignored, here and in blocks: every prefix is cached."""

    def chat_fields(self, reasons: bool) -> Json:
        blocks = self.system if isinstance(self.system, list) else [self.system]
        system = text_of([e for e in blocks if e and not text_of([e]).startswith(_STAMP)])
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            _add_message(messages, message)
        thinks = (
            {"enable_thinking": self.thinking.get("type") != "disabled"} if self.thinking else {}
        )
        choice, form = self.tool_choice, self.output_config.get("format")
        return {
            "messages": messages,
            "continue_final_message": any(each["role"] == "assistant" for each in messages[-1:])
            or None,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [_tool(each) for each in self.tools] or None,
            "tool_choice": _CHOICES.get(str(choice.get("type")), {"function": choice}),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
            "chat_template_kwargs": thinks | self.chat_template_kwargs,
            "thinking_token_budget": self.thinking.get("budget_tokens") if reasons else None,
            "reasoning_effort": self.output_config.get("effort"),
            "response_format": form and {"type": "json_schema", "json_schema": form},
        }


class MessagesRequest(CountRequest):
    max_tokens: StrictInt


def _tool(given: Json) -> Json:
    if "input_schema" not in given:
        if given.get("type") in (None, "custom"):
            raise BadRequestError(f"the tool {quote(given.get('name'))} has no input_schema")
        return {"type": given["type"]}  # Only Anthropic knows it, so the chat leaves it out.
    named = {key: given[key] for key in ("name", "description") if key in given}
    return {"type": "function", "function": named | {"parameters": given["input_schema"]}}


def _add_message(messages: list[Json], message: Json) -> None:
    role, content, words = message.get("role"), message.get("content"), []
    if role not in ("user", "assistant", "system"):
        raise BadRequestError(f"a message's role is {quote(role)}, not user or assistant")
    for block in content if isinstance(content, list) else [{"text": content}]:
        match role, block:
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                add_to_turn(messages, block, reasoning=text)
            case "assistant", {"type": "tool_use", "id": call_id, "name": name, "input": given}:
                add_to_turn(
                    messages, block, {"id": call_id, "name": name, "arguments": json.dumps(given)}
                )
            case "assistant", {"type": "redacted_thinking"}:
                add_to_turn(messages, block)
            case "assistant", dict():
                add_to_turn(messages, block, content=text_of([block]))
            case "user", {"type": "tool_result", "tool_use_id": call_id}:
                result = content_of(block.get("content"))
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case _:
                words.append(block)
    if words:
        messages.append({"role": role, "content": content_of(words)})


class _Turn(Turn):
    def whole(self) -> Json:
        content = (_content(block) | self.exact(block) for block in self.blocks)
        return self._message() | self._ending() | {"content": content}

    def started(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def added(self, block: Block, text: str) -> Json:
        delta = {"type": "text_delta", "text": text}
        if block.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": text}
        elif block.kind == "call":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(_input(block))}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield ending | self.exact(self.blocks[-1])
        yield {"type": "message_stop"}

    def waiting(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def failed(self, error: Exception) -> Json:
        return _describe(error)[0]

    def _message(self) -> Json:
        head = {
            "id": self.reply.request_id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
        }
        return (
            head
            | self.chat.ignored()
            | {
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": self._usage(),
            }
        )

    def _usage(self) -> Json:
        piece, cached = self.piece, self.piece.group.cached_tokens
        return {
            "input_tokens": len(piece.group.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": piece.start + len(piece.run),
        }

    def _ending(self) -> Json:
        assert self.piece.sample is not None
        reason, stop = self.piece.sample.finish or ("abort", None)
        if reason != "stop":
            return {
                "stop_reason": "max_tokens" if reason == "length" else "pause_turn",
                "stop_sequence": None,
            }
        if isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        called = self.blocks[-1].kind == "call"
        return {"stop_reason": "tool_use" if called else "end_turn", "stop_sequence": None}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": _input(block),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(block: Block) -> Any:
    """It must be an object, also where the call was cut short."""
    try:
        found = from_json(block.text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


@router.post("/v1/messages")
async def messages(request: MessagesRequest, call: Call) -> Response:
    """Anthropic's Messages API."""
    return await _Turn.answer(call, request)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: CountRequest, call: Call) -> Response:
    ingress = call.service.ingress
    prompt = await offload(
        len(await call.body()), lambda: parse(Prompt, request.chat(False).prompts()[0])
    )
    encoded = await ingress.tokenizer.tokenize(prompt, await ingress.card())
    return json_reply(to_json({"input_tokens": len(encoded)}))
