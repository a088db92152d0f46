"""What is known of each family of models."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from rollserve.errors import StartError
from rollserve.settings import Settings

# `make test-models` writes this file, with the architectures that agreed with transformers.
_VERIFIED = resources.files(__package__) / "verified.txt"
# Those whose images were held against transformers.
_SEEING = ("gemma3", "idefics3", "qwen2_5_vl", "qwen3_vl")
_IMAGES = 16
# Those whose adapters on experts agreed with PEFT.
_ADAPTING_EXPERTS = ("gpt_oss", "mixtral", "qwen3_moe")


def max_images(settings: Settings, folder: Path) -> int:
    has_processor = any(folder.glob("*processor_config.json"))
    if settings.max_images and not has_processor:
        raise StartError("max_images needs a model with an image processor")
    tested = has_processor and model_type(folder) in _SEEING
    return _IMAGES * tested if settings.max_images is None else settings.max_images


def model_type(folder: Path) -> str:
    return str(json.loads((folder / "config.json").read_bytes()).get("model_type", ""))


def warnings(model: Any, expert_adapters: bool) -> list[str]:
    """Why logprobs of this model, as vLLM has configured it, may differ from a trainer's."""
    found = []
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
    return found


def exact_length(config: Any) -> int | None:
    """Past it, transformers changes RoPE by each sequence's length, and vLLM does not."""
    rope = getattr(config, "rope_parameters", None) or {}
    kind, original = rope.get("rope_type"), "original_max_position_embeddings"
    if kind == "longrope" and rope.get("short_factor") != rope.get("long_factor"):
        return rope.get(original) or getattr(config, original, None)
    return config.max_position_embeddings if kind == "dynamic" and "alpha" not in rope else None
