"""What FlashAttention 3 is told of a step, by vLLM's builder with our changes, on a mock config."""

from itertools import accumulate
from unittest.mock import MagicMock

import pytest
import torch
from vllm.config import CompilationConfig, CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn
from vllm.v1.kv_cache_interface import FullAttentionSpec

from rollserve.engine.runner.attention import FlashBuilder

ROWS, SPLITS, UNBOUNDED = 8, 32, 0


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)


def builder_for(mode):
    config = MagicMock()
    config.compilation_config = CompilationConfig(
        cudagraph_mode=mode, max_cudagraph_capture_size=2048
    )
    config.scheduler_config.max_num_seqs = ROWS
    config.attention_config.flash_attn_max_num_splits_for_cuda_graph = SPLITS
    config.model_config.configure_mock(rswa_window=None, is_mm_prefix_lm=False)
    spec = FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)
    return FlashBuilder(spec, [], config, torch.device("cpu"))


def step(*new):
    """Each row has 100 tokens before its new ones, and the page of its own number."""
    starts = torch.tensor([0, *accumulate(new)])
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(new) + 100,
        num_reqs=len(new),
        num_actual_tokens=sum(new),
        max_query_len=max(new),
        max_seq_len=max(new) + 100,
        block_table_tensor=torch.arange(len(new))[:, None],
        slot_mapping=torch.arange(sum(new)),
    )


@pytest.mark.parametrize(
    ("mode", "for_a_prefill"),
    [(CUDAGraphMode.FULL_AND_PIECEWISE, UNBOUNDED), (CUDAGraphMode.FULL, SPLITS)],
)
def test_only_attention_that_a_graph_holds_gets_fixed_splits(mode, for_a_prefill):
    builder = builder_for(mode)
    built = [builder.build(0, each, fast_build=True) for each in (step(*[1] * ROWS), step(2000))]
    assert [each.max_num_splits for each in built] == [SPLITS, for_a_prefill]


def test_it_gets_only_the_rows_that_our_kernel_leaves():
    builder = builder_for(CUDAGraphMode.FULL_AND_PIECEWISE)
    builder.is_covered, builder.leading_rows = True, 2
    whole = builder.build(0, step(1, 1, 30, 5))
    rest = whole.rollserve_rest
    assert (whole.num_actual_tokens, rest.num_actual_tokens) == (37, 35)
    assert rest.query_start_loc.tolist() == [0, 30, 35]
    assert (rest.seq_lens.tolist(), rest.block_table.tolist()) == ([130, 105], [[2], [3]])
    assert rest.scheduler_metadata is None  # A schedule would be that of all four rows.
