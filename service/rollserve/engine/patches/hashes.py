"""vLLM hashes a prompt for its prefix cache once for each sample, and the GPU waits meanwhile."""

from collections.abc import Callable
from typing import Any

from cachetools import LRUCache
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.engine import core

_KEPT_PROMPTS = 16


def make_hasher(*given: Any) -> Callable[[Any], Any]:
    """Only the thread that takes requests in sees a sample without output."""
    stock = get_request_block_hasher(*given)
    known: LRUCache[Any, Any] = LRUCache(_KEPT_PROMPTS)

    def hash_blocks(request: Any) -> Any:
        if request.num_output_tokens or request.mm_features:
            return stock(request)
        key = request.lora_request, request.cache_salt, tuple(request.prompt_token_ids)
        if (found := known.get(key)) is None:
            found = known[key] = stock(request)
        return found

    return hash_blocks


def hash_a_prompt_once() -> None:
    core.get_request_block_hasher = make_hasher
