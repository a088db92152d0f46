"""What a stream must know of vLLM's parsers, and they keep to themselves."""

from typing import Any

from vllm.reasoning.identity_reasoning_parser import IdentityReasoningParser

# What the older tool parsers call the mark that a call starts with.
_CALL_STARTS = ("bot_string", "tool_call_prefix", "tool_call_start_token", "tool_calls_start_token")


def call_starts(tools: Any) -> tuple[str, ...] | None:
    """Text before any of these is content. None if that is unknown."""
    if engine := getattr(tools, "_parser_engine", None):
        return tuple(each for each in engine.parser_engine_config.terminal_literals if each[1:])
    starts = (getattr(tools, name, None) for name in _CALL_STARTS)
    return tuple(each for each in starts if each and isinstance(each, str)) or None


def finds_no_reasoning(reasoning: Any) -> bool:
    return isinstance(getattr(reasoning, "_parser", None), IdentityReasoningParser)
