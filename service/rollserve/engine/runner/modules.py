"""Which of the running model's layers an adapter can change, and their shapes."""

import re
from typing import Any

from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

_IN_WRAPPER = re.compile(r"(?:model\.)?(?:language|text)_model\.(?:model\.)?(.+)")


def describe_layers(manager: Any) -> dict[str, Any]:
    """Fields of `ModelRecord`, by the names that transformers gives layers.

    Sizes are those before sharding.
    """
    mapper = manager.name_mapper
    modules: dict[str, Any] = {}
    refused: dict[str, str] = {}
    reorders = any(
        hasattr(each, "permute_qk_weight_for_rotary") for each in manager.model.modules()
    )
    for name, layer in manager.modules.items():
        if not isinstance(layer, BaseLinearLayerWithLoRA):
            continue
        base = layer.base_layer
        targets, sizes = manager.packed_modules.get(name, [name]), _output_sizes(base)
        if (surplus := len(sizes) - len(targets)) < 0:
            continue
        sizes = [sum(sizes[: surplus + 1]), *sizes[surplus + 1 :]]  # The first has several parts.
        twins, parent = {}, manager.model.get_submodule(name.rpartition(".")[0])
        sees_all = name.endswith(".qkv_proj") and not getattr(parent, "is_sliding", True)
        if sees_all and getattr(getattr(parent, "config", None), "attention_k_eq_v", False):
            twins = {each: each[:-6] + "v_proj" for each in targets if each.endswith("k_proj")}
        for target, size in zip(targets, sizes, strict=True):
            names = _trainer_names(target, mapper)
            if target.endswith(".kv_b_proj"):
                refused |= dict.fromkeys(names, "vLLM folds it into attention as it loads")
            elif _has_copied_rows(parent, name, base):
                refused |= dict.fromkeys(names, "vLLM copies its one group of state to each rank")
            elif target not in twins.values():
                twin = twins.get(target) and _trainer_names(twins[target], mapper)[0]
                own = {"in_features": base.input_size, "out_features": size, "twin": twin}
                if reorders and target.endswith((".q_proj", ".k_proj")) and "vision" not in target:
                    own["paired_head_size"] = base.head_size
                modules |= dict.fromkeys(names, {"target": target} | own)
    for target, (name, inputs, outputs) in manager.ends.names.items():
        own = {"target": target, "in_features": inputs, "out_features": outputs}
        name = re.sub(r"\.embedding$", ".embed_tokens", name)  # gpt-oss's
        modules |= dict.fromkeys(_trainer_names(name, mapper), own)
    found = {"modules": modules, "refused": refused, "tower": _tower(manager, mapper)}
    return found | {"experts": manager.experts}


def _has_copied_rows(parent: Any, name: str, layer: Any) -> bool:
    """Mamba 2's first layer is not a merged one only if its groups do not divide among ranks."""
    is_first = isinstance(parent, MambaMixer2) and name.endswith(".in_proj")
    return is_first and not isinstance(layer, MergedColumnParallelLinear)


def _tower(manager: Any, mapper: Any) -> list[str]:
    if not manager.supports_mm:
        return []
    parts = [*manager.mm_mapping.tower_model, *manager.mm_mapping.connector]
    return [name for part in parts for name in _renamed_to(part.rstrip(".") + ".", mapper)]


def _output_sizes(layer: Any) -> list[int]:
    if isinstance(layer, QKVParallelLinear):
        # Its own sizes count a key-value head once for each rank that holds a copy.
        return [
            layer.total_num_heads * layer.head_size,
            layer.total_num_kv_heads * layer.head_size,
            layer.total_num_kv_heads * layer.v_head_size,
        ]
    return list(getattr(layer, "output_sizes", None) or [layer.output_size])


def _trainer_names(target: str, mapper: Any) -> list[str]:
    """First those that vLLM takes to `target`, then that in a wrapper's text class."""
    names = _renamed_to(target, mapper)
    text = [f"model.{found[1]}" for name in names if (found := _IN_WRAPPER.fullmatch(name))]
    return list(dict.fromkeys([*names, *text]))


def _renamed_to(target: str, mapper: Any) -> list[str]:
    if mapper is None:
        return [target]
    names = {target}
    for theirs, ours in mapper.orig_to_new_prefix.items():
        if ours is not None and target.startswith(ours):
            names.add(theirs + target.removeprefix(ours))
        elif ours == f"{target}.":
            names.add(theirs.removesuffix("."))
    for theirs, ours in mapper.orig_to_new_substr.items():
        names |= {name.replace(ours, theirs, 1) for name in names if ours}
    suffix = "lora_A.weight" if target.endswith(".") else ".lora_A.weight"
    return [
        name for name in sorted(names) if mapper.apply_list([name + suffix]) == [target + suffix]
    ]
