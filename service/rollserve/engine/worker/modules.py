"""Which of the running model's layers an adapter can change, and their shapes."""

import re
from typing import Any

from vllm.lora.layers import BaseLayerWithLoRA, LogitsProcessorWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import QKVParallelLinear

from rollserve.engine import compat

_IN_WRAPPER = re.compile(r"(?:model\.)?(?:language|text)_model\.(?:model\.)?(.+)")


def unwrap_head(manager: Any) -> None:
    """Takes vLLM's LoRA layer off the output head, since no adapter may use it.

    That layer knows only the sampled positions. Given a prompt's, for prompt logprobs, it applies
    the wrong adapters on a GPU and kills the engine on a CPU.
    """
    for name, layer in list(manager.modules.items()):
        if isinstance(layer, LogitsProcessorWithLoRA):
            del manager.modules[name]
            for part in (name, name.removesuffix("lm_head") + "logits_processor"):
                while isinstance(wrapper := manager.model.get_submodule(part), BaseLayerWithLoRA):
                    manager.model.set_submodule(part, wrapper.base_layer)


def mend_references(manager: Any) -> None:
    """Some models keep a layer under two names. vLLM then wraps only one, or resets the adapter
    through the second that it has just set through the first."""
    first = {id(layer.base_layer): name for name, layer in reversed(manager.modules.items())}
    for name in manager.modules.keys() - first.values():
        del manager.modules[name]
        manager.packed_modules.pop(name, None)
    for parent in list(manager.model.modules()):
        if not isinstance(parent, BaseLayerWithLoRA):
            for name, child in list(parent.named_children()):
                if kept := first.get(id(getattr(child, "base_layer", child))):
                    setattr(parent, name, manager.modules[kept])


def describe_layers(manager: Any) -> dict[str, Any]:
    """Fields of `ModelRecord`, by the names that transformers gives layers.

    Sizes are those before sharding. Embeddings, the output head and fused experts are left out.
    """
    mapper = compat.name_mapper(manager.model)
    modules: dict[str, Any] = {}
    refused: dict[str, str] = {}
    for name, layer in manager.modules.items():
        if not isinstance(layer, BaseLinearLayerWithLoRA):
            continue
        base = layer.base_layer
        targets, sizes = manager.packed_modules.get(name, [name]), _output_sizes(base)
        if len(targets) == 1:
            sizes = [sum(sizes)]
        if len(targets) != len(sizes):
            continue
        twins = {}
        if getattr(manager.model.get_submodule(name.rpartition(".")[0]), "use_k_eq_v", False):
            twins = {each: each[:-6] + "v_proj" for each in targets if each.endswith("k_proj")}
        for target, size in zip(targets, sizes, strict=True):
            names = _trainer_names(target, mapper)
            if target.endswith(".kv_b_proj"):
                refused |= dict.fromkeys(names, "vLLM folds it into attention as it loads")
            elif target not in twins.values():
                twin = twins.get(target) and _trainer_names(twins[target], mapper)[0]
                own = {"in_features": base.input_size, "out_features": size, "twin": twin}
                modules |= dict.fromkeys(names, {"target": target} | own)
    return {"modules": modules, "refused": refused, "unused": _unused(manager, mapper)}


def _unused(manager: Any, mapper: Any) -> list[str]:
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
            layer.total_num_kv_heads * compat.value_head_size(layer),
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
    for theirs, ours in mapper.orig_to_new_substr.items():
        names |= {name.replace(ours, theirs, 1) for name in names if ours}
    suffix = "lora_A.weight" if target.endswith(".") else ".lora_A.weight"
    return [
        name for name in sorted(names) if mapper.apply_list([name + suffix]) == [target + suffix]
    ]
