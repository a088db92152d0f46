"""Which of the running model's layers an adapter can change, and their shapes."""

import re
from typing import Any

from vllm.lora.layers import (
    BaseLayerWithLoRA,
    FusedMoE3DWithLoRA,
    FusedMoEWithLoRA,
    LogitsProcessorWithLoRA,
    VocabParallelEmbeddingWithLoRA,
)
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.models.utils import extract_layer_index

from rollserve.core.model import Experts
from rollserve.engine import compat
from rollserve.engine.worker.own_layers import Ends, register_experts
from rollserve.engine.worker.tools import mix_in
from rollserve.weights.experts import parts_of

_IN_WRAPPER = re.compile(r"(?:model\.)?(?:language|text)_model\.(?:model\.)?(.+)")


def prepare_layers(manager: Any) -> None:
    _unwrap_ends(manager)
    _mend_references(manager)
    if str(manager.device) == "cpu":
        for kernels in {layer.punica_wrapper for layer in manager.modules.values()}:
            mix_in(kernels, _BaseRows)


class _BaseRows:
    """The base model's rows have the slot -1, which the CPU's kernels take for the last slot."""

    no_lora: bool
    token_lora_indices: Any

    def _apply_shrink(self, low: Any, *rest: Any) -> None:
        super()._apply_shrink(low, *rest)  # type: ignore[misc]
        if not self.no_lora:
            low[self.token_lora_indices < 0] = 0


class _ForgetsSlots:
    """In a step without adapters vLLM leaves each token's last slot, which its experts then use."""

    token_lora_mapping: Any

    def _reset(self) -> None:
        super()._reset()  # type: ignore[misc]
        self.token_lora_mapping.fill_(-1)


def _unwrap_ends(manager: Any) -> None:
    """Takes vLLM's LoRA layers off the output head and the embedding, which get ours.

    Given a prompt's positions, its head applies the wrong adapters on a GPU and kills the engine on
    a CPU. Its embedding would need vLLM's routing, which waits for the GPU.
    """
    for name, layer in list(manager.modules.items()):
        if isinstance(layer, LogitsProcessorWithLoRA | VocabParallelEmbeddingWithLoRA):
            del manager.modules[name]
    for parent in list(manager.model.modules()):
        for name, child in list(parent._modules.items()):
            while isinstance(child, LogitsProcessorWithLoRA | VocabParallelEmbeddingWithLoRA):
                setattr(parent, name, child := child.base_layer)


def _mend_references(manager: Any) -> None:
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


def describe_layers(manager: Any, ends: Ends) -> dict[str, Any]:
    """Fields of `ModelRecord`, by the names that transformers gives layers.

    Sizes are those before sharding.
    """
    mapper = compat.name_mapper(manager.model)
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
                if reorders and target.endswith((".q_proj", ".k_proj")) and "vision" not in target:
                    own["paired_head_size"] = base.head_size
                modules |= dict.fromkeys(names, {"target": target} | own)
    for target, (name, inputs, outputs) in ends.names.items():
        own = {"target": target, "in_features": inputs, "out_features": outputs}
        name = re.sub(r"\.embedding$", ".embed_tokens", name)  # gpt-oss's
        modules |= dict.fromkeys(_trainer_names(name, mapper), own)
    return {"modules": modules, "refused": refused, "tower": _tower(manager, mapper)}


def adapt_experts(manager: Any, config: Any) -> dict[int, dict[str, Any]]:
    """`ModelRecord.experts`."""
    found = {}
    for name, layer in list(manager.modules.items()):
        if isinstance(layer, FusedMoEWithLoRA) and not manager._is_non_gated_moe:
            experts = Experts(
                count=layer.base_layer.global_num_experts,
                hidden=config.hidden_size,
                intermediate=getattr(config, "moe_intermediate_size", 0)
                or config.intermediate_size,
                joined=isinstance(layer, FusedMoE3DWithLoRA),
                transposed=config.model_type in ("gpt_oss", "llama4_text"),
            )
            register_experts(manager, layer, number := extract_layer_index(name), parts_of(experts))
            found[number] = experts.model_dump()
            if not isinstance(slots := layer.punica_wrapper.token_mapping_meta, _ForgetsSlots):
                mix_in(slots, _ForgetsSlots)
    return found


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
        elif ours == f"{target}.":
            names.add(theirs.removesuffix("."))
    for theirs, ours in mapper.orig_to_new_substr.items():
        names |= {name.replace(ours, theirs, 1) for name in names if ours}
    suffix = "lora_A.weight" if target.endswith(".") else ".lora_A.weight"
    return [
        name for name in sorted(names) if mapper.apply_list([name + suffix]) == [target + suffix]
    ]
