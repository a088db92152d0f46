"""Draws tokens with their logprobs. vLLM's own processors first apply biases and penalties."""

from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from rollserve.core import limits
from rollserve.engine.kernels import sampling, truncation
from rollserve.engine.messages import Ask
from rollserve.engine.runner.masks import Masks
from rollserve.engine.runner.tools import to_device

# vLLM's biases, penalties and bad words come before any processors of the user's.
_BUILT_IN_PROCESSORS = 3


class Layout(NamedTuple):
    """The columns of a step's logprobs, after that of the token itself."""

    likeliest: int
    untruncated: bool


class Rows(NamedTuple):
    """How each row of logits is sampled."""

    settings: torch.Tensor
    seeds: torch.Tensor
    truncates: bool
    edits: bool
    masked: Any
    """The rows that ask for their sampling mask."""
    forced: torch.Tensor | None
    """In the self-check, the token that each row takes, by its position modulo their number."""
    layout: Layout


class Sampler(sampler.Sampler):
    def __init__(self, runner: Any, uses_kernels: bool) -> None:
        self._device, self._uses_kernels = runner.device, uses_kernels
        self._custom = runner.sampler.logits_processors[_BUILT_IN_PROCESSORS:]
        runner.sampler = None  # Its counts for penalties are too large to have twice.
        super().__init__(
            runner.vllm_config,
            runner.max_num_reqs,
            runner.vocab_size,
            runner.device,
            runner.req_states,
            custom_logits_processors=self._custom,
        )
        self._edits, self._masks, self._untruncated = np.zeros((3, runner.max_num_reqs), bool)
        self._forced: dict[int, Any] = {}
        self.masks = Masks()
        """The runner puts new ones here for each step."""
        if uses_kernels:
            self._compile_kernels(runner.vocab_size, runner.dtype)

    def add_request(self, slot: int, params: Any) -> None:
        super().add_request(slot, params)
        ask = Ask.of(params)
        self._masks[slot], self._untruncated[slot] = ask.masks, ask.untruncated
        self._forced.pop(slot, None)
        if ask.forced:
            self._forced[slot] = np.roll(ask.forced, self.req_states.prompt_len.np[slot] - 1)
        self._edits[slot] = bool(
            self._custom
            or self.penalties_state.use_penalty[slot]
            or params.min_tokens
            or params.logit_bias
            or params.allowed_token_ids
            or params.thinking_token_budget is not None
        )

    def __call__(self, logits: torch.Tensor, batch: Any) -> SamplerOutput:
        slots, last = batch.idx_mapping_np, batch.logits_indices
        rows, positions = self.rows(slots, 1, self.layout(slots)), batch.positions[last]
        if rows.edits:
            logits = self.edit(logits, batch, batch.input_ids[last], positions)
        ids, logprobs = self.draw(logits, rows, positions)
        counts = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self.req_states.prefill_len.gpu,
        )
        tokens = ids[:, :1].long()
        # Nothing reads the ranks, so the tokens stand in for them.
        return SamplerOutput(tokens, LogprobsTensors(ids, logprobs, tokens[:, 0]), None, *counts)

    def layout(self, slots: Any) -> Layout:
        likeliest = max(0, self.sampling_states.max_num_logprobs(slots))
        return Layout(likeliest, bool(self._untruncated[slots].any()))

    def rows(self, slots: Any, width: int, layout: Layout) -> Rows:
        """For `width` rows of logits from each of these samples."""
        states, each = self.sampling_states, slots.repeat(width)
        top_k = states.top_k.np[each] % states.vocab_size
        columns = states.temperature.np[each], states.min_p.np[each], top_k, states.top_p.np[each]
        settings, masked = np.stack(columns, 1), np.flatnonzero(self._masks[each])
        forced = [self._forced[slot] for slot in each] if slots[0] in self._forced else None
        return Rows(
            to_device(settings, torch.float32, self._device),
            to_device(states.seeds.np[each], torch.int64, self._device),
            bool((settings[:, 1:] != (0, 0, 1)).any() or len(masked)),
            bool(self._edits[slots].any()),
            masked,
            to_device(np.array(forced), torch.int64, self._device) if forced else None,
            layout,
        )

    def edit(
        self, logits: torch.Tensor, batch: Any, inputs: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """`inputs` and `positions` are those of the token before each row of logits."""
        context = LogitsContext(
            expanded_idx_mapping=batch.expanded_idx_mapping,
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=batch.expanded_local_pos,
            input_ids=inputs,
            pos=positions,
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )
        logits = logits.float()
        for processor in self.logits_processors:
            logits = processor.apply(logits, context)
        self.thinking_budget_state.apply(logits, context)
        return logits

    def draw(
        self, logits: torch.Tensor, rows: Rows, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids and logprobs, as `rows.layout` has them."""
        given, cuts = (logits, rows.settings, rows.seeds, positions), None
        if self._uses_kernels:
            cuts = truncation.find_cuts(logits, rows.settings) if rows.truncates else None
            ids, logprobs = sampling.sample(*given, cuts, rows.layout.likeliest)
        else:
            ids, logprobs = sampling.reference(*given, rows.truncates, rows.layout.likeliest)
        if rows.forced is not None:
            ids = rows.forced.gather(1, positions[:, None] % rows.forced.shape[1])
            ids, logprobs = ids.int(), logits.float().log_softmax(1).gather(1, ids)
        if len(rows.masked):
            self.masks.add(rows.masked, *self._list_kept(logits, rows, cuts))
        self.masks.rows += len(logits)
        if rows.layout.untruncated:
            temperatures = rows.settings[:, :1]
            scaled = logits / temperatures.where(temperatures > 0, 1)
            own = scaled.gather(1, ids[:, :1].long()) - scaled.logsumexp(1, keepdim=True)
            logprobs = torch.cat([logprobs, own], 1)
        return ids, logprobs

    def _list_kept(self, logits: torch.Tensor, rows: Rows, cuts: Any) -> tuple[Any, Any]:
        chosen, most = to_device(rows.masked, torch.int64, self._device), limits.MASK_IDS
        if self._uses_kernels:
            return truncation.list_kept(logits, cuts, chosen, most)
        kept = truncation.reference(logits[chosen], rows.settings[chosen]) > -torch.inf
        return kept.argsort(descending=True, stable=True)[:, :most].int(), kept.sum(1)

    def _compile_kernels(self, vocab: int, dtype: torch.dtype) -> None:
        """Each form would otherwise be compiled in the middle of some batch."""
        settings = torch.tensor([[1.0, 0, 0, 1]], device=self._device)
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        for kind in (dtype, torch.float32):
            logits = torch.zeros(1, vocab, dtype=kind, device=self._device)
            for cuts in (None, truncation.find_cuts(logits, settings)):
                sampling.sample(logits, settings, zero, zero, cuts)
