"""A plug-in, which each of vLLM's processes runs before it imports a model."""

import os

MODEL_TYPE_VARIABLE = "_ROLLSERVE_MODEL_TYPE"


def prepare() -> None:
    if (kind := os.environ.get(MODEL_TYPE_VARIABLE)) is None:  # This vLLM is not ours.
        return
    from vllm.v1 import structured_output

    from rollserve.engine.grammars import Backend

    structured_output.GuidanceBackend = Backend
    # vLLM 0.20 imports two names for Mistral's tower that transformers has dropped. It never runs.
    if kind == "mistral3":
        from torch.nn import Identity
        from transformers.models.pixtral import modeling_pixtral

        for name in ("PixtralRotaryEmbedding", "position_ids_in_meshgrid"):
            vars(modeling_pixtral).setdefault(name, Identity)
