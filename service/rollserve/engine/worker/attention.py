"""Gives layers of full attention our kernel, for the rows of a step that have one new token."""

import dataclasses
from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from rollserve.engine.kernels import attention
from rollserve.engine.kernels.attention_plan import Ints

# A plan stays right as its rows grow, but its tasks grow uneven.
_PLAN_STEPS = 32
# Beside a prefill there is no CUDA graph, so two more launches must save more than they cost.
WORTH_A_SPLIT_TOKENS = 65_536


class SharedPrefixImpl(FlashAttentionImpl):
    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        **more: Any,
    ) -> Any:
        attend, rest = getattr(attn_metadata, "rollserve_split", (None, None))
        if attend is None or any(each is not None for each in more.values()):
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, **more
            )
        rows = attn_metadata.num_actual_tokens - (rest.num_actual_tokens if rest else 0)
        pages, lengths = attn_metadata.block_table, attn_metadata.seq_lens
        attend(query[:rows], kv_cache, pages, lengths, self.scale, output)
        if rest is not None:
            super().forward(layer, query[rows:], key, value, kv_cache, rest, output[rows:])
        return output


def split(metadata: Any, attend: attention.DecodeAttention, rows: int) -> None:
    """Gives a step's first `rows`, which have one token each, to `attend`."""
    rest = None
    if metadata.max_query_len > 1:
        rest = dataclasses.replace(
            metadata,
            num_actual_tokens=metadata.num_actual_tokens - rows,
            query_start_loc=metadata.query_start_loc[rows:] - rows,
            seq_lens=metadata.seq_lens[rows:].clone(),
            block_table=metadata.block_table[rows:],
            scheduler_metadata=None,
        )
    metadata.rollserve_split = attend, rest


def install(layers: dict[str, Any]) -> dict[str, Any]:
    """Returns the implementations that it has changed, by layer. They all have one shape."""
    impls = {name: getattr(layer, "impl", None) for name, layer in layers.items()}
    covered: dict[str, Any] = {name: impl for name, impl in impls.items() if _is_covered(impl)}
    if len({(impl.num_heads, impl.num_kv_heads) for impl in covered.values()}) != 1:
        return {}
    for impl in covered.values():
        impl.__class__ = SharedPrefixImpl
    return covered


def _is_covered(impl: Any) -> bool:
    return (
        type(impl) is FlashAttentionImpl
        and impl.attn_type == AttentionType.DECODER
        and impl.sliding_window == (-1, -1)
        and impl.kv_cache_dtype in ("auto", "float16", "bfloat16")
        and impl.alibi_slopes is None
        and impl.sinks is None
        and not impl.logits_soft_cap
        and attention.covers(impl.num_heads, impl.num_kv_heads, impl.head_size)
    )


class Planner:
    """For the layers that have one page table."""

    def __init__(self, impl: Any, page: int, most_rows: int, device: torch.device) -> None:
        cores = torch.cuda.get_device_properties(device).multi_processor_count
        self.attend = attention.DecodeAttention(
            impl.num_heads, impl.num_kv_heads, page, most_rows, cores, device
        )
        self._lengths: Ints = np.zeros(0, np.int32)
        self._shared: Ints = np.zeros((0, 0), np.int32)

    def update(self, table: Ints, lengths: Ints) -> None:
        if not self._holds(table, lengths):
            shared_pages = self.attend.plan(table, lengths)
            self._lengths, self._shared = lengths.copy(), table[:, :shared_pages].copy()

    def _holds(self, table: Ints, lengths: Ints) -> bool:
        if not np.array_equal(table[:, : self._shared.shape[1]], self._shared):
            return False
        grown = lengths - self._lengths
        return bool(grown.min() >= 0 and grown.max() < _PLAN_STEPS)
