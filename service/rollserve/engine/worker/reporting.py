"""What a model runner reports beyond vLLM's own. It is mixed into whichever one a worker has."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from rollserve.engine.translate import SCORE_ARGUMENT


class _Reporting:
    requests: dict[str, Any]
    sampler: Any

    def _get_prompt_logprobs_dict(self, hidden: torch.Tensor, scheduled: dict[str, int]) -> Any:
        found: dict[str, Any] = {}
        for request_id in scheduled.keys() & getattr(self, "num_prompt_logprobs", scheduled):
            if self.requests[request_id].sampling_params.prompt_logprobs is not None:
                found |= self._score(hidden, self.requests[request_id], scheduled[request_id])
        return found

    def _score(self, hidden: torch.Tensor, request: Any, count: int) -> Any:
        """vLLM does the work, but sees the temperature, and the token that was kept apart."""
        stock, prompt = self.sampler, request.prompt_token_ids
        if asked := request.sampling_params.extra_args.get(SCORE_ARGUMENT):
            temperature, last = asked
            count += request.num_computed_tokens + count == len(prompt)
            request.prompt_token_ids = [*prompt, last]
            self.sampler = SimpleNamespace(
                compute_logprobs=lambda logits: stock.compute_logprobs(
                    logits if temperature == 1 else logits.float().div_(temperature)
                ),
                gather_logprobs=stock.gather_logprobs,
            )
        try:
            return super()._get_prompt_logprobs_dict(hidden, {request.req_id: count})  # type: ignore[misc]
        finally:
            self.sampler, request.prompt_token_ids = stock, prompt


@cache
def _reporting(kind: type) -> type:
    return type(kind.__name__, (_Reporting, kind), {})


def install(runner: Any) -> None:
    runner.__class__ = _reporting(runner.__class__)
