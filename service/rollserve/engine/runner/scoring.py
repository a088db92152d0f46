"""Scores prompts as they are prefilled.

vLLM's own prompt logprobs know neither a temperature nor an adapter on the output head.
"""

from collections.abc import Callable
from typing import Any

import torch

from rollserve.engine.messages import Ask, Scores
from rollserve.engine.runner.tools import to_device, to_host

# Their logits take 0.5 GB in float32 for the largest vocabularies.
_POSITIONS_AT_ONCE = 512

Head = Callable[[torch.Tensor, int], torch.Tensor]
"""From hidden states of the sample in a slot to their logits."""


class Scorer:
    def __init__(self, head: Head) -> None:
        self._head = head
        self._by_slot: dict[int, tuple[Ask, list[int]]] = {}
        """With the token to score after each position."""

    def add(self, slot: int, new: Any) -> None:
        ask = Ask.of(new.sampling_params)
        self._by_slot.pop(slot, None)
        # A sample that was preempted after its first token has sent its scores.
        if ask.scores is not None and len(new.prefill_token_ids) == new.prompt_len:
            last = [] if ask.score_last is None else [ask.score_last]
            self._by_slot[slot] = ask, new.prefill_token_ids[1:] + last

    def wants(self, batch: Any) -> bool:
        return not self._by_slot.keys().isdisjoint(batch.idx_mapping_np[batch.is_prefilling_np])

    def score(self, hidden: torch.Tensor, batch: Any) -> dict[str, Scores]:
        found = {}
        for row in batch.is_prefilling_np.nonzero()[0]:
            if (asked := self._by_slot.get(slot := batch.idx_mapping_np[row])) is not None:
                ask, following = asked
                start = int(batch.num_computed_prefill_tokens_np[row])
                targets = following[start : start + batch.num_scheduled_tokens[row]]
                own = hidden[batch.query_start_loc_np[row] :][: len(targets)]
                found[batch.req_ids[row]] = Scores(start, *self._score(own, slot, targets, ask))
        return found

    def _score(self, hidden: torch.Tensor, slot: int, targets: list[int], ask: Ask) -> list[Any]:
        shape = len(targets), 1 + (ask.scores or 0)
        ids = hidden.new_empty(shape, dtype=torch.int64)
        logprobs = hidden.new_empty(shape, dtype=torch.float32)
        ids[:, 0] = to_device(targets, torch.int64, hidden.device)
        for start in range(0, len(targets), _POSITIONS_AT_ONCE):
            piece = slice(start, start + _POSITIONS_AT_ONCE)
            every = self._head(hidden[piece], slot).float().div_(ask.score_temperature)
            every = every.log_softmax(1)
            if ask.scores:
                ids[piece, 1:] = every.topk(ask.scores).indices
            logprobs[piece] = every.gather(1, ids[piece])
        return [to_host(ids.int()), to_host(logprobs)]
