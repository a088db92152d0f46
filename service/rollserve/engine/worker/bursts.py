"""Runs a burst: several decode steps, none of which waits for the host.

It fills the buffers of vLLM's runner from the device, so vLLM's own CUDA graphs serve. Each draft
looks to them like one more sample, with its sample's pages.
"""

import itertools
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    AsyncModelRunnerOutput,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from rollserve.core.limits import DRAFT_CONTEXT
from rollserve.engine.kernels.drafts import Drafter
from rollserve.engine.kernels.sequences import Sequences
from rollserve.engine.scheduler.bursts import Burst
from rollserve.engine.translate import SCOPE_ARGUMENT
from rollserve.engine.worker.tools import to_device

# These read the lengths on the device, and write all of a step's keys before they read any.
_BACK_ENDS = {"FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN"}


def covers(runner: Any) -> bool:
    """Windows and recurrent state cannot take a draft back, and the rest need the host."""
    specs = [type(each.kv_cache_spec) for each in runner.kv_cache_config.kv_cache_groups]
    config = runner.vllm_config
    return (
        specs == [FullAttentionSpec]
        and {each.backend.get_name() for each in runner.attn_groups[0]} <= _BACK_ENDS
        and not (runner.supports_mm_inputs or runner.uses_mrope or runner.uses_xdrope_dim)
        and not (config.kv_transfer_config or config.parallel_config.enable_eplb)
        and not (runner.enable_prompt_embeds or config.model_config.enable_return_routed_experts)
    )


class BurstRunner:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._drafter = Drafter(runner.device)
        self._names: list[str] = []
        """The rows of `_sequences`, during a series."""
        self._ended = _mark()

    @torch.inference_mode()
    def warm_up(self) -> None:
        """The kernels would otherwise be compiled in the middle of some batch."""
        one = torch.ones(1, dtype=torch.int32, device=self._runner.device)
        self._sequences = Sequences(one.repeat(1, DRAFT_CONTEXT), one, one.long() - 1)
        self._sequences.begin(1, 0, one)
        self._feed()
        self._sequences.accept(one)
        self._sequences.teach(self._drafter)

    @torch.inference_mode()
    def run(self, step: Any, burst: Burst) -> Any:
        runner = self._runner
        if not burst.steps:
            self._hand_back(burst.tokens)
            return EMPTY_MODEL_RUNNER_OUTPUT
        with runner.synchronize_input_prep():
            runner._update_states(step)
            self._follow_batch(burst)
            count, width = len(self._names) * (1 + burst.drafts), 1 + burst.drafts
            context = self._prepare(burst, count, width)
            self._feed()
            attention = self._describe_attention(context, count, width)
        padded, steps, began = context["num_tokens"], [], _mark()
        while True:
            with set_forward_context(attention, runner.vllm_config, **context):
                hidden = runner._model_forward(
                    runner.input_ids.gpu[:padded], runner.positions[:padded]
                )
            logits = runner.model.compute_logits(hidden[:count])
            ids, logprobs = runner.one_pass.draw(logits, width)
            steps.append((ids, logprobs, self._sequences.accept(ids)))
            if len(steps) == burst.steps:
                break
            self._feed()
            if not runner.attends_alone:
                attention = self._describe_attention(context, count, width)
        self._sequences.teach(self._drafter)
        by_step = [torch.stack(each) for each in zip(*steps, strict=True)]
        output = _Output(self._names, by_step, began if burst.tokens else self._ended, began)
        self._ended = output.ended
        return output if runner.use_async_scheduling else output.get_output()

    def _feed(self) -> None:
        runner, table = self._runner, self._runner.input_batch.block_table[0]
        inputs = runner.input_ids.gpu, runner.positions, runner.seq_lens, table.slot_mapping.gpu
        self._sequences.draft(self._drafter)
        self._sequences.feed(table.block_table.gpu, table.block_size, inputs)

    def _follow_batch(self, burst: Burst) -> None:
        batch, device = self._runner.input_batch, self._runner.device
        if burst.tokens:
            self._begin_series([burst.tokens[name] for name in batch.req_ids])
        elif batch.req_ids != self._names:
            rows = {name: row for row, name in enumerate(self._names)}
            kept = [rows[name] for name in batch.req_ids]
            self._sequences.keep(to_device(kept, torch.int64, device))
        self._names = batch.req_ids.copy()

    def _begin_series(self, unseen: list[list[int]]) -> None:
        batch, device, size = self._runner.input_batch, self._runner.device, DRAFT_CONTEXT
        params = [self._runner.requests[name].sampling_params for name in batch.req_ids]
        scopes = np.array([each.extra_args[SCOPE_ARGUMENT] for each in params], np.int64)
        rows = [np.array([0] * (size - len(each)) + each, np.int32) for each in unseen]
        sizes = np.array(list(map(len, rows)))
        marks = scopes.repeat(sizes)
        marks[(sizes.cumsum() - sizes)[:, None] + np.arange(size)] = 0
        tokens = to_device(np.concatenate(rows), torch.int32, device)
        self._drafter.learn(tokens, to_device(marks, torch.int64, device))
        self._sequences = Sequences(
            to_device(np.stack([each[-size:] for each in rows]), torch.int32, device),
            to_device(batch.num_computed_tokens_cpu[: len(rows)], torch.int32, device),
            to_device(scopes, torch.int64, device),
        )
        batch.prev_sampled_token_ids = batch.prev_req_id_to_index = None
        batch.sampled_token_ids_cpu = None

    def _prepare(self, burst: Burst, count: int, width: int) -> dict[str, Any]:
        """Sets what holds for all the steps, and returns it for vLLM's forward context."""
        runner, batch, rows = self._runner, self._runner.input_batch, len(self._names)
        limits = np.array([burst.limits[name] for name in self._names], np.int32)
        self._sequences.begin(
            burst.steps, burst.drafts, to_device(limits, torch.int32, runner.device)
        )
        runner.optimistic_seq_lens_cpu.numpy()[:count] = limits.repeat(width)
        starts, table = runner.query_start_loc, batch.block_table[0].block_table
        starts.np[:] = np.arange(len(starts.np)).clip(max=count)
        starts.copy_to_gpu()
        table.gpu[:count] = table.copy_to_gpu(rows).repeat_interleave(width, 0)
        if runner.lora_config:
            runner.set_active_loras(batch, np.full(rows, width), np.full(rows, width))
        mode, graph, *_ = runner._determine_batch_execution_and_padding(
            count, count, np.ones(count, np.int32), 1, use_cascade_attn=False
        )
        padded = graph.num_tokens
        runner.seq_lens[count:], runner.positions[count:padded] = 0, 0
        return {
            "num_tokens": padded,
            "cudagraph_runtime_mode": mode,
            "batch_descriptor": graph,
            "slot_mapping": runner._get_slot_mappings(padded, padded, count)[1],
        }

    def _describe_attention(self, context: dict[str, Any], count: int, width: int) -> Any:
        runner, padded = self._runner, context["num_tokens"]
        in_graph = context["cudagraph_runtime_mode"] == CUDAGraphMode.FULL
        built, _ = GPUModelRunner._build_attention_metadata(
            runner,
            num_tokens=count,
            num_reqs=count,
            max_query_len=1,
            num_tokens_padded=padded if in_graph else None,
            num_reqs_padded=padded if in_graph else None,
            slot_mappings={0: next(iter(context["slot_mapping"].values()))},
        )
        # The samples may be longer by now, which a plan allows.
        known = runner.input_batch.num_computed_tokens_cpu[: len(self._names)] + 1
        runner.share_pages(built, known, width)
        return built

    def _hand_back(self, drawn: dict[str, list[int]]) -> None:
        """Of a running sample's tokens, vLLM's next step reads only the last from its table."""
        batch = self._runner.input_batch
        for name, tokens in drawn.items():
            self._runner.requests[name].output_token_ids += tokens
            batch.num_tokens_no_spec[row := batch.req_id_to_index[name]] += len(tokens)
            batch.token_ids_cpu[row, batch.num_tokens_no_spec[row] - 1] = tokens[-1]


