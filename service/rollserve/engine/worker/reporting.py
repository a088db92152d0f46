"""What a model runner reports beyond vLLM's own. It is mixed into whichever one a worker has."""

from types import SimpleNamespace
from typing import Any

import torch

from rollserve.engine import compat
from rollserve.engine.translate import SCORE_ARGUMENT
from rollserve.engine.worker.extras import Extras
from rollserve.engine.worker.tools import mix_in, to_device


class _Reporting:
    requests: dict[str, Any]
    sampler: Any
    extras: Extras | None
    ends: Any

    def sample_tokens(self, *args: Any) -> Any:
        output = super().sample_tokens(*args)  # type: ignore[misc]
        if self.extras is not None:
            self.extras.note_routes()
        return output

    def _set_active_loras(self, by_sample: Any, by_token: Any, *rest: Any) -> None:
        super()._set_active_loras(by_sample, by_token, *rest)  # type: ignore[misc]
        if self.ends is not None and all(each.name == "LANGUAGE" for each in rest[1:]):
            self.ends.route(by_sample, by_token)

    def _get_prompt_logprobs_dict(self, hidden: torch.Tensor, scheduled: dict[str, int]) -> Any:
        found: dict[str, Any] = {}
        for request_id in scheduled.keys() & getattr(self, "num_prompt_logprobs", scheduled):
            if self.requests[request_id].sampling_params.prompt_logprobs is not None:
                found |= self._score(hidden, self.requests[request_id], scheduled[request_id])
        return found

    def _score(self, hidden: torch.Tensor, request: Any, count: int) -> Any:
        """vLLM does the work, but sees the temperature, and the token that was kept apart."""
        stock, prompt = self.sampler, request.prompt_token_ids
        if self.ends is not None:
            self.ends.head.rows = [request.lora_request.lora_int_id if request.lora_request else 0]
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


class _WatchedSampler:
    extras: Extras

    def sample(self, logits: torch.Tensor, *rest: Any) -> Any:
        if not (asking := self.extras.rows()):
            return super().sample(logits, *rest)  # type: ignore[misc]
        before = logits[rows := to_device(asking, torch.int64, logits.device)]
        sampled, logprobs = super().sample(logits, *rest)  # type: ignore[misc]
        self.extras.note(before, sampled[rows], lambda: logprobs[rows] > -torch.inf)
        return sampled, logprobs


def install(runner: Any, first_rank: bool) -> None:
    mix_in(runner, _Reporting)
    runner.ends, runner.extras = getattr(runner, "ends", None), None
    if first_rank and compat.TAKES_OUR_KERNELS and not runner.speculative_config:
        mix_in(runner.sampler, _WatchedSampler)
        runner.extras = runner.sampler.extras = Extras(runner)
