"""The `worker_cls` for what vLLM's own gets wrong on a CPU."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import set_current_vllm_config
from vllm.v1.worker.cpu_worker import CPUWorker

from rollserve.engine.worker.tools import mix_in


class Worker(CPUWorker):
    def determine_available_memory(self) -> int:
        """From this first step on. Without AVX-512, experts read the current config at each."""
        self._configured = set_current_vllm_config(self.vllm_config)
        self._configured.__enter__()
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            if getattr(layer, "use_mm_prefix", False):
                mix_in(layer.impl, _WholeImages)
        return int(super().determine_available_memory())


class _WholeImages:
    """In Gemma 3, an image's tokens all see each other. Such a prompt comes in one piece here."""

    scale: float
    sliding_window: tuple[int, int]

    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, cache: Any, metadata: Any, **rest: Any
    ) -> torch.Tensor:
        output = super().forward(layer, query, key, value, cache, metadata, **rest)  # type: ignore[misc]
        for row, images in (getattr(metadata, "mm_prefix_range", None) or {}).items():
            start, end = metadata.query_start_loc[row : row + 2].tolist()
            for first, last in images if end - start == metadata.seq_lens[row] else []:
                places, back = torch.arange(last + 1), self.sliding_window[0]
                seen = (places >= first) | (places[first:, None] - places <= back) | (back < 0)
                q, k, v = (each[start:][: last + 1].transpose(0, 1) for each in (query, key, value))
                output[start + first : start + last + 1] = scaled_dot_product_attention(
                    q[:, first:], k, v, seen, scale=self.scale, enable_gqa=True
                ).transpose(0, 1)
        return output
