"""OpenAI's Responses API, without stored state."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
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
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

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
    include: list[str] = []
    """Ignored, since it names further output of hosted tools and of stored state."""
    truncation: Literal["auto", "disabled"] = "disabled"
    """Nothing is ever dropped from a prompt. One that is too long is an error."""
    top_logprobs: Literal[0] = 0
    background: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, given: Any) -> Any:
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"{name} {_STATELESS}")
        return given

    def all_tools(self) -> Iterator[tuple[Json, str | None]]:
        """Codex sends some as an item of the input."""
        items = [] if isinstance(self.input, str) else self.input
        lists = (each.get("tools") for each in items if each.get("type") == "additional_tools")
        more = (tool for tools in lists if isinstance(tools, list) for tool in tools)
        return _tools([*self.tools, *more])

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
            "tools": [_function(*each) for each in self.all_tools()] or None,
            "tool_choice": choice if isinstance(choice, str) else {"function": choice},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.get("effort"),
            "response_format": form,
        }


def _tools(given: list[Any], namespace: str | None = None) -> Iterator[tuple[Json, str | None]]:
    """Each tool, also those within a namespace, with that one's name."""
    for tool in given:
        if not isinstance(tool, dict):
            raise BadRequestError("every one of tools must be an object")
        inner = tool.get("tools") if tool.get("type") == "namespace" and not namespace else None
        if isinstance(inner, list):
            yield from _tools(inner, str(tool.get("name")))
        else:
            yield tool, namespace


def _full_name(name: Any, namespace: Any) -> Any:
    return f"{namespace}__{name}" if name and namespace not in (None, "", "functions") else name


def _function(tool: Json, namespace: str | None) -> Json:
    """A custom tool takes free text, which a chat template can only show as one argument."""
    if tool.get("type") not in ("function", "custom"):
        return {"type": tool.get("type") or "(none)"}  # The chat leaves it out.
    fields = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key)}
    fields["name"] = _full_name(fields.get("name"), namespace)
    if tool["type"] == "custom":
        fields["parameters"] = _FREE_TEXT
    return {"type": "function", "function": fields}


def _free_text(arguments: str) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(arguments)["input"])
    return arguments


def _add_item(messages: list[Json], item: Json) -> None:
    match {"type": "message"} | item:
        case {"type": "message", "role": "assistant"}:
            add_to_turn(messages, item, content=text_of(item.get("content")))
        case {"type": "message", "role": "user" | "system" | "developer" as role}:
            messages.append({"role": role, "content": content_of(item.get("content"))})
        case {"type": "reasoning"}:
            add_to_turn(
                messages, item, reasoning=text_of(item.get("content") or item.get("summary"))
            )
        case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
            name = _full_name(name, item.get("namespace"))
            add_to_turn(messages, item, {"id": call_id, "name": name, "arguments": arguments})
        case {"type": "custom_tool_call", "input": text}:
            arguments = json.dumps({"input": text}, ensure_ascii=False)
            _add_item(messages, item | {"type": "function_call", "arguments": arguments})
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": call_id,
            "output": output,
        }:
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": content_of(output)}
            )
        case {"type": "additional_tools"}:
            pass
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
        self._head |= self.chat.ignored()
        self._sent, self._has_started = -1, False
        named = request.all_tools()
        self._tools = {str(_full_name(e.get("name"), space)): (e, space) for e, space in named}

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
        return iter(()) if self._has_started else self.waiting()

    def waiting(self) -> Iterator[Json]:
        kinds, self._has_started = ("created", "in_progress")[self._has_started :], True
        for kind in kinds:
            yield {"type": f"response.{kind}", "response": self._response("in_progress")}

    def opened(self, block: Block) -> Iterator[Json]:
        yield _about(block, "output_item.added", item=self._item(block, done=False))
        if block.kind != "call":
            yield _about(block, "content_part.added", part=_part(block))

    def added(self, block: Block, text: str) -> Json:
        if self._is_custom(block):
            return _about(block, "custom_tool_call_input.delta", delta=_free_text(text))
        return _about(block, f"{_PARTS[block.kind]}.delta", delta=text, logprobs=[])

    def closed(self, block: Block) -> Iterator[Json]:
        done = f"{_PARTS[block.kind]}.done"
        if self._is_custom(block):
            yield _about(block, "custom_tool_call_input.done", input=_free_text(block.text))
        elif block.kind == "call":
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

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name][0].get("type") == "custom"

    def _item(self, block: Block, done: bool) -> Json:
        item = {"id": block.id, "status": "completed" if done else "in_progress"} | self.exact(
            block
        )
        if block.kind == "call":
            tool, namespace = self._tools.get(block.name, ({"name": block.name}, None))
            item |= {"call_id": f"call_{block.id}", "name": tool["name"]}
            item |= {"namespace": namespace} if namespace else {}
            if self._is_custom(block):
                return item | {"type": "custom_tool_call", "input": _free_text(block.text)}
            return item | {"type": "function_call", "arguments": block.text}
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


@router.post("/responses", include_in_schema=False)
@router.post("/v1/responses")
async def responses(request: ResponsesRequest, call: Call) -> Response:
    """OpenAI's Responses API. Nothing is stored."""
    return await _Turn.answer(call, request)


@router.api_route(
    "/v1/responses/{rest:anything}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
async def stored_response(rest: str) -> Response:
    raise NotFoundError(f"this route {_STATELESS}")
