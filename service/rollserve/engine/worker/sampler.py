"""vLLM's sampler around our kernel. vLLM still applies masks, biases and penalties."""

from typing import Any

import torch
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.sampler import Sampler

from rollserve.engine.kernels.sampling import sample
from rollserve.engine.kernels.truncation import find_kept
from rollserve.engine.translate import SEED_ARGUMENT
from rollserve.engine.worker.tools import to_device


class _Batch:
    """What stays the same until a row comes, goes or moves."""

    def __init__(self, metadata: Any, params: list[Any], device: torch.device) -> None:
        self.metadata = metadata
        rows = [(each.temperature, each.min_p, max(0, each.top_k), each.top_p) for each in params]
        self.truncates = any(row[1:] != (0, 0, 1) for row in rows)
        self.settings = to_device(rows, torch.float32, device)
        self.seeds = to_device(
            [each.extra_args[SEED_ARGUMENT] for each in params], torch.int64, device
        )
        self.edits_logits = not metadata.no_penalties or any(
            each.min_tokens
            or each.logit_bias
            or each.allowed_token_ids
            or each.thinking_token_budget is not None
            for each in params
        )


class OnePassSampler:
    def __init__(self, stock: Sampler) -> None:
        self._stock = stock
        self._batch: _Batch | None = None

    def __call__(
        self, logits: torch.Tensor, inputs: Any, requests: dict[str, Any], positions: torch.Tensor
    ) -> SamplerOutput:
        metadata = inputs.sampling_metadata
        if (batch := self._batch) is None or batch.metadata is not metadata:
            params = [requests[request_id].sampling_params for request_id in inputs.req_ids]
            self._batch = batch = _Batch(metadata, params, logits.device)
        if batch.edits_logits:
            logits = self._stock.apply_logits_processors(logits.float(), metadata, False)
        likeliest = metadata.max_num_logprobs or 0
        ids, logprobs = sample(
            logits, batch.settings, batch.seeds, positions, batch.truncates, likeliest
        )
        sampled = ids[:, :1].contiguous()
        if (extras := getattr(self._stock, "extras", None)) and (asking := extras.rows()):
            own = logits[rows := to_device(asking, torch.int64, logits.device)]
            extras.note(own, sampled[rows, 0], lambda: find_kept(own, batch.settings[rows]))
        # Nothing reads the ranks.
        return SamplerOutput(sampled, LogprobsTensors(ids, logprobs, sampled[:, 0]))

    @staticmethod
    def warm_up(vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        """Each form would otherwise be compiled in the middle of some batch."""
        settings = torch.tensor([[1.0, 0, 0, 1]], device=device)
        seeds = torch.zeros(1, dtype=torch.int64, device=device)
        for kind in (dtype, torch.float32):
            for truncates in (False, True):
                logits = torch.zeros(1, vocab, dtype=kind, device=device)
                sample(logits, settings, seeds, seeds.int(), truncates)