def _mark() -> torch.cuda.Event:
    """Waiting for it must leave the core to the thread that schedules."""
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record()
    return event


class _Output(AsyncModelRunnerOutput):
    def __init__(self, names: list[str], by_step: list[torch.Tensor], *marks: Any) -> None:
        """The marks are where the GPU ran out of work, and where it began the steps."""
        self._names = names
        self._arrays = [each.to("cpu", non_blocking=True) for each in by_step]
        self.ended = _mark()
        self._marks = [*marks, self.ended]

    def get_output(self) -> ModelRunnerOutput:
        self.ended.synchronize()
        ids, logprobs, outcomes = (each.numpy() for each in self._arrays)
        gained, right = outcomes.transpose(2, 1, 0)
        rows, steps = gained.shape
        kept = np.arange(width := ids.shape[1] // rows) < gained[:, :, None]
        ids, logprobs = (
            each.reshape(steps, rows, width, -1).swapaxes(0, 1)[kept] for each in (ids, logprobs)
        )
        tokens, firsts = ids[:, 0].tolist(), [0, *gained.sum(1).cumsum().tolist()]
        output = ModelRunnerOutput(
            self._names,
            {name: row for row, name in enumerate(self._names)},
            [tokens[start:end] for start, end in itertools.pairwise(firsts)],
            LogprobsLists(ids, logprobs, ids[:, 0], firsts),  # Nothing reads the ranks.
        )
        output.rollserve_right = np.bincount(right[gained > 0], minlength=max(2, width)).tolist()
        output.rollserve_seconds = [
            first.elapsed_time(then) / 1000 for first, then in itertools.pairwise(self._marks)
        ]
        return output
