"""Holds each sequence's tokens and logprobs in the engine core, and lets them leave in chunks.

Stock vLLM slices and serializes three arrays for every sequence at every step.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import RequestStatus

from rollserve.engine.compat import COUNTS_TOKENS_IN_FLIGHT
from rollserve.engine.translate import CHUNK_TOKENS_ARGUMENT

CHUNK_TOKENS = 32
CHUNK_SECONDS = 0.5

_RUNNING = RequestStatus.RUNNING


@dataclass(slots=True)
class _Held:
    """One request's unsent output. Each position has `width` ids and logprobs."""

    request: Any
    width: int
    limit: int
    stops: frozenset[int]
    started: bool = False
    quiet_tokens: int = 0
    """For this many tokens, nothing but a stop token can end the request or its chunk."""
    tokens: list[int] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def empty_into(self, output: EngineCoreOutput) -> EngineCoreOutput:
        output.new_token_ids = self.tokens
        if self.ids:
            output.new_logprobs = LogprobsLists(
                np.array(self.ids, np.int32).reshape(-1, self.width),
                np.array(self.logprobs, np.float32).reshape(-1, self.width),
                np.zeros(len(self.tokens), np.int32),  # Nothing reads the ranks.
            )
        self.tokens, self.ids, self.logprobs = [], [], []
        return output


class _StepLogprobs:
    """A step's arrays as flat lists: converted once, and then cheap to index."""

    def __init__(self, arrays: LogprobsLists, indices: dict[str, int]) -> None:
        self.indices = indices
        self.first_rows = arrays.cu_num_generated_tokens
        self.width = arrays.logprobs.shape[1]
        self.ids = arrays.logprob_token_ids.ravel().tolist()
        self.logprobs = arrays.logprobs.ravel().tolist()

    def copy_to(self, held: _Held, row: int, count: int) -> None:
        first = (row if self.first_rows is None else self.first_rows[row]) * self.width
        size = held.width if held.width < self.width else count * self.width
        for start in range(first, first + count * self.width, max(size, self.width)):
            held.ids += self.ids[start : start + size]
            held.logprobs += self.logprobs[start : start + size]


class Chunker:
    def __init__(self, takes_steps: bool, max_model_len: int, asynchronous: bool) -> None:
        """With `takes_steps`, it deals with a request's quiet steps in place of the scheduler."""
        self._takes_steps = takes_steps
        self._max_model_len = max_model_len
        self._placeholders = int(asynchronous)
        self._held: dict[str, _Held] = {}
        self._step: _StepLogprobs | None = None
        self._flushed_at = time.monotonic()

    def open(self, request: Any) -> None:
        """Every request of ours asks for logprobs."""
        params = request.sampling_params
        limit = (params.extra_args or {}).get(CHUNK_TOKENS_ARGUMENT, CHUNK_TOKENS)
        stops = frozenset(params.all_stop_token_ids)
        self._held[request.request_id] = _Held(request, params.logprobs + 1, limit, stops)

    def drop_finished(self) -> None:
        self._held = {
            request_id: held
            for request_id, held in self._held.items()
            if not held.request.is_finished()
        }

    def begin_step(self, scheduled: dict[str, int], model_output: Any) -> dict[str, int]:
        """Takes the tokens of requests whose step was quiet. Returns the others."""
        arrays = model_output.logprobs
        self._step = step = _StepLogprobs(arrays, model_output.req_id_to_index) if arrays else None
        if step is None or model_output.prompt_logprobs_dict:
            return scheduled
        rest, sampled = {}, model_output.sampled_token_ids
        for request_id, count in scheduled.items():
            held = self._held.get(request_id)
            if held is None or count != 1 or held.quiet_tokens <= 0:
                rest[request_id] = count
                continue
            request, row = held.request, step.indices[request_id]
            tokens = sampled[row]
            quiet = 0 < len(tokens) <= held.quiet_tokens and held.stops.isdisjoint(tokens)
            if not quiet or request.status is not _RUNNING:
                rest[request_id] = count
                continue
            if COUNTS_TOKENS_IN_FLIGHT:
                if request.num_stale_output_tokens:
                    rest[request_id] = count
                    continue
                request.num_in_flight_tokens -= 1
            request.append_output_token_ids(tokens)
            request.num_output_placeholders -= self._placeholders * len(tokens)
            held.quiet_tokens -= len(tokens)
            held.tokens += tokens
            step.copy_to(held, row, len(tokens))
        return rest

    def end_step(self, step: dict[int, EngineCoreOutputs]) -> None:
        """Leaves in the scheduler's outputs only what is due, with its logprobs."""
        for outputs in step.values():
            outputs.outputs = list(self._due(outputs.outputs))
        if time.monotonic() - self._flushed_at > CHUNK_SECONDS:
            self._flush(step)
        for client, outputs in list(step.items()):
            if not (outputs.outputs or outputs.scheduler_stats or outputs.finished_requests):
                del step[client]

    def _due(self, outputs: list[EngineCoreOutput]) -> Iterator[EngineCoreOutput]:
        for output in outputs:
            request_id = output.request_id
            if (held := self._held.get(request_id)) is None:
                yield output
                continue
            held.tokens += output.new_token_ids
            if self._step is not None and output.new_token_ids:
                self._step.copy_to(held, self._step.indices[request_id], len(output.new_token_ids))
            if output.finish_reason is not None:
                del self._held[request_id]
            # The first output carries the prompt's logprobs and the prefill's statistics.
            if (
                output.finished
                or output.events
                or not held.started
                or len(held.tokens) >= held.limit
            ):
                yield held.empty_into(output)
            held.started, held.quiet_tokens = True, self._quiet_tokens(held)

    def _quiet_tokens(self, held: _Held) -> int:
        request = held.request
        if not self._takes_steps or request.use_structured_output:
            return 0
        room = min(
            request.max_tokens - request.num_output_tokens, self._max_model_len - request.num_tokens
        )
        return int(min(room, held.limit - len(held.tokens)) - 1)

    def _flush(self, step: dict[int, EngineCoreOutputs]) -> None:
        self._flushed_at = time.monotonic()
        for request_id, held in self._held.items():
            if held.tokens:
                outputs = step.setdefault(held.request.client_index, EngineCoreOutputs())
                outputs.outputs.append(held.empty_into(EngineCoreOutput(request_id, [])))
                held.quiet_tokens = self._quiet_tokens(held)
