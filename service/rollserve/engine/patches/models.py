"""Faults in vLLM's code for one family."""

from dataclasses import replace
from functools import partial
from typing import Any


def allow_few_state_blocks() -> None:
    """vLLM will not start a hybrid with fewer KV blocks than `max_num_seqs`, 1,024 by default.

    Only its old runner needed those to capture CUDA graphs. See vllm-project/vllm#34094.
    """
    from vllm.config import CompilationConfig

    resolve = CompilationConfig.resolve_cudagraph_mode_and_sizes

    def without_count(*args: Any, **kwargs: Any) -> Any:
        return resolve(*args, **kwargs | {"max_num_reqs": None})

    CompilationConfig.resolve_cudagraph_mode_and_sizes = without_count


def keep_mlp_fused() -> None:
    """vLLM takes an adapter on GLM-4's first MLP layer for two, as in Llama."""
    from vllm.model_executor.models.glm4 import Glm4ForCausalLM

    Glm4ForCausalLM.packed_modules_mapping |= {"gate_up_proj": ["gate_up_proj"]}


def take_flat_tower_names() -> None:
    """vLLM wants `vision_model` in the names of Gemma 3's tower. transformers 5 has dropped it."""
    from vllm.model_executor.models.gemma3_mm import Gemma3ForConditionalGeneration

    mapper = (model := Gemma3ForConditionalGeneration).hf_to_vllm_mapper
    flat = {
        f"{outer}vision_tower.{part}.": f"vision_tower.vision_model.{part}."
        for outer in ("model.", "")
        for part in ("embeddings", "encoder", "post_layernorm", "head")
    }
    model.hf_to_vllm_mapper = replace(mapper, orig_to_new_prefix=flat | mapper.orig_to_new_prefix)


def copy_experts_through_loaders() -> None:
    """gpt-oss copies its experts straight in, so a reload leaves it the old ones.

    To reload or quantize a layer, vLLM puts placeholders in it and keeps what their loaders get.
    """
    from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader
    from vllm.model_executor.models.gpt_oss import GptOssModel

    load = GptOssModel._load_weights_other

    def copy_once(weight: Any, loader: Any, values: Any) -> None:
        del weight.copy_  # The tensor that takes its place would inherit it.
        loader(weight, values)

    def through_loaders(model: Any, *args: Any) -> Any:
        for experts in (layer.mlp.experts.routed_experts for layer in model.layers):
            for name, weight in experts.named_parameters(recurse=False):
                if weight.is_meta:
                    weight.weight_loader = default_weight_loader
                    weight.copy_ = partial(
                        copy_once, weight, make_online_process_loader(experts, name)
                    )
        return load(model, *args)

    GptOssModel._load_weights_other = through_loaders
