"""A tiny random model of each family, and what its adapters may not touch."""

from dataclasses import dataclass, field, replace

import torch
import transformers
from transformers import AutoConfig

from tests.support.models import EOS, VOCAB, make_tokenizer

# Each is set where a family's config has it.
_SMALL = {
    "vocab_size": VOCAB,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size": 128,
    "hidden_size_per_layer_input": 32,
    "intermediate_size": 192,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
    "shared_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
_WINDOW = {"sliding_window": 16}
_ALTERNATING = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_MLA = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "head_dim": 64}
_MLA |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "num_key_value_heads": 4}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_chunk_size": 16}
_GEMMA_4 = _ALTERNATING | {"global_head_dim": 64, "pad_token_id": 0}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GPT_OSS = _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_MINISTRAL = _YARN | {"original_max_position_embeddings": 16, "factor": 32.0, "rope_theta": 1e6}
_MINISTRAL |= {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}


def _sections(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | more}


_MROPE = _sections(mrope_section=[4, 6, 6])
_INTERLEAVED = _sections(mrope_section=[6, 5, 5], mrope_interleaved=True)
_PARTIAL = _sections(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}

_LLAMA_TOWER = _TOWER | {"image_size": 28, "intermediate_size": 128, "vision_output_dim": 32}
_LLAMA_TOWER |= {"projector_input_dim": 32, "projector_output_dim": 32}


@dataclass(frozen=True)
class Family:
    model_type: str
    options: dict = field(default_factory=dict)
    tower: dict | None = None
    """A wrapper's `vision_config`."""
    refused: tuple[str, ...] = ()
    """The last part of each linear layer's name that an adapter cannot have."""
    needs_gpu: bool = False
    recurrent: bool = False
    """vLLM runs its recurrent layers only in bfloat16."""


