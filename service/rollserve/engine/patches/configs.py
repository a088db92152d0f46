"""Where vLLM reads a model's config otherwise than transformers does, and silently differs."""

from typing import Any


def keep_window_size(config: Any) -> None:
    """vLLM adds one token to Command R7B's window, which trainers do not."""
    config.sliding_window -= 1


def leave_out_disabled_experts(config: Any) -> None:
    """vLLM builds Gemma 4's experts whenever their number is given."""
    if not (text := config.get_text_config()).enable_moe_block:
        text.num_experts = None


def normalize_routing(config: Any) -> None:
    """For Qwen3-VL-MoE, transformers always does that, and no longer writes vLLM's field for it."""
    config.get_text_config().norm_topk_prob = True


def route_by_sigmoid(config: Any) -> None:
    """For DeepSeek-V3, transformers always does that. Without these fields, vLLM takes softmax."""
    config.topk_method, config.scoring_func = "noaux_tc", "sigmoid"


def scale_queries(config: Any) -> None:
    """vLLM reads Ministral 3's scale for queries only from Mistral's own format."""
    text, length = config.get_text_config(), "original_max_position_embeddings"
    if beta := (rope := getattr(text, "rope_parameters", None) or {}).get("llama_4_scaling_beta"):
        text.llama_4_scaling = {"beta": beta, length: rope[length]}
