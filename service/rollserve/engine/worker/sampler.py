"""vLLM's sampler around our kernel. vLLM still applies masks, biases and penalties."""

from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors, SamplerOutput

from rollserve.engine.kernels.sampling import sample
from rollserve.engine.kernels.truncation import find_kept
from rollserve.engine.translate import SEED_ARGUMENT
from rollserve.engine.worker.tools import to_device


class _Batch:
    """What stays the same until a row comes, goes or moves."""

    def __init__(self, runner: Any, width: int) -> None:
        self.metadata = metadata = runner.input_batch.sampling_metadata
        self.width = width
        params = [runner.requests[name].sampling_params for name in runner.input_batch.req_ids]
        rows = [(each.temperature, each.min_p, max(0, each.top_k), each.top_p) for each in params]
        seeds = [each.extra_args[SEED_ARGUMENT] for each in params]
        self.truncates = any(row[1:] != (0, 0, 1) for row in rows)
        self.settings = to_device(np.repeat(rows, width, 0), torch.float32, runner.device)
        self.seeds = to_device(np.repeat(seeds, width), torch.int64, runner.device)
        self.edits_logits = not metadata.no_penalties or any(
            each.min_tokens
            or each.logit_bias
            or each.allowed_token_ids
            or each.thinking_token_budget is not None
            for each in params
        )


class OnePassSampler:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._batch: _Batch | None = None

    def __call__(self, logits: torch.Tensor) -> SamplerOutput:
        stock, batch = self._runner.sampler, self._current(1)
        if batch.edits_logits:
            logits = stock.apply_logits_processors(logits.float(), batch.metadata, False)
        ids, logprobs = self.draw(logits, 1)
        sampled = ids[:, :1].contiguous()
        if (extras := getattr(stock, "extras", None)) and (asking := extras.rows()):
            own = logits[rows := to_device(asking, torch.int64, logits.device)]
            extras.note(own, sampled[rows, 0], lambda: find_kept(own, batch.settings[rows]))
        # Nothing reads the ranks.
        return SamplerOutput(sampled, LogprobsTensors(ids, logprobs, sampled[:, 0]))

    def draw(self, logits: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids and logprobs, from `width` rows of logits for each sample of the batch."""
        batch, positions = self._current(width), self._runner.seq_lens
        likeliest = batch.metadata.max_num_logprobs or 0
        return sample(logits, batch.settings, batch.seeds, positions, batch.truncates, likeliest)

    def _current(self, width: int) -> _Batch:
        batch, metadata = self._batch, self._runner.input_batch.sampling_metadata
        if batch is None or batch.metadata is not metadata or batch.width != width:
            self._batch = batch = _Batch(self._runner, width)
        return batch

    @staticmethod
    def warm_up(vocab: int, dtype: torch.dtype, device: torch.device) -> None:
        """Each form would otherwise be compiled in the middle of some batch."""
        settings = torch.tensor([[1.0, 0, 0, 1]], device=device)
        seeds = torch.zeros(1, dtype=torch.int64, device=device)
        for kind in (dtype, torch.float32):
            for truncates in (False, True):
                logits = torch.zeros(1, vocab, dtype=kind, device=device)
                sample(logits, settings, seeds, seeds.int(), truncates)
