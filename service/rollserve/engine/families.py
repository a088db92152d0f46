"""What a model's files say of how it can be served."""

import json
from pathlib import Path
from typing import Any

from rollserve.errors import StartError
from rollserve.settings import Settings

_IMAGES = 16


def max_images(settings: Settings, folder: Path) -> int:
    has_processor = any(folder.glob("*processor_config.json"))
    if settings.max_images and not has_processor:
        raise StartError("max_images needs a model with an image processor")
    return _IMAGES * has_processor if settings.max_images is None else settings.max_images


def model_type(folder: Path) -> str:
    return str(json.loads((folder / "config.json").read_bytes()).get("model_type", ""))


def exact_length(config: Any) -> int | None:
    """Past it, transformers changes RoPE by each sequence's length, and vLLM does not."""
    rope = getattr(config, "rope_parameters", None) or {}
    kind, original = rope.get("rope_type"), "original_max_position_embeddings"
    if kind == "longrope" and rope.get("short_factor") != rope.get("long_factor"):
        return rope.get(original) or getattr(config, original, None)
    return config.max_position_embeddings if kind == "dynamic" and "alpha" not in rope else None
