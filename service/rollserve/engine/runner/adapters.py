"""vLLM's manager of adapters, with the layers that are ours."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.fused_moe.layer import MoERunner
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.gemma4 import Gemma4CrossDecoderLayers
from vllm.model_executor.models.utils import extract_layer_index

from rollserve.core.model import Experts
from rollserve.engine.messages import Options
from rollserve.engine.runner import lora
from rollserve.engine.runner.ends import Ends
from rollserve.engine.runner.tools import replace_modules, to_device
from rollserve.engine.runner.tower import Tower
from rollserve.weights.experts import part_name, parts_of


class Adapters(LRUCacheLoRAModelManager):
    def __init__(self, *args: Any, vllm_config: Any, **kwargs: Any) -> None:
        self._options = options = Options.of(vllm_config)
        self.tower = Tower()
        super().__init__(*args, vllm_config=vllm_config, **kwargs)
        mapper = getattr(self.model, "hf_to_vllm_mapper", None)
        self.name_mapper = mapper and mapper.get_rename_mapper()
        """From transformers' names for modules to vLLM's, or None if they are the same."""
        self._slots = torch.full(
            [2, self.max_num_batched_tokens], -1, dtype=torch.int32, device=self.device
        )
        self.token_slots, self._tail_slots = self._slots
        # On the host, so that a graph which is captured without adapters has no kernel for them.
        self._any_adapter = torch.zeros(1, dtype=torch.bool, device="cpu")
        stock = [each for each in self.modules.values() if each.punica_wrapper is not self.tower]
        fits = self.lora_config.lora_dtype == vllm_config.model_config.dtype
        self.with_kernels = self._take_over(stock) if options.kernels and fits else []
        self.needs_stock_routing = len(self.with_kernels) < len(stock)
        self.experts = self._adapt_experts(vllm_config.model_config.hf_text_config)
        """`ModelRecord.experts`."""
        self.ends = Ends(self)

    def register(self, name: str, module: Any) -> Any:
        """Has vLLM give the module an adapter's tensors of this name."""
        key = f"{name}.lora_A.weight"
        (key,) = self.name_mapper.apply_list([key]) if self.name_mapper else [key]
        self.modules[key.removesuffix(".lora_A.weight")] = module
        return module

    def route_tokens(self, adapters: Sequence[int], in_tail: Sequence[int] | None) -> None:
        """Takes the adapter of each token in the next step, and of each that goes on through the
        model's tail, unless all do. 0 is the base model."""
        ids, slots = np.tile(adapters, (2, 1)), np.full(self._slots.shape, -1, np.int32)
        if in_tail is not None:
            ids[1, : len(in_tail)] = in_tail
        for slot, adapter in enumerate(self.lora_index_to_id):
            if adapter is not None:
                slots[:, : len(adapters)][ids == adapter] = slot
        self._any_adapter.numpy()[0] = ids.any()
        self._slots.copy_(to_device(slots, torch.int32, self.device))

    def _create_lora_modules(self) -> None:
        """vLLM leaves the head and the embedding to us, and the experts unless they are wanted."""
        spared = (VocabParallelEmbedding, () if self._options.expert_adapters else MoERunner)
        for name, module in self.model.named_modules(remove_duplicate=False):
            if isinstance(module, spared):
                last = name.rpartition(".")[2]
                self.supported_lora_modules: list[str] = [
                    each for each in self.supported_lora_modules if each != last
                ]
        super()._create_lora_modules()

    def _match_target_modules(self, name: str) -> bool:
        supported = name.rpartition(".")[2] in self.supported_lora_modules
        return supported and bool(super()._match_target_modules(name))

    def _maybe_init_mm(self, *args: Any) -> None:
        """The first of vLLM's wrappers is the language model's. We route for all the others."""
        super()._maybe_init_mm(*args)
        _, *others = self.punica_wrapper_mapping
        self.punica_wrapper_mapping.update(dict.fromkeys(others, self.tower))
        self.supports_tower_connector_lora = False

    def _take_over(self, stock: list[Any]) -> list[Any]:
        tails = [each for each in self.model.modules() if type(each) is Gemma4CrossDecoderLayers]
        slots = {each: self._tail_slots for tail in tails for each in tail.modules()}
        made = {
            each: lora.with_kernels(each, slots.get(each, self.token_slots), self._any_adapter)
            for each in stock
        }
        ours = {old: new for old, new in made.items() if new is not None}
        replace_modules(self.model, ours)
        self.modules: dict[str, Any] = {
            name: ours.get(each, each) for name, each in self.modules.items()
        }
        lora.fuse_activations(self.model)
        lora.compile_kernels(list(ours.values()), self.max_num_batched_tokens)
        return list(ours.values())

    def _adapt_experts(self, config: Any) -> dict[int, dict[str, Any]]:
        found = {}
        for name, layer in list(self.modules.items()):
            if isinstance(layer, FusedMoEWithLoRA) and not self._is_non_gated_moe:
                experts = Experts(
                    count=layer.global_num_experts,
                    hidden=config.hidden_size,
                    intermediate=getattr(config, "moe_intermediate_size", 0)
                    or config.intermediate_size,
                    joined=isinstance(layer, FusedMoE3DWithLoRA),
                    transposed=config.model_type in ("gpt_oss", "llama4_text"),
                )
                number, parts = extract_layer_index(name), parts_of(experts)
                given: list[Any] = []
                for part in parts:
                    own = _ExpertPart(layer, given, last=part == parts[-1])
                    self.register(part_name(number, part), own)
                found[number] = experts.model_dump()
        return found


class WorkerAdapters(LRUCacheWorkerLoRAManager):
    _manager_cls = Adapters


class _ExpertPart:
    """Takes all experts' matrices at once. The last part of a layer gives them all to vLLM's."""

    def __init__(self, layer: Any, given: list[Any], last: bool) -> None:
        self._layer, self._given, self._last = layer, given, last

    def reset_lora(self, slot: int) -> None:
        """vLLM has just reset the layer itself."""

    def set_lora(self, slot: int, a: torch.Tensor, b: torch.Tensor) -> None:
        self._given.append((a, b))
        if self._last:
            pairs, self._given[:] = list(self._given), []
            self._layer.set_lora(slot, [a for a, _ in pairs], [b for _, b in pairs])
