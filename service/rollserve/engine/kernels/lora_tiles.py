"""Tunes vLLM's two LoRA kernels for Hopper. Their tile sizes go into files that vLLM reads.

By default the first kernel, which takes a layer's input down to the rank, walks a long input in
small steps on few of the GPU's cores. `benchmarks.lora_kernels` times ours against vLLM's.
"""

import json
import math
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from rollserve.engine import compat

FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"

_INPUTS_IN_A_TILE = 128
_MOST_INPUTS = 32_768
_MOST_FUSED_LAYERS = 16
# By the tokens in a step: those in a tile, and the most parts that one sum is split into.
_SHRINKING = {16: (16, 40), 256: (64, 40), 1024: (64, 8)}
# By the same: the tokens and the outputs in a tile.
_EXPANDING = {16: (16, 64), 32: (32, 64), 128: (64, 64), 256: (64, 128)}
_COMMON = {"num_warps": 4, "num_ctas": 1}


def tune(config: VllmConfig) -> None:
    """For an engine that this process starts. A folder or a pass that the user has named stays."""
    on_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    if not (on_hopper and compat.HAS_KNOWN_LORA_KERNELS and config.lora_config):
        return
    from rollserve.engine.kernels.lora_expand import ExpandByLayer

    passes = config.compilation_config.inductor_compile_config
    passes.setdefault("post_grad_custom_post_pass", ExpandByLayer())
    if FOLDER_VARIABLE not in os.environ:
        write_tables(Path(_folder().name), current_platform.get_device_name())
        os.environ[FOLDER_VARIABLE] = _folder().name


def write_tables(folder: Path, device: str, in_order: bool = False) -> None:
    """With `in_order`, no sum is split. That is slow, but repeats to the last bit."""
    widths = range(_INPUTS_IN_A_TILE, _MOST_INPUTS + 1, _INPUTS_IN_A_TILE)
    shrinking = {
        tokens: {inputs: {1: _shrink(rows, inputs, 1 if in_order else parts)} for inputs in widths}
        for tokens, (rows, parts) in _SHRINKING.items()
    }
    expanding = {tokens: {1: {1: _expand(*tile)}} for tokens, tile in _EXPANDING.items()}
    for kernel, by_tokens in (("SHRINK", shrinking), ("EXPAND_TRUE", expanding)):
        # By slots, fused layers, tokens, inputs and outputs. All but the second take the nearest.
        table = {1: dict.fromkeys(range(1, _MOST_FUSED_LAYERS + 1), by_tokens)}
        name = f"{device}_{kernel}.json".replace(" ", "_").replace("-", "_")
        (folder / name).write_text(json.dumps(table))


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rollserve-tiles-")


def _shrink(rows: int, inputs: int, most_parts: int) -> dict[str, Any]:
    tiles = inputs // _INPUTS_IN_A_TILE
    parts = math.ceil(tiles / math.ceil(tiles / most_parts))
    sizes = {"block_m": rows, "block_n": 32, "block_k": _INPUTS_IN_A_TILE, "split_k": parts}
    return _COMMON | sizes | {"num_stages": 3}


def _expand(rows: int, outputs: int) -> dict[str, Any]:
    return _COMMON | {"block_m": rows, "block_n": outputs, "block_k": 32, "num_stages": 2}
