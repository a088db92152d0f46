"""Each test here shows a fault of vLLM. Once it fails, delete it with its patch.

That the patches mend those faults is shown by the tests of what they serve.
"""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.engine.exceptions import EngineDeadError

from rollserve.engine import patches
from rollserve.engine.patches import parsers
from rollserve.errors import RollserveError, StartError
from tests.support import models
from tests.support.families import FAMILIES, save_family
from tests.support.parity import ON_GPU, PROMPT, measure, small_engine
from tests.support.seeing import save_seeing

# tests/models holds each of these to PEFT with the patch.
FAMILY_OF = {
    "configs:keep_window_size": "Command R7B",
    "configs:leave_out_disabled_experts": "Gemma 4, text",
    "configs:normalize_routing": "Qwen3-VL-MoE",
    "configs:route_by_sigmoid": "DeepSeek-V3",
    "configs:scale_queries": "Ministral 3",
    "cpu:leave_experts_to_cpu": "Qwen3-MoE",
    "lora:reach_aliases": "Qwen2-MoE",
    "lora:split_packed_adapters": "Qwen3.5, text",
    "models:keep_mlp_fused": "GLM-4",
}


def without(name):
    kept = {each: patch for each, patch in patches.PATCHES.items() if each != name}
    return mock.patch.dict(patches.PATCHES, kept, clear=True)


def test_each_patch_has_a_test():
    own = {name for name in patches.PATCHES if f"test_{name.partition(':')[2]}" in globals()}
    assert own | FAMILY_OF.keys() == patches.PATCHES.keys()


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [name for name, own in FAMILY_OF.items() if FAMILIES[own].needs_gpu == ON_GPU]
)
async def test_without_its_patch_a_family_does_not_start_or_refuses_a_layer(name, tmp_path):
    try:
        with without(name):
            found = await measure(FAMILIES[FAMILY_OF[name]], tmp_path)
    except (RollserveError, RuntimeError, EngineDeadError) as error:
        print(error)
    else:
        print(found)
        assert max(found.gaps.values()) < 1
        assert set(found.refused) > set(FAMILIES[FAMILY_OF[name]].refused)


@pytest.mark.long
@pytest.mark.skipif(ON_GPU, reason="only a CPU has these faults")
@pytest.mark.parametrize(
    ("name", "family", "message"),
    [
        ("cpu:leave_base_rows_alone", "Qwen3", "beside an adapter"),
        ("cpu:see_whole_images", "Gemma 3", "after an image"),
    ],
)
async def test_without_its_patch_the_self_check_names_the_fault(name, family, message, tmp_path):
    if "image" in message:
        save_seeing(family, tmp_path)
    else:
        save_family(FAMILIES[family], tmp_path)
    with without(name), pytest.raises(StartError, match=f"self-check failed: .*{message} are"):
        async with small_engine(FAMILIES[family], tmp_path, compiled=False, max_loras=1):
            pass


@pytest.mark.long
async def test_copy_experts_through_loaders(tmp_path):
    await assert_keeps_old_experts("models:copy_experts_through_loaders", "gpt-oss", tmp_path)


@pytest.mark.long
@pytest.mark.skipif(ON_GPU, reason="only a CPU packs them")
async def test_repack_experts(tmp_path):
    await assert_keeps_old_experts("cpu:repack_experts", "Qwen3-MoE", tmp_path)


@pytest.mark.long
@pytest.mark.skipif(ON_GPU, reason="only a CPU interprets Triton")
async def test_place_patches_without_triton(tmp_path):
    save_seeing("Qwen3.5", tmp_path)
    with (
        without("cpu:place_patches_without_triton"),
        pytest.raises(RollserveError, match=r"NaN|after an image"),
    ):
        async with small_engine(FAMILIES["Qwen3.5"], tmp_path, compiled=False, max_loras=0):
            pass


async def assert_keeps_old_experts(patch, name, tmp_path):
    save_family(family := FAMILIES[name], tmp_path)
    with (
        without(patch),
        pytest.raises(RollserveError, match=r"vLLM does not reload model\.layers\.0\.mlp\.experts"),
    ):
        async with small_engine(family, tmp_path, compiled=False, full_weights=True):
            pass


def test_allow_few_state_blocks():
    from vllm.config import CompilationConfig
    from vllm.v1.attention.backend import AttentionCGSupport

    def resolve():
        cache = SimpleNamespace(has_mamba_layers=True, num_blocks=9)
        CompilationConfig(cudagraph_mode="FULL").resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS, None, kv_cache_config=cache, max_num_reqs=10
        )

    with pytest.raises(ValueError, match="exceeds available Mamba cache"):
        resolve()
    name = "resolve_cudagraph_mode_and_sizes"
    with mock.patch.object(CompilationConfig, name, getattr(CompilationConfig, name)):
        patches._call("models:allow_few_state_blocks")
        resolve()


