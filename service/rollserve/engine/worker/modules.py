"""Which of the running model's layers an adapter can change, and their shapes."""

from collections.abc import Iterator
from typing import Any

from vllm.lora.layers import BaseLayerWithLoRA, LogitsProcessorWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.linear import QKVParallelLinear

from rollserve.core.model import Module
from rollserve.engine import compat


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


def adaptable_modules(manager: Any) -> dict[str, Module]:
    """By the names that transformers gives them, with their sizes before sharding.

    Embeddings, the output head and fused experts are left out.
    """
    mapper = compat.name_mapper(manager.model)
    modules: dict[str, Module] = {}
    for name, layer in manager.modules.items():
        if not isinstance(layer, BaseLinearLayerWithLoRA):
            continue
        base = layer.base_layer
        targets, sizes = manager.packed_modules.get(name, [name]), _output_sizes(base)
        if len(targets) == 1:
            sizes = [sum(sizes)]
        if len(targets) != len(sizes):
            continue
        for target, size in zip(targets, sizes, strict=True):
            module = Module(target=target, in_features=base.input_size, out_features=size)
            modules |= dict.fromkeys(_trainer_names(target, mapper), module)
    return modules


def _output_sizes(layer: Any) -> list[int]:
    if isinstance(layer, QKVParallelLinear):
        # Its own sizes count a key-value head once for each rank that holds a copy.
        return [
            layer.total_num_heads * layer.head_size,
            layer.total_num_kv_heads * layer.head_size,
            layer.total_num_kv_heads * compat.value_head_size(layer),
        ]
    return list(getattr(layer, "output_sizes", None) or [layer.output_size])


def _trainer_names(target: str, mapper: Any) -> Iterator[str]:
    """The names that vLLM's renaming takes to `target`."""
    if mapper is None:
        yield target
        return
    names = {target}
    for theirs, ours in mapper.orig_to_new_prefix.items():
        if ours is not None and target.startswith(ours):
            names.add(theirs + target.removeprefix(ours))
    for theirs, ours in mapper.orig_to_new_substr.items():
        names |= {name.replace(ours, theirs, 1) for name in names if ours}
    suffix = ".lora_A.weight"
    for name in sorted(names):
        if mapper.apply_list([name + suffix]) == [target + suffix]:
            yield name
