"""Adapters on the output head and the embedding.

vLLM has layers for those in some families only, and its head knows only the sampled positions. It
fills slots by calling `set_lora` on each of its manager's modules, and these stand among them.
"""

from typing import Any

import numpy as np
import torch
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from rollserve.core.model import OWN_LAYERS
from rollserve.engine.runner.tools import replace_modules, to_device

HEAD, EMBEDDING = f"{OWN_LAYERS}head", f"{OWN_LAYERS}embedding"


class _Head(LogitsProcessor):
    """It runs outside CUDA graphs, so it costs nothing unless an adapter has it."""

    def __init__(self, stock: Any, manager: Any) -> None:
        sizes = stock.vocab_size, stock.org_vocab_size
        super().__init__(*sizes, scale=stock.scale, soft_cap=stock.soft_cap)
        self.adapters: Any = ()
        """That of each row of the next logits, or one for all."""
        self._manager = manager
        self._slots: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def reset_lora(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def set_lora(self, slot: int, a: torch.Tensor, b: torch.Tensor) -> None:
        a, b = (each.to(self._manager.device, non_blocking=True, copy=True) for each in (a, b))
        self._slots[slot] = a, b

    def _get_logits(self, hidden: torch.Tensor, *rest: Any) -> Any:
        if (logits := super()._get_logits(hidden, *rest)) is None:
            return None
        for slot, (a, b) in self._slots.items():
            if (adapter := self._manager.lora_index_to_id[slot]) in self.adapters:
                low = hidden.to(a.dtype) @ a.T
                if not (own := np.equal(self.adapters, adapter)).all():
                    low *= to_device(own[:, None], low.dtype, low.device)
                logits.addmm_(low.to(logits.dtype), b.T.to(logits.dtype))
        return logits


class _Embedding(BaseLayerWithLoRA):
    """It is inside CUDA graphs. So it takes every slot's A, and keeps that of the token's own."""

    def __init__(self, base_layer: Any, manager: Any) -> None:
        super().__init__()
        config, self.base_layer, self.slots = manager.lora_config, base_layer, manager.token_slots
        count, rank, dtype = config.max_loras, config.max_lora_rank, config.lora_dtype
        with torch.device(manager.device):
            self.all_a = torch.zeros(manager.vocab_size, count, rank, dtype=dtype)
            self.all_b = torch.zeros(count, rank, base_layer.embedding_dim, dtype=dtype)
            self.every_slot = torch.arange(count, dtype=torch.int32)[:, None]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        base, flat = self.base_layer(ids), ids.reshape(-1)
        own = self.slots[: flat.shape[0], None, None] == self.every_slot
        low = torch.where(own, self.all_a[flat.long()], 0).flatten(1)
        return base + (low @ self.all_b.flatten(0, 1)).view_as(base).to(base.dtype)

    def reset_lora(self, slot: int) -> None:
        self.all_a[:, slot], self.all_b[slot] = 0, 0

    def set_lora(self, slot: int, a: torch.Tensor, b: torch.Tensor) -> None:
        self.reset_lora(slot)
        a, b = (each.to(self.all_a.device, non_blocking=True) for each in (a, b))
        self.all_a[:, slot, : len(a)], self.all_b[slot, : len(a)] = a.T, b.T


class Ends:
    def __init__(self, manager: Any) -> None:
        self.names: dict[str, tuple[str, int, int]] = {}
        """The model's own name for each, with its inputs and outputs."""
        self._head: _Head | None = None
        modules, vocab, ours = dict(manager.model.named_modules()), manager.vocab_size, {}
        tables = [
            (name, each)
            for name, each in modules.items()
            if isinstance(each, VocabParallelEmbedding) and each.org_vocab_size == vocab
        ]
        if not tables:
            return
        name, table = tables[0]
        if not isinstance(table, ParallelLMHead):
            ours[table] = manager.register(EMBEDDING, _Embedding(table, manager))
            self.names[EMBEDDING] = name, vocab, table.embedding_dim
        for name, stock in modules.items():
            if type(stock) is LogitsProcessor and not stock.logits_as_input:
                ours[stock] = self._head = manager.register(HEAD, _Head(stock, manager))
                own_name = name.replace("logits_processor", "lm_head")
                self.names[HEAD] = own_name, table.embedding_dim, vocab
                break
        replace_modules(manager.model, ours)

    def route_logits(self, adapters: Any) -> None:
        """Takes the adapter of each row of the next logits, or one for all."""
        if self._head is not None:
            self._head.adapters = adapters
