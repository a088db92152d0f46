"""Faults in vLLM's code for one family."""

from functools import partial
from typing import Any


def keep_mlp_fused() -> None:
    """vLLM takes an adapter on GLM-4's first MLP layer for two, as in Llama."""
    from vllm.model_executor.models.glm4 import Glm4ForCausalLM

    Glm4ForCausalLM.packed_modules_mapping |= {"gate_up_proj": ["gate_up_proj"]}


def copy_experts_through_loaders() -> None:
    """gpt-oss copies its experts straight in, so a reload leaves it the old ones.

    To reload or quantize a layer, vLLM puts placeholders in it and keeps what their loaders get.
    """
    from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader
    from vllm.model_executor.models.gpt_oss import GptOssModel

    load = GptOssModel._load_weights_other

    def through_loaders(model: Any, *args: Any) -> Any:
        for experts in (layer.mlp.experts.routed_experts for layer in model.layers):
            for name, weight in experts.named_parameters(recurse=False):
                if weight.is_meta:
                    weight.weight_loader = default_weight_loader
                    weight.copy_ = partial(make_online_process_loader(experts, name), weight)
        return load(model, *args)

    GptOssModel._load_weights_other = through_loaders