def test_hash_a_prompt_once():
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.request import Request

    from rollserve.engine.patches import hashes

    def run(make):
        """Each pair of samples differs from the first in one way, and then each draws its own."""
        hasher, found = make(4, counted := mock.Mock(wraps=sha256)), []
        first = {"prompt_token_ids": [*range(9)], "lora_request": LoRARequest("p@1", 1, "/")}
        others = [{"lora_request": LoRARequest("p@2", 2, "/")}, {"lora_request": None}]
        others += [{"cache_salt": "s"}, {"prompt_token_ids": [*range(1, 10)]}]
        given = {"sampling_params": SamplingParams(), "pooling_params": None}
        for at, own in enumerate([{}, *others] * 2):
            request = Request(str(at), block_hasher=hasher, **given | first | own)
            request.append_output_token_ids([at] * 3)
            found.append(request.block_hashes)
        return found, counted.call_count

    kv_cache_utils.init_none_hash(sha256)
    wanted, calls = run(kv_cache_utils.get_request_block_hasher)
    assert calls == 30
    assert run(hashes.make_hasher) == (wanted, 20)


def test_shard_as_the_base():
    from vllm.lora.layers import ColumnParallelLinearWithLoRA

    layer = SimpleNamespace(is_merged_col_linear=True, output_size=4, tp_rank=0)
    own = ColumnParallelLinearWithLoRA.slice_lora_b(layer, torch.arange(8)[:, None])
    assert own.ravel().tolist() == [0, 1, 4, 5]


def test_see_whole_images():
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    assert not CPUAttentionBackend.supports_mm_prefix()


def test_take_flat_tower_names():
    from vllm.model_executor.models.gemma3_mm import Gemma3ForConditionalGeneration

    names = ["model.vision_tower.post_layernorm.weight"]
    assert (
        "vision_model" not in Gemma3ForConditionalGeneration.hf_to_vllm_mapper.apply_list(names)[0]
    )


def test_leave_base_rows_alone():
    from vllm.lora.ops.torch_ops import bgmv_shrink

    low = torch.zeros(2, 4)
    bgmv_shrink(torch.ones(2, 8), torch.ones(3, 1, 4, 8), low, torch.tensor([0, -1]))
    assert low[1].any()


def test_take_added_tokens_for_text():
    from vllm.v1.structured_output.backend_guidance import GuidanceBackend

    (tokenizer := models.make_tokenizer()).add_tokens(["<think>"])
    options = SimpleNamespace(disable_any_whitespace=False, disable_additional_properties=False)
    config = SimpleNamespace(structured_outputs_config=options)
    backend = GuidanceBackend(config, tokenizer, len(tokenizer))
    assert backend.ll_tokenizer.is_special_token(tokenizer.convert_tokens_to_ids("<think>"))


def test_parsers_keep_their_marks_to_themselves():
    from vllm.tool_parsers import ToolParserManager

    parser = ToolParserManager.get_tool_parser("qwen3_coder")(models.make_tokenizer())
    public = (each for name, each in vars(parser).items() if not name.startswith("_"))
    assert "<tool_call>" in parsers.call_starts(parser)
    assert "<tool_call>" not in public


def test_replace_slow_kernels():
    from triton.backends import backends

    assert "cpu" not in backends


@pytest.mark.long
@pytest.mark.skipif(ON_GPU, reason="only a CPU has stand-ins")
async def test_our_stand_ins_for_a_cpu_compute_what_vllms_kernels_do(tmp_path):
    save_family(family := FAMILIES["Qwen2.5-VL"], tmp_path)

    async def draw():
        sizes = {"max_num_batched_tokens": 32}
        async with small_engine(family, tmp_path, False, sizes, self_check=False) as bare:
            asked = [{}, {"frequency_penalty": 2}, {"min_tokens": 9, "logit_bias": {7: 3}}]
            samples = await asyncio.gather(
                *(
                    bare.sample(PROMPT[at:], seed=at, max_tokens=20, **own)
                    for at, own in enumerate(asked)
                )
            )
        return [each.token_ids for each in samples]

    with without("cpu_kernels:replace_slow_kernels"):
        interpreted = await draw()
    assert await draw() == interpreted


def test_parsers_do_not_follow_references():
    from vllm.tool_parsers.utils import extract_types_from_schema

    assert extract_types_from_schema({"$ref": "#/$defs/Place"}) == ["string"]
