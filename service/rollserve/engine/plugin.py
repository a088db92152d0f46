"""A plug-in, which each of vLLM's processes runs before it imports a model."""

import os

MODEL_TYPE_VARIABLE = "_ROLLSERVE_MODEL_TYPE"


def prepare() -> None:
    """vLLM 0.20 imports two names for Mistral's tower that transformers has dropped.

    That tower is never run.
    """
    if os.environ.get(MODEL_TYPE_VARIABLE) == "mistral3":
        from torch.nn import Identity
        from transformers.models.pixtral import modeling_pixtral

        for name in ("PixtralRotaryEmbedding", "position_ids_in_meshgrid"):
            vars(modeling_pixtral).setdefault(name, Identity)
