"""Faults in how vLLM applies adapters."""

from typing import Any

import torch
from vllm.lora import model_manager
from vllm.lora.layers import ColumnParallelLinearWithLoRA, MergedColumnParallelLinearWithLoRA


def reach_aliases() -> None:
    """vLLM adapts a layer under one name, and Qwen's shared expert calls its gate by another."""
    find = model_manager.get_supported_lora_modules
    model_manager.get_supported_lora_modules = lambda model: [*find(model), "expert_gate"]


def shard_as_the_base() -> None:
    """vLLM cuts one adapter on a fused layer in two halves for each rank, whatever parts that has.

    Qwen3-Next's `in_proj_qkvz` and `in_proj_ba` have only one.
    """
    stock = ColumnParallelLinearWithLoRA.slice_lora_b

    def by_part(self: Any, b: Any) -> Any:
        if not self.is_merged_col_linear:
            return stock(self, b)
        parts = b.split(self.base_layer.output_sizes)
        return torch.cat([part.chunk(self.tp_size)[self.tp_rank] for part in parts])

    ColumnParallelLinearWithLoRA.slice_lora_b = by_part


def split_packed_adapters() -> None:
    """Where a layer's first adapter covers several parts, vLLM fails on one without it.

    Qwen3.5's `in_proj_qkv` is such a one, beside `in_proj_z`.
    """

    def by_part(self: Any, a: list[Any], b: list[Any]) -> tuple[list[Any], list[Any]]:
        count = self.n_slices - len(b) + 1
        first = [None] * count if b[0] is None else b[0].split(self.output_sizes[:count])
        return [*a[:1] * count, *a[1:]], [*first, *b[1:]]

    MergedColumnParallelLinearWithLoRA.expand_packed_lora = by_part
