"""Runs a burst: several decode steps, none of which waits for the host.

Each step reads where its samples are from the state that vLLM keeps on the device, and updates that
state as vLLM's own steps do. It fills vLLM's input buffers, so vLLM's CUDA graphs serve. To the
model a draft is one more sample, with its sample's KV blocks. It counts only if it is the very
token that was drawn before it, so drafts change no sample.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer

from rollserve.engine.messages import StepPlan
from rollserve.engine.runner.sampler import Layout
from rollserve.engine.runner.tools import to_device, to_host

# These back ends read each sample's length on the device, and have run in bursts.
_ATTENTION = {"CPU_ATTN", "FLASH_ATTN", "TRITON_ATTN", "FLASH_ATTN_MLA"}
_RECURRENT = {"GDN_ATTN", "MAMBA2_ATTN", "SHORT_CONV_ATTN"}
_CACHES = {"FullAttentionSpec", "SlidingWindowSpec", "MLAAttentionSpec", "MambaSpec"}


def covers(runner: Any) -> bool:
    """Whether this model and these settings can do without the host from one step to the next."""
    config = runner.vllm_config
    groups = [group for groups in runner.attn_groups for group in groups]
    return all(
        group.backend.get_name() in _ATTENTION | _RECURRENT
        and type(group.kv_cache_spec).__name__ in _CACHES
        for group in groups
    ) and not (
        config.speculative_config
        or config.kv_transfer_config
        or config.model_config.logits_processors
        or config.parallel_config.enable_eplb
        or config.cache_config.use_replayssm
        or runner.use_dcp
    )


class Burst:
    def __init__(self, runner: Any, plan: StepPlan, layout: Layout) -> None:
        """Sets up what holds for all of its steps."""
        self._runner, self._steps, self._width = runner, plan.steps, 1 + plan.drafts
        states, names, width = runner.req_states, list(plan.ends), self._width
        slots = np.array([states.req_id_to_index[name] for name in names])
        ends = np.fromiter(plan.ends.values(), np.int32)
        self._count = count = len(names) * width
        adapters = len(runner.lora_state.get_activate_loras(names))
        self._graph = runner.cudagraph_manager.dispatch(count, count, 1, adapters, max_query_len=1)

        self._by_row = self._describe_rows(names, slots, ends, adapters)
        self._by_row.num_computed_tokens_np = (ends - plan.steps * width).repeat(width)
        self._tables = runner.block_tables.gather_block_tables(
            self._by_row.idx_mapping, self._by_row.num_reqs_after_padding
        )
        starts = torch.arange(0, count + 1, width, dtype=torch.int32, device=runner.device)
        self._by_sample = replace(
            self._by_row,
            idx_mapping=to_device(slots, torch.int64, runner.device),
            idx_mapping_np=slots,
            query_start_loc=starts,
            expanded_local_pos=to_device(np.arange(count) % width, torch.int32, runner.device),
        )
        self._rows = runner.sampler.rows(slots, width, layout)
        self._guessing = runner.drafts and runner.drafts.begin(slots, self._by_sample.idx_mapping)
        self._ones = starts.new_ones(len(names))
        self._zeros = starts.new_zeros(len(names))
        # The shortest that each sample can be, as the burst begins.
        lengths = ends - plan.steps * width + 1 - plan.pending_drafts
        runner.pages.plan(slots.repeat(width), lengths.repeat(width))
        if runner.lora_config:
            runner.route_adapters(names, slots, width)

    def run(self) -> tuple[Any, Any, Any]:
        """The `ids`, `logprobs` and `right` of a `BurstResult`."""
        ids, logprobs, right = zip(*(self._step() for _ in range(self._steps)), strict=True)
        if self._guessing:
            self._guessing.learn(self._steps * self._width)
        shape = self._steps, len(self._ones), self._width, -1
        return (
            to_host(torch.stack(ids).view(shape)),
            to_host(torch.stack(logprobs).view(shape)),
            to_host(torch.stack(right).flatten(1).int()) if self._guessing else None,
        )

    def _describe_rows(self, names: list[str], slots: Any, ends: Any, adapters: int) -> Any:
        """vLLM's batch, in which each token and each draft is a sample with one input."""
        runner, states, width = self._runner, self._runner.req_states, self._width
        states.num_computed_tokens_np[slots] = ends - 1  # Attention takes it for an upper bound.
        states.num_computed_prefill_tokens[slots] = states.prefill_len.np[slots]
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens = dict.fromkeys(names, 1)
        step.total_num_scheduled_tokens = len(names)
        rows, _ = runner.gather_batch_req_state(step, False)
        if width > 1:
            arrays = {
                name: each for name, each in rows._asdict().items() if hasattr(each, "repeat")
            }
            rows = rows._replace(
                req_ids=[name for name in names for _ in range(width)],
                num_tokens=self._count,
                **{name: each.repeat(width) for name, each in arrays.items()},
            )
        return runner.prepare_inputs(step, rows, self._graph, adapters)

    def _step(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        runner, batch, width, count = self._runner, self._by_sample, self._width, self._count
        states, slots = runner.req_states, batch.idx_mapping
        inputs, positions = batch.input_ids[:count], batch.positions[:count]
        inputs.view(-1, width)[:, :1] = states.last_sampled_tokens[slots]
        # Without drafts one guess is still made, to see whether they would pay.
        guesses = self._guessing.propose(max(1, width - 1)) if self._guessing else None
        if width > 1:
            inputs.view(-1, width)[:, 1:] = guesses
        computed = states.num_computed_tokens.gpu[batch.expanded_idx_mapping]
        torch.add(computed, batch.expanded_local_pos, out=positions)
        torch.add(positions, 1, out=batch.seq_lens[:count])

        logits = runner.model.compute_logits(self._forward()[:count])
        if runner.routes is not None:
            runner.routes.note_pass(count)
        if self._rows.edits:
            logits = runner.sampler.edit(logits, batch, inputs, positions)
        ids, logprobs = runner.sampler.draw(logits, self._rows, positions)

        drawn, right = ids[:, 0].reshape(-1, width).contiguous(), None
        gained, failed = self._ones, self._zeros
        if guesses is not None:
            right = drawn[:, : guesses.shape[1]] == guesses
            if width > 1:
                right = right.cumprod(1).sum(1, dtype=torch.int32)
                gained, failed = right + 1, width - 1 - right
        runner.postprocess_sampled(slots, drawn, gained, failed, batch.query_start_loc)
        self._by_row.num_computed_tokens_np += width
        return ids, logprobs, right

    def _forward(self) -> torch.Tensor:
        runner, batch, graph = self._runner, self._by_row, self._graph
        model_state, states, cache = runner.model_state, runner.req_states, runner.kv_cache_config
        kv_slots = runner.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, graph.num_tokens
        )
        model_state.preprocess_state(batch, self._tables, cache, states.num_computed_tokens.gpu)
        attention = model_state.prepare_attn(
            batch, graph.cg_mode, self._tables, kv_slots, runner.attn_groups, cache
        )
        given = {"input_ids": batch.input_ids, "positions": batch.positions}
        given |= {"inputs_embeds": None, "intermediate_tensors": None}
        if runner.uses_inputs_embeds:
            given["inputs_embeds"] = model_state.prepare_inputs_embeds({}, batch, states)
            if not requires_raw_input_tokens(runner.model):
                given["input_ids"] = None
        given |= model_state.prepare_inputs(self._by_sample, states)
        if graph.cg_mode == CUDAGraphMode.FULL:
            return runner.cudagraph_manager.run_fullgraph(graph)
        with set_forward_context(
            attention,
            runner.vllm_config,
            num_tokens=graph.num_tokens,
            cudagraph_runtime_mode=graph.cg_mode,
            batch_descriptor=BatchDescriptor(
                num_tokens=graph.num_tokens,
                has_lora=runner.lora_config is not None,
                num_active_loras=graph.num_active_loras,
            ),
            slot_mapping=build_slot_mappings_by_layer(kv_slots, cache),
            is_padding=batch.is_padding,
        ):
            if graph.cg_mode == CUDAGraphMode.PIECEWISE:
                return runner.cudagraph_manager.run_pw_graph(runner.model, given)
            return runner.model(**given)
