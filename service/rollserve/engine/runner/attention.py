"""vLLM's attention back ends, with our kernel for the rows of a step that have one new token."""

import dataclasses
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, AttentionType
from vllm.v1.attention.backends import flash_attn, triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from rollserve.engine.kernels import attention
from rollserve.engine.kernels.attention_plan import Ints

# Beside a prefill there is no CUDA graph, so two more launches must save more than they cost.
_SPLIT_TOKENS = 65_536


def register() -> None:
    register_backend(AttentionBackendEnum.FLASH_ATTN, f"{__name__}.FlashBackend")
    register_backend(AttentionBackendEnum.TRITON_ATTN, f"{__name__}.TritonBackend")


class Impl(AttentionImpl):
    attend: attention.DecodeAttention | None = None
    """Set where our kernel covers all layers of this one's group."""

    @property
    def is_covered(self) -> bool:
        return (
            self.attn_type == AttentionType.DECODER
            and self.sliding_window[1] <= 0
            and getattr(self, "chunk_lookback", -1) < 0
            and self.kv_cache_dtype in ("auto", "float16", "bfloat16")
            and self.alibi_slopes is None
            and self.sinks is None
            and not self.logits_soft_cap
            and attention.covers(self.num_heads, self.num_kv_heads, self.head_size)
        )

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
        rest = getattr(attn_metadata, "rollserve_rest", None)
        if not (self.attend and (rest or getattr(attn_metadata, "max_query_len", 0) == 1)):
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, **more
            )
        rows = attn_metadata.num_actual_tokens - (rest.num_actual_tokens if rest else 0)
        cache = kv_cache.transpose(1, 2).split(self.head_size, -1)
        pages, lengths = attn_metadata.block_table, attn_metadata.seq_lens
        self.attend(query[:rows], cache, pages, lengths, self.scale, output)
        if rest is not None:
            super().forward(layer, query[rows:], key, value, kv_cache, rest, output[rows:])
        return output


class Builder(AttentionMetadataBuilder):
    is_covered = False
    leading_rows = 0
    """In a step with a prefill, how many rows at its start are planned for our kernel."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        decodes, rows = common_attn_metadata.max_query_len == 1, self.leading_rows
        is_ours = self.is_covered and bool(decodes or rows)
        built = super().build(common_prefix_len, common_attn_metadata, fast_build or is_ours)
        if is_ours and not decodes:
            built.rollserve_rest = dataclasses.replace(
                built,
                num_actual_tokens=built.num_actual_tokens - rows,
                query_start_loc=built.query_start_loc[rows:] - rows,
                seq_lens=built.seq_lens[rows:].clone(),
                block_table=built.block_table[rows:],
            )
        return built


class FlashImpl(Impl, flash_attn.FlashAttentionImpl): ...


class FlashBuilder(Builder, flash_attn.FlashAttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """vLLM gives each step that a CUDA graph could hold 32 splits, with a buffer for each. Our
        graphs hold large prefills, whose buffers would take gigabytes, but not their attention."""
        super().__init__(*args, **kwargs)
        if self.compilation_config.cudagraph_mode.mixed_mode() != CUDAGraphMode.FULL:
            self.max_cudagraph_size = self.vllm_config.scheduler_config.max_num_seqs


class FlashBackend(flash_attn.FlashAttentionBackend):
    get_impl_cls = staticmethod(lambda: FlashImpl)
    get_builder_cls = staticmethod(lambda: FlashBuilder)


class TritonImpl(Impl, triton_attn.TritonAttentionImpl): ...


class TritonBuilder(Builder, triton_attn.TritonAttentionMetadataBuilder): ...


class TritonBackend(triton_attn.TritonAttentionBackend):
    get_impl_cls = staticmethod(lambda: TritonImpl)
    get_builder_cls = staticmethod(lambda: TritonBuilder)


class SharedPages:
    """Plans our kernel's work, from a copy on the host of the page tables that it reads."""

    def __init__(self, runner: Any) -> None:
        self._builders: list[tuple[int, Builder, attention.DecodeAttention]] = []
        self._tables: dict[int, Ints] = {}
        self._ends = np.zeros((len(runner.attn_groups), runner.max_num_reqs), int)
        self._splits = not runner.model_config.is_mm_prefix_lm  # Its images' places go by row.
        compilation = runner.compilation_config
        # One graph for a whole mixed step could not follow a split that moves.
        if (
            compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
            or runner.dtype.itemsize > 2
            or runner.model_config.rswa_window
        ):
            return
        for number, groups in enumerate(runner.attn_groups):
            for group in groups:
                layers = [compilation.static_forward_context[each] for each in group.layer_names]
                page = runner.block_tables.block_sizes[number]
                builder = group.get_metadata_builder(0)
                if isinstance(builder, Builder) and _are_covered(layers, page, builder):
                    self._cover(runner, number, builder, [each.impl for each in layers])

    def __bool__(self) -> bool:
        return bool(self._builders)

    def append(self, slot: int, blocks: tuple[list[int], ...], overwrite: bool = False) -> None:
        for number, table in self._tables.items():
            start = 0 if overwrite else self._ends[number, slot]
            self._ends[number, slot] = end = start + len(blocks[number])
            table[slot, start:end] = blocks[number]

    def plan(self, slots: Ints, lengths: Ints, prefills: int = 0, trims_tail: bool = False) -> None:
        """For a step whose last rows are `prefills`. `lengths` may be too short, never too long."""
        for number, builder, attend in self._builders:
            in_tail = type(builder) not in (FlashBuilder, TritonBuilder)  # vLLM makes subclasses.
            rows = len(slots) - (0 if in_tail and trims_tail else prefills)
            own = lengths[:rows].clip(1)
            splits = self._splits and own.clip(1, attend.window or None).sum() >= _SPLIT_TOKENS
            builder.leading_rows = rows if splits else 0
            if splits or rows == len(slots):
                pages = own.max() // builder.block_size + 1
                attend.plan(self._tables[number][slots[:rows], :pages], own)

    def clear(self) -> None:
        """Before a step on vLLM's dummy inputs, which no plan fits."""
        for _, builder, attend in self._builders:
            builder.leading_rows = 0
            attend.clear()

    def _cover(self, runner: Any, number: int, builder: Builder, impls: list[Impl]) -> None:
        cores = torch.cuda.get_device_properties(runner.device).multi_processor_count
        impl, builder.is_covered = impls[0], True
        shape = impl.num_heads, impl.num_kv_heads, impl.head_size, builder.block_size
        attend = attention.DecodeAttention(
            *shape, impl.sliding_window[0] + 1, runner.max_num_reqs, cores, runner.device
        )
        if attend.window:  # FlashAttention would schedule for none, if its first step were ours.
            builder.aot_schedule = False
        for each in impls:
            each.attend = attend
        self._builders.append((number, builder, attend))
        table = runner.block_tables.block_tables[number].gpu
        self._tables.setdefault(number, np.zeros(table.shape, np.int32))


def _are_covered(layers: list[Any], page: int, builder: Builder) -> bool:
    shapes = {(e.impl.num_heads, e.impl.num_kv_heads, e.impl.sliding_window) for e in layers}
    whole_pages = builder.block_size == page
    return whole_pages and len(shapes) == 1 and all(each.impl.is_covered for each in layers)
