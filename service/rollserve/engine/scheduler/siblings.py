"""Lets other prompts pass the samples of a hybrid that wait for their prompt's state.

A group's first sample takes up to three steps to leave recurrent state in the prefix cache. vLLM
would keep the whole queue waiting behind the second meanwhile, and so start one prompt at a time.
"""

from collections.abc import Iterable
from typing import Any

from vllm.v1.request import RequestStatus


class Siblings:
    """It serves one step."""

    def __init__(self, prefilling: Iterable[Any], unit: int) -> None:
        """Each of a request's block hashes covers `unit` more tokens."""
        self._unit = unit
        self._coming = {self._prefix(each) for each in prefilling}
        self._last: Any = None

    def may_start(self, request: Any) -> bool:
        last, self._last = self._last, request
        began = last is not None and last.status is RequestStatus.RUNNING
        if began and last.num_computed_tokens + self._unit < last.num_prompt_tokens:
            self._coming.add(self._prefix(last))
        prefix = self._prefix(request)
        return not prefix or request.skip_reading_prefix_cache or prefix not in self._coming

    def _prefix(self, request: Any) -> Any:
        """The hash of all that a sibling could take from the cache."""
        count = (request.num_prompt_tokens - 1) // self._unit
        return count and request.block_hashes[count - 1]
