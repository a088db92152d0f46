"""Routing replay: the experts that each token was sent to.

They are kept on the host under the token's place in the KV cache, so a prefix hit has them too.
vLLM's own store goes by block hashes, and has work to do for each sample at each step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.fused_moe import routed_experts_capturer as capturing
from vllm.v1.kv_cache_interface import FullAttentionSpec

from rollserve.engine.messages import Ask, StepReport
from rollserve.engine.runner.tools import to_host


class Routes:
    def __init__(self, runner: Any) -> None:
        specs = [group.kv_cache_spec for group in runner.kv_cache_config.kv_cache_groups]
        whole = [at for at, spec in enumerate(specs) if isinstance(spec, FullAttentionSpec)]
        if not whole or runner.vllm_config.kv_transfer_config:
            raise ValueError("routing replay needs a layer of full attention, and no KV connector")
        self._group, self._tables = whole[0], runner.block_tables
        self._capturer = capturing.RoutedExpertsCapturer(runner.max_num_tokens, runner.vllm_config)
        capturing.bind_routed_experts_capturer(runner.model, self._capturer)
        self._blocks = np.zeros(
            (runner.kv_cache_config.num_blocks, specs[self._group].block_size),
            (self._capturer.output_dtype_name, self._capturer.shape_per_token),
        )
        self._by_place = self._blocks.reshape(-1, *self._capturer.shape_per_token)
        self._asking: set[str] = set()
        """The samples whose prompt's experts are still to be sent."""
        self._copies: list[Any] = []
        self._passes: list[tuple[Any, Any, Any]] = []

    def begin_step(self, step: Any) -> None:
        self._copies += step.kv_cache_block_copies or ()
        self._asking -= step.finished_req_ids
        new = step.scheduled_new_reqs
        self._asking |= {each.req_id for each in new if Ask.of(each.sampling_params).experts}

    def note_pass(self, tokens: int, with_logits: torch.Tensor | None = None) -> None:
        """After each forward pass. Without `with_logits`, all of its tokens have some."""
        places = to_host(self._tables.slot_mappings[self._group, :tokens])
        experts = to_host(self._capturer.snapshot_routing_data(tokens))
        self._passes.append((places, experts, ... if with_logits is None else to_host(with_logits)))

    def end_step(self, batch: Any) -> Callable[[StepReport, Any], None]:
        """`batch` is that of vLLM's own step, if it took one."""
        prompts = {}
        for row in np.flatnonzero(batch.is_prefilling_np) if batch else ():
            end = batch.num_computed_tokens_np[row] + batch.num_scheduled_tokens[row]
            if (name := batch.req_ids[row]) in self._asking and end >= batch.prefill_len_np[row]:
                table = self._tables.block_tables[self._group].gpu[batch.idx_mapping_np[row]]
                prompts[name] = to_host(table), batch.prefill_len_np[row] - 1
        self._asking -= prompts.keys()
        deliver = partial(self._deliver, self._copies, self._passes, prompts)
        self._copies, self._passes = [], []
        return deliver

    def _deliver(
        self, copies: Any, passes: Any, prompts: Any, report: StepReport, order: Any
    ) -> None:
        """Once the device has done the step, and so in the order of the steps."""
        if copies:
            sources, targets = np.array(copies).T
            self._blocks[targets] = self._blocks[sources]
        for places, experts, _ in passes:
            self._by_place[places] = experts
        report.experts = np.concatenate([own[rows] for _, own, rows in passes])[order]
        for name, (table, count) in prompts.items():
            blocks, offsets = np.divmod(np.arange(count), self._blocks.shape[1])
            report.prompt_experts[name] = self._blocks[table[blocks], offsets]
