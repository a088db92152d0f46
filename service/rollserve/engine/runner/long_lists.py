"""Biases, allowed ids and stop ids, where a sample has more of them than vLLM has room for.

vLLM would raise in the worker, which ends the engine. Here each such list becomes a row as long as
the vocabulary, which samples with the same list share.
"""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample import logit_bias
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcRequestState

from rollserve.engine.runner.tools import to_device


class _Biases(NamedTuple):
    early: torch.Tensor
    """Until `min_tokens` are drawn."""
    late: torch.Tensor
    first_late_position: int


class LongLists(logit_bias.LogitBiasState):
    def __init__(self, config: Any, states: Any) -> None:
        super().__init__(config, LogitsProcRequestState.from_request_state(states))
        self._states = states
        self._by_slot: dict[int, _Biases] = {}
        self._rows: WeakValueDictionary[Any, torch.Tensor] = WeakValueDictionary()

    def add_request(self, slot: int, params: Any) -> bool:
        self._by_slot.pop(slot, None)
        allowed, biases = params.allowed_token_ids or (), params.logit_bias or {}
        stops = params.all_stop_token_ids if params.min_tokens else ()
        if (
            len(allowed) <= logit_bias.MAX_NUM_ALLOWED_TOKEN_IDS
            and len(biases) <= logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS
            and len(stops) <= logit_bias.MAX_NUM_STOP_TOKEN_IDS
        ):
            return bool(super().add_request(slot, params))
        super().add_request(slot, SamplingParams())
        lists = tuple(allowed), tuple(biases), tuple(biases.values())
        position = int(self._states.prompt_len.np[slot]) + params.min_tokens - 1
        self._by_slot[slot] = _Biases(
            self._row(*lists, tuple(stops)), self._row(*lists, ()), position
        )
        return True

    def apply(self, logits: torch.Tensor, context: Any) -> torch.Tensor:
        logits = super().apply(logits, context)
        if not (slots := self._by_slot.keys() & context.idx_mapping_np.tolist()):
            return logits
        rows = {id(row): row for slot in slots for row in self._by_slot[slot][:2]}
        places = {key: place for place, key in enumerate(rows, 1)}
        choices = [(0, 0, 0)] * self._states.max_num_reqs
        for slot in slots:
            early, late, position = self._by_slot[slot]
            choices[slot] = places[id(early)], places[id(late)], position
        own = to_device(choices, torch.int64, logits.device)[context.expanded_idx_mapping]
        table = torch.stack([logits.new_zeros(logits.shape[1]), *rows.values()])
        return logits.add_(table[torch.where(context.pos < own[:, 2], own[:, 0], own[:, 1])])

    def _row(self, *lists: tuple[Any, ...]) -> torch.Tensor:
        if (row := self._rows.get(lists)) is None:
            allowed, biased, biases, stops = map(list, lists)
            made = torch.full([self._states.vocab_size], -torch.inf if allowed else 0.0)
            made[allowed] = 0
            made[biased] += torch.tensor(biases)
            made[stops] = -torch.inf
            self._rows[lists] = row = to_device(made.numpy(), torch.float32, self._states.device)
        return row
