"""A plug-in, which each of vLLM's processes runs before it imports a model."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

MODEL_TYPE_VARIABLE = "_ROLLSERVE_MODEL_TYPE"


def prepare() -> None:
    if (kind := os.environ.get(MODEL_TYPE_VARIABLE)) is None:  # This vLLM is not ours.
        return
    from vllm.v1 import structured_output

    from rollserve.engine.grammars import Backend

    structured_output.GuidanceBackend = Backend
    mend = {
        "cohere": _leave_embedding_unwrapped,
        "cohere2": _leave_embedding_unwrapped,
        "gemma3": _take_flat_tower_names,
        "glm": _keep_mlp_fused,
        "glm4": _keep_mlp_fused,
        "gpt_oss": _copy_experts_through_loaders,
        "idefics3": _count_whole_image,
        "mistral3": _supply_dropped_names,
        "smolvlm": _count_whole_image,
    }.get(kind)
    if mend:
        mend()


def _leave_embedding_unwrapped() -> None:
    """Command R uses it as its head, which vLLM's LoRA layer cannot be."""
    from vllm.model_executor.models.commandr import CohereForCausalLM

    CohereForCausalLM.embedding_modules = {}


def _take_flat_tower_names() -> None:
    """transformers 5 has dropped `vision_model` from them."""
    from vllm.model_executor.models.gemma3_mm import Gemma3ForConditionalGeneration

    mapper = (model := Gemma3ForConditionalGeneration).hf_to_vllm_mapper
    flat = {
        f"{outer}vision_tower.{part}.": f"vision_tower.vision_model.{part}."
        for outer in ("model.", "")
        for part in ("embeddings", "encoder", "post_layernorm", "head")
    }
    model.hf_to_vllm_mapper = replace(mapper, orig_to_new_prefix=flat | mapper.orig_to_new_prefix)


def _keep_mlp_fused() -> None:
    """vLLM takes GLM's first MLP layer for two, as in Llama."""
    from vllm.model_executor.models import glm, glm4

    for model in (glm.GlmForCausalLM, glm4.Glm4ForCausalLM):
        fused = {"gate_up_proj": ["gate_up_proj"]}
        model.packed_modules_mapping = model.packed_modules_mapping | fused


def _copy_experts_through_loaders() -> None:
    """gpt-oss copies them straight in. To reload or quantize a layer, vLLM puts placeholders in
    it and keeps what their loaders get, so those copies would be lost."""
    from rollserve.engine import compat

    if not compat.TAKES_OUR_KERNELS:
        return
    from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader
    from vllm.model_executor.models.gpt_oss import GptOssModel

    load = GptOssModel._load_weights_other

    def through_loaders(model: Any, *args: Any) -> Any:
        for experts in (layer.mlp.experts for layer in model.layers):
            for name, weight in experts.named_parameters(recurse=False):
                if weight.is_meta:
                    weight.weight_loader = default_weight_loader
                    weight.copy_ = partial(make_online_process_loader(experts, name), weight)
        return load(model, *args)

    GptOssModel._load_weights_other = through_loaders


def _count_whole_image() -> None:
    """transformers counts no tile for an image that it does not split, which kills the engine."""
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo

    count = Idefics3ProcessingInfo.get_num_patches
    Idefics3ProcessingInfo.get_num_patches = lambda self, **given: max(1, count(self, **given))


def _supply_dropped_names() -> None:
    """vLLM 0.20 imports two for Mistral's tower that transformers has dropped. It never runs."""
    from torch.nn import Identity
    from transformers.models.pixtral import modeling_pixtral

    for name in ("PixtralRotaryEmbedding", "position_ids_in_meshgrid"):
        vars(modeling_pixtral).setdefault(name, Identity)