FAMILIES = {
    "Qwen2, 2.5": Family("qwen2"),
    "Qwen2-MoE": Family("qwen2_moe"),
    "Qwen2.5-VL": Family("qwen2_5_vl", _MROPE, _QWEN_TOWER),
    "Qwen3": Family("qwen3"),
    "Qwen3-MoE": Family("qwen3_moe"),
    "Qwen3-VL": Family("qwen3_vl", _INTERLEAVED, _QWEN_TOWER),
    "Qwen3-VL-MoE": Family("qwen3_vl_moe", _INTERLEAVED, _QWEN_TOWER),
    "Qwen3-Next": Family("qwen3_next", _LINEAR, needs_gpu=True),
    "Qwen3.5, text": Family("qwen3_5_text", _LINEAR | _PARTIAL, recurrent=True),
    "Qwen3.5": Family("qwen3_5", _LINEAR | _PARTIAL, _QWEN_TOWER, needs_gpu=True),
    "Qwen3.5-MoE": Family("qwen3_5_moe", _LINEAR | _PARTIAL, _QWEN_TOWER, needs_gpu=True),
    "Llama 2, 3": Family("llama"),
    "Llama 4": Family(
        "llama4", {"intermediate_size_mlp": 192, "num_experts_per_tok": 1}, _LLAMA_TOWER
    ),
    "Gemma": Family("gemma"),
    "Gemma 2": Family("gemma2", _ALTERNATING),
    "Gemma 3, text": Family("gemma3_text", _ALTERNATING),
    "Gemma 3": Family("gemma3", _ALTERNATING, _TOWER),
    "Gemma 4, text": Family("gemma4_text", _GEMMA_4),
    "Gemma 4, keys as values": Family(
        "gemma4_text", _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    ),
    "Gemma 4, shared keys": Family(
        "gemma4_text",
        _GEMMA_4
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
        | {"layer_types": _ALTERNATING["layer_types"] * 2},
    ),
    "Gemma 4, experts": Family(
        "gemma4_text",
        _GEMMA_4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
    ),
    "Gemma 4": Family("gemma4", _GEMMA_4, _TOWER),
    "Mistral": Family("mistral", _WINDOW),
    "Mixtral": Family("mixtral"),
    "Ministral 3": Family("ministral3", {"rope_parameters": _MINISTRAL}),
    "Mistral Small 3": Family("mistral3", {}, _TOWER),
    "Phi-2": Family("phi", {"num_key_value_heads": 4, "intermediate_size": 512}),
    "Phi-3, 4": Family(
        "phi3", {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 128}
    ),
    "GLM": Family("glm"),
    "GLM-4": Family("glm4"),
    "GLM-4.5": Family("glm4_moe", {"head_dim": 32}),
    "GLM-4.7-Flash": Family(
        "glm4_moe_lite", _MLA | {"first_k_dense_replace": 1}, refused=("kv_b_proj",), needs_gpu=True
    ),
    "DeepSeek-V2": Family("deepseek_v2", _MLA, refused=("kv_b_proj",), needs_gpu=True),
    "DeepSeek-V3": Family("deepseek_v3", _MLA, refused=("kv_b_proj",), needs_gpu=True),
    "OLMo": Family("olmo", {"num_key_value_heads": 4}),
    "OLMo 2": Family("olmo2"),
    "OLMo 3": Family("olmo3", _ALTERNATING | {"rope_scaling": _YARN}),
    "OLMoE": Family("olmoe"),
    "Granite": Family("granite"),
    "Granite MoE": Family("granitemoe"),
    "Granite 4": Family(
        "granitemoehybrid", _MAMBA | {"layer_types": ["mamba", "attention"]}, needs_gpu=True
    ),
    "Nemotron": Family("nemotron"),
    "Nemotron-H": Family(
        "nemotron_h",
        {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 8}
        | {"mamba_head_dim": 32, "ssm_state_size": 32, "n_groups": 1},
        needs_gpu=True,
    ),
    "SmolLM3": Family("smollm3", {"no_rope_layers": [1, 0]}),
    "SmolVLM": Family("smolvlm", {}, _TOWER),
    "gpt-oss": Family("gpt_oss", _ALTERNATING | {"rope_parameters": _GPT_OSS}, needs_gpu=True),
    "LFM2": Family(
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
        needs_gpu=True,
    ),
    "Command R7B": Family("cohere2", _ALTERNATING),
    "EXAONE 4": Family("exaone4", _ALTERNATING),
    "Seed-OSS": Family("seed_oss"),
}


def changed(family, **options):
    return replace(family, options=family.options | options)


def _small(config, options):
    known = config.to_dict().keys() | config.attribute_map.keys()
    return {key: value for key, value in _SMALL.items() if key in known} | options


def save_family(family, folder, **outer):
    default = AutoConfig.for_model(family.model_type)
    given = _small(text := default.get_text_config(), family.options)
    auto = transformers.AutoModelForCausalLM
    if family.tower is not None:
        given = {"text_config": given | {"model_type": text.model_type}}
        given, auto = (
            given | {"vision_config": family.tower},
            transformers.AutoModelForImageTextToText,
        )
    torch.manual_seed(0)
    config = AutoConfig.for_model(family.model_type, **given, **outer)
    model = auto.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():  # What starts as ones or zeros would hide a mix-up.
        for parameter in model.parameters():
            parameter += (
                0.1 * torch.randn_like(parameter) * (parameter.dim() == 1 or not parameter.any())
            )
    state = model.state_dict()
    for name in (each for each in state if each.endswith("linear_attn.A_log")):
        state[name].mul_(0.1).sub_(2)  # It would forget all at every token.
    if "linear_attention" in family.options.get("layer_types", ()):
        for name in (each for each in state if each.endswith("self_attn.o_proj.weight")):
            state[name].mul_(2)  # Its gated attention would be too faint to show an adapter.
    if family.model_type == "qwen3_vl_moe":  # As published. transformers reads both, and vLLM one.
        state |= {name: each.mT.contiguous() for name, each in state.items() if ".experts." in name}
    model.save_pretrained(
        folder, state_dict=state, save_original_format=family.model_type != "qwen3_vl_moe"
    )
    make_tokenizer().save_pretrained(folder)
    return model
