"""Adapters on the output head, the embedding and the experts.

vLLM fills slots by calling `set_lora` on each of its manager's modules, and these stand among them.
Its own head knows only sampled positions, and only some families have that or its embedding.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from rollserve.core.model import OWN_LAYERS
from rollserve.engine import compat
from rollserve.engine.worker.tools import mix_in, to_device
from rollserve.weights.experts import part_name

HEAD, EMBEDDING = f"{OWN_LAYERS}head", f"{OWN_LAYERS}embedding"


def register(manager: Any, name: str, module: Any) -> None:
    key, mapper = f"{name}.lora_A.weight", compat.name_mapper(manager.model)
    (key,) = mapper.apply_list([key]) if mapper else [key]
    manager.modules[key.removesuffix(".lora_A.weight")] = module
    manager.supported_lora_modules.append(name)


class _Head:
    """It runs outside CUDA graphs, so it costs nothing unless an adapter has it."""

    def __init__(self, manager: Any) -> None:
        self.rows: Sequence[int] = ()
        """The adapter of each row of the next logits, or one for all."""
        self._manager = manager
        self._slots: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def reset_lora(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def set_lora(self, slot: int, a: torch.Tensor, b: torch.Tensor) -> None:
        a, b = (each.to(self._manager.device, non_blocking=True, copy=True) for each in (a, b))
        self._slots[slot] = a, b

    def add(self, logits: torch.Tensor, hidden: torch.Tensor) -> None:
        for slot, (a, b) in self._slots.items():
            if (adapter := self._manager.lora_index_to_id[slot]) in self.rows:
                low = hidden.to(a.dtype) @ a.T
                if not (own := np.equal(self.rows, adapter)).all():
                    low *= to_device(own[:, None], low.dtype, low.device)
                logits.addmm_(low.to(logits.dtype), b.T.to(logits.dtype))


class _AdaptedLogits:
    head: _Head

    def _get_logits(self, *given: Any) -> Any:
        if (logits := super()._get_logits(*given)) is not None:  # type: ignore[misc]
            self.head.add(logits, given[0])
        return logits


class _AdaptedEmbedding:
    """It is inside CUDA graphs. So it takes every slot's A, and keeps that of the token's own."""

    all_a: torch.Tensor
    all_b: torch.Tensor
    slots: torch.Tensor
    every_slot: torch.Tensor

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        base, flat = super().forward(ids), ids.reshape(-1)  # type: ignore[misc]
        own = self.slots[: flat.shape[0], None, None] == self.every_slot
        low = torch.where(own, self.all_a[flat.long()], 0).flatten(1)
        return base + (low @ self.all_b.flatten(0, 1)).view_as(base).to(base.dtype)

    def reset_lora(self, slot: int) -> None:
        self.all_a[:, slot], self.all_b[slot] = 0, 0

    def set_lora(self, slot: int, a: torch.Tensor, b: torch.Tensor) -> None:
        self.reset_lora(slot)
        a, b = (each.to(self.all_a.device, non_blocking=True) for each in (a, b))
        self.all_a[:, slot, : len(a)], self.all_b[slot, : len(a)] = a.T, b.T
        self.used = True


class Ends:
    """The head and the embedding. `names` has the model's own for them, with their sizes."""

    def __init__(self, manager: Any) -> None:
        self.head, self.names = _Head(manager), {}
        self._manager = manager
        self._embedding: Any = None
        modules = dict(manager.model.named_modules())
        tables = [
            (name, each)
            for name, each in modules.items()
            if isinstance(each, VocabParallelEmbedding)
            and each.org_vocab_size == manager.vocab_size
        ]
        for name, processor in modules.items():
            if type(processor) is LogitsProcessor and tables and not processor.logits_as_input:
                mix_in(processor, _AdaptedLogits)
                processor.head, width = self.head, tables[0][1].embedding_dim
                self.names[HEAD] = (
                    name.replace("logits_processor", "lm_head"),
                    width,
                    manager.vocab_size,
                )
                register(manager, HEAD, self.head)
                break
        if tables and not isinstance(tables[0][1], ParallelLMHead):
            self._adapt_embedding(*tables[0])

    def route(self, by_sample: Sequence[int], by_token: Sequence[int]) -> None:
        self.head.rows = by_sample
        if getattr(self._embedding, "used", False):
            ids, slots = np.array(by_token), np.full(len(by_token), -1)
            for slot, adapter in enumerate(self._manager.lora_index_to_id):
                slots[ids == (adapter or -1)] = slot
            self._embedding.slots[: len(ids)] = to_device(slots, torch.int32, self._manager.device)

    def _adapt_embedding(self, name: str, layer: Any) -> None:
        manager, config = self._manager, self._manager.lora_config
        slots, rank = config.max_loras, config.max_lora_rank
        with torch.device(manager.device):
            layer.all_a = torch.zeros(manager.vocab_size, slots, rank, dtype=config.lora_dtype)
            layer.all_b = torch.zeros(slots, rank, layer.embedding_dim, dtype=config.lora_dtype)
            layer.slots = torch.full([manager.max_num_batched_tokens], -1, dtype=torch.int32)
            layer.every_slot = torch.arange(slots, dtype=torch.int32)[:, None]
        mix_in(layer, _AdaptedEmbedding)
        register(manager, EMBEDDING, layer)
        self._embedding = layer
        self.names[EMBEDDING] = name, manager.vocab_size, layer.embedding_dim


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


def register_experts(manager: Any, layer: Any, number: int, parts: Sequence[str]) -> None:
    given: list[Any] = []
    for part in parts:
        register(manager, part_name(number, part), _ExpertPart(layer, given, part == parts[-1]))
