"""What is known of each family of models, and what vLLM needs to be told about it."""

import json
import os
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from rollserve.engine import compat, plugin
from rollserve.errors import StartError
from rollserve.settings import Settings
from rollserve.weights.tensors import read_layout

# `make test-models` writes this file, with the architectures that agreed with transformers.
_VERIFIED = resources.files(__package__) / "verified.txt"
# Those whose images were held against transformers.
_SEEING = ("gemma3", "idefics3", "qwen2_5_vl", "qwen3_vl")
_IMAGES = 16
# Those whose adapters on experts agreed with PEFT.
_ADAPTING_EXPERTS = ("gpt_oss", "mixtral", "qwen3_moe")


def prepare(settings: Settings, folder: Path) -> dict[str, Any]:
    """Gives the engine arguments that a family cannot start without."""
    os.environ[plugin.MODEL_TYPE_VARIABLE] = kind = _model_type(folder)
    plugin.prepare()
    given = settings.engine_args
    if kind.startswith(("qwen3_5", "qwen3_next")) and compat.TAKES_OUR_KERNELS:
        # On a Hopper, vLLM would take FlashInfer's kernel, which nvcc must first compile.
        return {"gdn_prefill_backend": given.get("gdn_prefill_backend", "triton")}
    mend = {
        "deepseek_v3": _with_sigmoid_routing,
        "gemma3": _with_whole_images if max_images(settings, folder) else None,
        "gemma4": _with_global_head_size,
        "gemma4_text": _with_global_head_size,
        "granitemoehybrid": _with_mamba_layers if compat.TAKES_OUR_KERNELS else None,
        "ministral3": _with_query_scaling,
        "mistral3": _with_query_scaling,
        "olmo3": _with_one_rope,
        "qwen3_vl_moe": _with_normalized_routing,
    }.get(kind)
    overrides = given.get("hf_overrides") or {}
    return {"hf_overrides": partial(_mended, overrides, mend)} if mend else {}


def _mended(overrides: dict[str, Any], mend: Callable[[Any], Any], config: Any) -> Any:
    """vLLM takes either the user's values or a function, which it first tries on a dummy."""
    if config.model_type.startswith("dummy_"):
        config.model_type = overrides.get("model_type", config.model_type)
        return config
    _override(config, overrides)
    return mend(config)


def _override(config: Any, values: dict[str, Any], inner: bool = False) -> None:
    """As in vLLM, a dict is merged only within an inner config."""
    for name, value in values.items():
        known = getattr(config, name, None)
        if isinstance(value, dict) and hasattr(known, "to_dict"):
            _override(known, value, inner=True)
        elif inner and isinstance(value, dict) and isinstance(known, dict):
            setattr(config, name, known | value)
        else:
            setattr(config, name, value)


def max_images(settings: Settings, folder: Path) -> int:
    has_processor = any(folder.glob("*processor_config.json"))
    if settings.max_images and not (has_processor and compat.TAKES_OUR_KERNELS):
        raise StartError("max_images needs a model with an image processor, and vLLM 0.20")
    tested = has_processor and _model_type(folder) in _SEEING and compat.TAKES_OUR_KERNELS
    return _IMAGES * tested if settings.max_images is None else settings.max_images


def _model_type(folder: Path) -> str:
    return str(json.loads((folder / "config.json").read_bytes()).get("model_type", ""))


def _with_whole_images(config: Any) -> Any:
    """vLLM's layers see only the text's config, and would pick a kernel that is always causal."""
    config.get_text_config().is_mm_prefix_lm = True
    return config


def _with_normalized_routing(config: Any) -> Any:
    """transformers always does that, and no longer writes the field that vLLM reads."""
    config.get_text_config().norm_topk_prob = True
    return config


def _with_sigmoid_routing(config: Any) -> Any:
    """transformers always does that, and vLLM takes a config without the fields for softmax."""
    config.topk_method, config.scoring_func = "noaux_tc", "sigmoid"
    return config


def _with_mamba_layers(config: Any) -> Any:
    """transformers renames Granite 4's kinds of layer as it reads them."""
    names = {"linear_attention": "mamba", "full_attention": "attention"}
    config.layer_types = [names.get(each, each) for each in getattr(config, "layer_types", ())]
    return config


def _with_global_head_size(config: Any) -> Any:
    """transformers keeps Gemma 4's second head size by layer, and vLLM 0.20 wants one field."""
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        full = text.per_layer_config[text.layer_types.index("full_attention")]
        sizes = full.head_dim, full.num_key_value_heads
        text.per_layer_config = None
        text.global_head_dim, text.num_global_key_value_heads = sizes
    elif hasattr(text, "head_dim") and not hasattr(text, "global_head_dim"):
        text.global_head_dim = text.head_dim
    return config


def _with_query_scaling(config: Any) -> Any:
    """vLLM reads Ministral 3's two scales only from Mistral's own format, and silently differs."""
    text = config.get_text_config()
    if beta := (rope := getattr(text, "rope_parameters", None) or {}).get("llama_4_scaling_beta"):
        length = "original_max_position_embeddings"
        text.llama_4_scaling = {"beta": beta, length: rope[length]}
        if rope.get("mscale") and rope["mscale"] == rope.get("mscale_all_dim"):
            rope["apply_yarn_scaling"] = False
    return config


def _with_one_rope(config: Any) -> Any:
    """transformers keeps OLMo 3's by kind of layer, and vLLM 0.20 wants that of full attention."""
    if full := (rope := getattr(config, "rope_parameters", None) or {}).get("full_attention"):
        if rope["sliding_attention"]["rope_theta"] != full["rope_theta"]:
            raise StartError("vLLM cannot give OLMo 3's sliding layers a rope_theta of their own")
        config.rope_parameters = full
    return config


def layers_but_experts(folder: Path, mapper: Any) -> list[str]:
    """For `lora_target_modules`: the last part of each layer's name in the checkpoint."""
    names: list[str] = []
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            names += (
                name for name, spec in read_layout(file).specs.items() if len(spec.shape) == 2
            )
    names += mapper.apply_list(names) if mapper else []
    found = {name.split(".")[-2] for name in names if "." in name} - {"experts"}
    return sorted(found) or ["q_proj", "k_proj", "v_proj", "o_proj"]  # As with dummy weights.


def warnings(model: Any, expert_adapters: bool) -> list[str]:
    """Why logprobs of this model, as vLLM has configured it, may differ from a trainer's."""
    found, text = [], model.hf_text_config
    if (name := model.architectures[0]) not in _VERIFIED.read_text().split():
        found.append(
            f"{name} is unverified: it is not among the families that were held against "
            "transformers. Check it with `rollserve verify`."
        )
    seen = getattr(model.multimodal_config, "language_model_only", True) is False
    if seen and model.hf_config.model_type not in _SEEING:
        found.append(f"images are unverified for {name}.")
    if expert_adapters and model.hf_config.model_type not in _ADAPTING_EXPERTS:
        found.append(
            f"adapters on experts are unverified for {name}. Check yours with `rollserve verify`."
        )
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    kind, key = rope.get("rope_type"), "original_max_position_embeddings"
    short = rope.get(key) or getattr(text, key, None)
    if kind == "longrope" and short and model.max_model_len > short:
        found.append(
            f"with a max_model_len above {short}, vLLM uses LongRoPE's long factors at every "
            f"length and transformers only past {short}, so logprobs of shorter sequences differ. "
            "Leave max_model_len unset to be exact."
        )
    if kind == "dynamic":
        found.append(
            "vLLM scales dynamic RoPE once and transformers by each sequence's length, so logprobs "
            "differ."
        )
    return found
