"""vLLM's parsers keep to themselves what a stream must know, and do not follow `$ref`."""

from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

from vllm.reasoning.identity_reasoning_parser import IdentityReasoningParser

# What the older tool parsers call the mark that a call starts with.
_CALL_STARTS = ("bot_string", "tool_call_prefix", "tool_call_start_token", "tool_calls_start_token")
_MOST_CHOICES = 64


def spell_out_references(tools: list[Any] | None) -> None:
    """Without its type, a parser leaves an argument as text."""
    for tool in tools or ():
        root = getattr(getattr(tool, "function", None), "parameters", None) or {}
        if isinstance(found := root.get("properties"), dict):
            referring = (name for name in found if "$ref" in str(found[name]))
            changed = {name: {"anyOf": _choices(found[name], root)} for name in referring}
            tool.function.parameters = root | {"properties": found | changed}


def _choices(schema: Any, root: dict[str, Any]) -> list[Any]:
    found, waiting = [], [schema]
    for each in islice(waiting, _MOST_CHOICES):
        match each:
            case {"type": _} | {"enum": _}:
                found.append(each)
            case {"$ref": str(path)}:
                with suppress(KeyError, TypeError):
                    waiting.append(reduce(getitem, path.split("/")[1:], root))
            case {"anyOf": list(more)} | {"oneOf": list(more)} | {"allOf": list(more)}:
                waiting += more[:_MOST_CHOICES]
    return found


def call_starts(tools: Any) -> tuple[str, ...] | None:
    """Text before any of these is content. None if that is unknown."""
    if engine := getattr(tools, "_parser_engine", None):
        return tuple(each for each in engine.parser_engine_config.terminal_literals if each[1:])
    starts = (getattr(tools, name, None) for name in _CALL_STARTS)
    return tuple(each for each in starts if each and isinstance(each, str)) or None


def finds_no_reasoning(reasoning: Any) -> bool:
    return isinstance(getattr(reasoning, "_parser", None), IdentityReasoningParser)
