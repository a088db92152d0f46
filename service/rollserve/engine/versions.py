"""All that differs between the releases of vLLM. Each note names the one that ends a difference."""

import inspect
from typing import Any


def chat_request(**fields: Any) -> Any:
    try:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    except ImportError:  # Until 0.15.
        from vllm.entrypoints.openai.protocol import ChatCompletionRequest
    return ChatCompletionRequest(**fields)


def tool_parser(kind: Any, tokenizer: Any, request: Any) -> Any:
    if "tools" in inspect.signature(kind).parameters:
        return kind(tokenizer, request.tools)
    return kind(tokenizer)  # Until 0.19.
