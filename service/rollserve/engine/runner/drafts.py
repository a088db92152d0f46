"""Shows the drafter each prompt and each burst's tokens, and has it guess the next ones."""

from typing import Any, NamedTuple

import numpy as np
import torch

from rollserve.core.limits import DRAFT_CONTEXT
from rollserve.engine.kernels.drafts import Drafter
from rollserve.engine.messages import Ask
from rollserve.engine.runner.tools import to_device

# A few tokens from before a burst are learned with it, since vLLM's own steps teach nothing.
_EARLIER_TOKENS = 4


class Guessing(NamedTuple):
    """For the samples of one burst."""

    drafter: Drafter
    states: Any
    slots: torch.Tensor
    scopes: torch.Tensor

    def propose(self, count: int) -> torch.Tensor:
        texts, lengths = self.states.all_token_ids.gpu, self.states.total_len.gpu
        return self.drafter.propose(texts, lengths, self.slots, self.scopes, count)

    def learn(self, count: int) -> None:
        """Each sample's last `count` tokens."""
        texts, lengths = self.states.all_token_ids.gpu, self.states.total_len.gpu
        self.drafter.learn_ends(texts, lengths, self.slots, self.scopes, count + _EARLIER_TOKENS)


class Drafts:
    def __init__(self, states: Any) -> None:
        self._states = states
        self._drafter = Drafter(states.device)
        self._scopes = np.zeros(states.max_num_reqs, np.int64)
        # The kernels would otherwise be compiled in the middle of some batch.
        zero = torch.zeros(1, dtype=torch.int64, device=states.device)
        warm_up = Guessing(self._drafter, states, zero, zero)
        warm_up.propose(1)
        warm_up.learn(1)

    def add(self, new_samples: list[Any]) -> None:
        """Learns their prompts. What the prefix cache had, the drafter has seen before."""
        tokens, scopes = [], []
        for new in new_samples:
            scope = Ask.of(new.sampling_params).scope
            self._scopes[self._states.req_id_to_index[new.req_id]] = scope
            if scope:
                first = new.num_computed_tokens - DRAFT_CONTEXT
                own = np.array([0] * -first + new.prefill_token_ids[max(0, first) :], np.int32)
                tokens.append(own)
                scopes.append(np.where(np.arange(len(own)) < DRAFT_CONTEXT, 0, scope))
        if tokens:
            self._drafter.learn(
                to_device(np.concatenate(tokens), torch.int32, self._states.device),
                to_device(np.concatenate(scopes), torch.int64, self._states.device),
            )

    def begin(self, slots: Any, slots_on_device: torch.Tensor) -> Guessing | None:
        if not (scopes := self._scopes[slots]).all():
            return None
        on_device = to_device(scopes, torch.int64, self._states.device)
        return Guessing(self._drafter, self._states, slots_on_device, on_device)
