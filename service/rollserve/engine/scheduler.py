"""Runs in the engine core, and lets tokens and logprobs leave it in chunks.

Stock vLLM slices and serializes three arrays for every sequence at every step. At rollout batch
sizes that keeps the GPU waiting for the host.
"""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

CHUNK_TOKENS_ARGUMENT = "rollserve_chunk_tokens"
CHUNK_TOKENS = 32
_CHUNK_SECONDS = 0.5


@dataclass(slots=True)
class _Held:
    """One request's unsent output. Each position has `width` ids and logprobs."""

    client: int
    width: int
    limit: int
    tokens: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)

    def empty_into(self, output: EngineCoreOutput) -> EngineCoreOutput:
        output.new_token_ids = self.tokens
        if self.ranks:
            output.new_logprobs = LogprobsLists(
                np.array(self.ids, np.int32).reshape(-1, self.width),
                np.array(self.logprobs, np.float32).reshape(-1, self.width),
                np.array(self.ranks, np.int32),
            )
        self.tokens, self.ids, self.logprobs, self.ranks = [], [], [], []
        return output


class _StepLogprobs:
    """A step's arrays as flat lists: converted once, and then cheap to index."""

    def __init__(self, arrays: LogprobsLists, indices: dict[str, int]) -> None:
        self._indices = indices
        self._first_rows = arrays.cu_num_generated_tokens
        self._width = arrays.logprobs.shape[1]
        self._ids = arrays.logprob_token_ids.ravel().tolist()
        self._logprobs = arrays.logprobs.ravel().tolist()
        self._ranks = arrays.sampled_token_ranks.tolist()

    def copy_to(self, held: _Held, request_id: str, count: int) -> None:
        index = self._indices[request_id]
        first = index if self._first_rows is None else self._first_rows[index]
        for row in range(first, first + count):
            start = row * self._width
            held.ids += self._ids[start : start + held.width]
            held.logprobs += self._logprobs[start : start + held.width]
            held.ranks.append(self._ranks[row])


class Chunker:
    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._flushed_at = time.monotonic()
        self._fresh: set[str] = set()

    def open(self, request: Any) -> None:
        """Every request of ours asks for logprobs."""
        params = request.sampling_params
        limit = (params.extra_args or {}).get(CHUNK_TOKENS_ARGUMENT, CHUNK_TOKENS)
        self._held[request.request_id] = _Held(request.client_index, params.logprobs + 1, limit)
        self._fresh.add(request.request_id)

    def close(self, request_id: str) -> None:
        self._held.pop(request_id, None)
        self._fresh.discard(request_id)

    def regroup(self, step: dict[int, EngineCoreOutputs], model_output: Any) -> None:
        """Leaves in a step's outputs only what is due, with the logprobs that belong to it."""
        arrays = model_output.logprobs
        logprobs = _StepLogprobs(arrays, model_output.req_id_to_index) if arrays else None
        for outputs in step.values():
            outputs.outputs = list(self._due(outputs.outputs, logprobs))
        if time.monotonic() - self._flushed_at > _CHUNK_SECONDS:
            self._flush(step)
        for client, outputs in list(step.items()):
            if not (outputs.outputs or outputs.scheduler_stats or outputs.finished_requests):
                del step[client]

    def _due(
        self, outputs: list[EngineCoreOutput], logprobs: _StepLogprobs | None
    ) -> Iterator[EngineCoreOutput]:
        for output in outputs:
            request_id = output.request_id
            held = self._held.get(request_id)
            if held is None:
                yield output
                continue
            held.tokens += output.new_token_ids
            if logprobs is not None and output.new_token_ids:
                logprobs.copy_to(held, request_id, len(output.new_token_ids))
            if output.finish_reason is not None:
                self.close(request_id)
            elif request_id in self._fresh:
                # The first output carries the prompt's logprobs and the prefill's statistics.
                self._fresh.remove(request_id)
            elif len(held.tokens) < held.limit and not output.events:
                continue
            yield held.empty_into(output)

    def _flush(self, step: dict[int, EngineCoreOutputs]) -> None:
        self._flushed_at = time.monotonic()
        for request_id, held in self._held.items():
            if held.tokens:
                outputs = step.setdefault(held.client, EngineCoreOutputs())
                outputs.outputs.append(held.empty_into(EngineCoreOutput(request_id, [])))


class ChunkingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._chunker = Chunker()
        self._stats_at = 0.0

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        self._chunker.open(request)

    def finish_requests(self, *args: Any, **kwargs: Any) -> Any:
        finished = super().finish_requests(*args, **kwargs)
        for request_id, _ in finished:
            self._chunker.close(request_id)
        return finished

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        """Statistics would be a message at every step. Counts add up until they are read."""
        now = time.monotonic()
        if now - self._stats_at < _CHUNK_SECONDS and self.running and not any(args):
            return None
        self._stats_at = now
        return super().make_stats(*args, **kwargs)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        without_logprobs = copy.copy(model_runner_output)
        without_logprobs.logprobs = None
        step = super().update_from_output(scheduler_output, without_logprobs)
        self._chunker.regroup(step, model_runner_output)
        return step


class AsyncChunkingScheduler(ChunkingScheduler, AsyncScheduler):
    pass
