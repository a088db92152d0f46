"""OpenAI's Responses API, without stored state."""

import time
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import Response
from pydantic import StrictInt, model_validator

from rollserve.api.encoding import Json
from rollserve.api.http import Call, guarded_router, understood
from rollserve.api.openai.requests import Object
from rollserve.api.openai.routes import OpenAIRoute
from rollserve.api.turns import Block, Turn, TurnRequest, add_to_turn, content_of, text_of
from rollserve.errors import BadRequestError, NotFoundError, quote

_STATELESS = "needs stored state, which this service does not keep; send the whole input"
_PARTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}

router = guarded_router(OpenAIRoute)


class ResponsesRequest(TurnRequest):
    input: str | list[Object]
    instructions: str | None = None
    max_output_tokens: StrictInt | None = None
    tools: list[Object] = []
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning: Object = {}
    text: Object = {}
    include: list[Literal["reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    background: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, given: Any) -> Any:
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"{name} {_STATELESS}")
        return given

    def chat_fields(self, reasons: bool) -> Json:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        for item in items:
            _add_item(messages, item)
        form, choice = self.text.get("format"), self.tool_choice
        if isinstance(form, dict) and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": form}
        return {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": [_tool(each) for each in self.tools] or None,
            "tool_choice": choice if isinstance(choice, str) else {"function": choice},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.get("effort"),
            "response_format": form,
        }


def _tool(given: Json) -> Json:
    if given.get("type") != "function":
        raise BadRequestError(
            f"the tool {quote(given.get('type'))} is not supported, only functions"
        )
    fields = {key: given[key] for key in ("name", "description", "parameters") if given.get(key)}
    return {"type": "function", "function": fields}


def _add_item(messages: list[Json], item: Json) -> None:
    match {"type": "message"} | item:
        case {"type": "message", "role": "assistant"}:
            add_to_turn(messages, item, content=text_of(item.get("content")))
        case {"type": "message", "role": "user" | "system" | "developer" as role}:
            role = "user" if role == "user" else "system"
            messages.append({"role": role, "content": content_of(item.get("content"))})
        case {"type": "reasoning"}:
            add_to_turn(
                messages, item, reasoning=text_of(item.get("content") or item.get("summary"))
            )
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            add_to_turn(messages, item, {"id": call_id, "name": name, "arguments": arguments})
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": content_of(output)}
            )
        case {"type": "item_reference"}:
            raise BadRequestError(f"item_reference {_STATELESS}")
        case other:
            raise BadRequestError(
                f"an input of the type {quote(other['type'])} is incomplete or unsupported"
            )


class _Turn(Turn):
    def __init__(self, call: Call, request: ResponsesRequest) -> None:
        super().__init__(call, request)
        echoed = {
            "instructions",
            "max_output_tokens",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
        }
        self._head = request.model_dump(include=echoed | {"temperature", "top_p"})
        self._head |= {"object": "response", "created_at": int(time.time()), "model": self.model}
        self._sent = -1

    def whole(self) -> Json:
        sample, group = self.piece.sample, self.piece.group
        assert sample is not None
        assert sample.finish is not None
        cause = {"length": "max_output_tokens", "abort": sample.finish.stop_reason}.get(
            sample.finish.reason
        )
        usage = {
            "input_tokens": len(group.prompt),
            "input_tokens_details": {"cached_tokens": group.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(sample.columns),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": len(group.prompt) + len(sample.columns),
        }
        return self._response("incomplete" if cause else "completed") | {
            "incomplete_details": cause and {"reason": cause},
            "output": (self._item(block, done=True) for block in self.blocks),
            "usage": usage,
        }

    def started(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}

    def opened(self, block: Block) -> Iterator[Json]:
        yield _about(block, "output_item.added", item=self._item(block, done=False))
        if block.kind != "call":
            yield _about(block, "content_part.added", part=_part(block))

    def added(self, block: Block, text: str) -> Json:
        return _about(block, f"{_PARTS[block.kind]}.delta", delta=text, logprobs=[])

    def closed(self, block: Block) -> Iterator[Json]:
        done = f"{_PARTS[block.kind]}.done"
        if block.kind == "call":
            yield _about(block, done, name=block.name, arguments=block.text)
        else:
            yield _about(block, done, text=block.text, logprobs=[])
            yield _about(block, "content_part.done", part=_part(block))
        yield _about(block, "output_item.done", item=self._item(block, done=True))

    def ended(self) -> Iterator[Json]:
        whole = self.whole()
        yield {"type": f"response.{whole['status']}", "response": whole}

    def failed(self, error: Exception) -> Json:
        known, _ = understood(error)
        return {"type": "error", "code": known.code, "message": str(known), "param": None}

    def numbered(self, event: Json) -> Json:
        self._sent += 1
        return event | {"sequence_number": self._sent}

    def _response(self, status: str) -> Json:
        return self._head | {
            "id": self.reply.request_id,
            "status": status,
            "store": False,
            "output": [],
        }

    def _item(self, block: Block, done: bool) -> Json:
        item = {"id": block.id, "status": "completed" if done else "in_progress"} | self.exact(
            block
        )
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        kind = (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [_part(block)] * done}


def _part(block: Block) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _PARTS[block.kind], "text": block.text} | more


def _about(block: Block, kind: str, **fields: Any) -> Json:
    place = {"item_id": block.id, "output_index": block.index, "content_index": 0}
    return {"type": f"response.{kind}"} | place | fields


@router.post("/v1/responses")
async def responses(request: ResponsesRequest, call: Call) -> Response:
    """OpenAI's Responses API. Nothing is stored."""
    return await _Turn.answer(call, request)


@router.api_route(
    "/v1/responses/{rest:anything}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
async def stored_response(rest: str) -> Response:
    raise NotFoundError(f"this route {_STATELESS}")
