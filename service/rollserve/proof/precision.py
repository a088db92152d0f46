"""Gives a layer of transformers about the rounding that it has in an engine that runs in fp8."""

from typing import Any

import torch

_FP8 = torch.float8_e4m3fn


@torch.no_grad()
def round_layer(products: bool, cache: bool, layer: Any) -> None:
    """`products` rounds weights and inputs, and `cache` keys and values."""
    for name, module in layer.named_modules():
        if products and (isinstance(module, torch.nn.Linear) or name.endswith("experts")):
            for weight in (each for each in module.parameters(recurse=False) if each.ndim > 1):
                weight.copy_(_rounded(weight))
            module.register_forward_pre_hook(lambda _, given: (_rounded(given[0]), *given[1:]))
        if cache and name.endswith(("k_proj", "v_proj", "kv_a_proj_with_mqa")):
            module.register_forward_hook(lambda _, __, output: _rounded(output))


def _rounded(values: torch.Tensor) -> torch.Tensor:
    scale = values.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / torch.finfo(_FP8).max
    return ((values / scale).to(_FP8).float() * scale).to(values.dtype)
