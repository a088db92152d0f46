"""Mends of vLLM's faults, one function for each.

tests/patches has a test for each, which fails once vLLM no longer has the fault.
"""

import pkgutil
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from typing import NamedTuple


class Place(Enum):
    CONFIG = auto()
    """The function takes the model's config, as the replica reads it, and changes it."""
    CORE = auto()
    WORKER = auto()


class Patch(NamedTuple):
    place: Place
    model_types: tuple[str, ...] = ()
    """Without any, it is for every model."""
    only_on_cpu: bool = False


_QWEN_TOWERS = "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"
PATCHES = {
    "configs:keep_window_size": Patch(Place.CONFIG, ("cohere2",)),
    "configs:leave_out_disabled_experts": Patch(Place.CONFIG, ("gemma4", "gemma4_text")),
    "configs:normalize_routing": Patch(Place.CONFIG, ("qwen3_vl_moe",)),
    "configs:route_by_sigmoid": Patch(Place.CONFIG, ("deepseek_v3",)),
    "configs:scale_queries": Patch(Place.CONFIG, ("ministral3", "mistral3")),
    "cpu:leave_base_rows_alone": Patch(Place.WORKER, only_on_cpu=True),
    "cpu:leave_experts_to_cpu": Patch(Place.WORKER, only_on_cpu=True),
    "cpu:place_patches_without_triton": Patch(Place.WORKER, _QWEN_TOWERS, only_on_cpu=True),
    "cpu:repack_experts": Patch(Place.WORKER, only_on_cpu=True),
    "cpu:see_whole_images": Patch(Place.WORKER, ("gemma3",), only_on_cpu=True),
    "cpu_kernels:replace_slow_kernels": Patch(Place.WORKER, only_on_cpu=True),
    "grammars:take_added_tokens_for_text": Patch(Place.CORE),
    "hashes:hash_a_prompt_once": Patch(Place.CORE),
    "lora:reach_aliases": Patch(Place.WORKER),
    "lora:shard_as_the_base": Patch(Place.WORKER),
    "lora:split_packed_adapters": Patch(Place.WORKER),
    "models:allow_few_state_blocks": Patch(Place.WORKER),
    "models:copy_experts_through_loaders": Patch(Place.WORKER, ("gpt_oss",)),
    "models:keep_mlp_fused": Patch(Place.WORKER, ("glm4",)),
    "models:take_flat_tower_names": Patch(Place.WORKER, ("gemma3",)),
}


def select(model_type: str, on_cpu: bool) -> list[str]:
    return [
        name
        for name, patch in PATCHES.items()
        if model_type in (patch.model_types or [model_type]) and (on_cpu or not patch.only_on_cpu)
    ]


def apply(names: Iterable[str], place: Place, *given: object) -> None:
    """Those that belong in this place. Each changes a process only once."""
    for name in names:
        if PATCHES[name].place is place:
            (_call if given else _call_once)(name, *given)


def _call(name: str, *given: object) -> None:
    pkgutil.resolve_name(f"{__name__}.{name}")(*given)


_call_once = cache(_call)
