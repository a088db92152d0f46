"""Holds each sample's output in the engine core, and lets it leave in chunks of packed columns.

Stock vLLM slices and serializes three arrays for every sample at every step, and makes objects of
each logprob in its front end. Our chunks pass that by, in a field that vLLM leaves to connectors.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus

from rollserve.core.columns import Columns
from rollserve.engine.messages import KEY, Ask, Scores

CHUNK_SECONDS = 0.5

_RUNNING = RequestStatus.RUNNING


@dataclass(slots=True)
class _Unsent:
    request: Any
    ask: Ask
    likeliest: int
    stops: frozenset[int]
    started: bool = False
    quiet_tokens: int = 0
    """For this many tokens, nothing but a stop token can end the sample or its chunk."""
    columns: Columns = field(default_factory=Columns)
    scores: Columns | None = None
    prompt_experts: bytes | None = None

    def add_scores(self, piece: Scores) -> None:
        if self.scores is None or piece.start == 0:  # After a preemption it starts again.
            self.scores = Columns()
        self.scores.token_ids.frombytes(piece.ids[:, 0].tobytes())
        self.scores.logprobs.frombytes(piece.logprobs[:, 0].tobytes())
        self.scores.top_ids.frombytes(piece.ids[:, 1:].tobytes())
        self.scores.top_logprobs.frombytes(piece.logprobs[:, 1:].tobytes())

    def empty_into(self, output: EngineCoreOutput) -> EngineCoreOutput:
        output.new_token_ids = self.columns.token_ids.tolist()
        scores = None if self.scores is None else self.scores.pack()
        output.kv_transfer_params = {KEY: (self.columns.pack(), scores, self.prompt_experts)}
        self.columns, self.scores, self.prompt_experts = Columns(), None, None
        return output


class _Drawn:
    """A step's logprobs. Each row has the token's, the likeliest, and last any untruncated one."""

    def __init__(self, output: Any) -> None:
        arrays = output.logprobs
        self._indices, self._report = output.req_id_to_index, output.rollserve
        self._first_rows = arrays.cu_num_generated_tokens or range(len(arrays.logprobs))
        self._ids = arrays.logprob_token_ids.astype(np.int32, copy=False)
        self._logprobs = arrays.logprobs.astype(np.float32, copy=False)
        self._own = self._logprobs[:, 0].tobytes()

    def copy_to(self, unsent: _Unsent, name: str, tokens: list[int]) -> None:
        start, columns = self._first_rows[self._indices[name]], unsent.columns
        end = start + len(tokens)
        columns.token_ids.fromlist(tokens)
        columns.logprobs.frombytes(self._own[4 * start : 4 * end])
        if unsent.likeliest:
            places = slice(start, end), slice(1, 1 + unsent.likeliest)
            columns.top_ids.frombytes(self._ids[places].tobytes())
            columns.top_logprobs.frombytes(self._logprobs[places].tobytes())
        if unsent.ask.untruncated:
            columns.untruncated.frombytes(self._logprobs[start:end, -1].tobytes())
        if unsent.ask.masks:
            for first, last in self._report.mask_spans[start:end]:
                columns.mask_sizes.append(last - first)
                columns.mask_ids.frombytes(self._report.mask_ids[first:last].tobytes())
        if unsent.ask.experts:
            columns.experts.frombytes(self._report.experts[start:end].astype(np.int16).tobytes())


class Chunker:
    def __init__(self, takes_quiet_steps: bool, max_model_len: int) -> None:
        """A sample's step is quiet if it ends neither the sample nor its chunk."""
        self._takes_quiet_steps = takes_quiet_steps
        self._max_model_len = max_model_len
        self._unsent: dict[str, _Unsent] = {}
        self._drawn: _Drawn | None = None
        self._flushed_at = time.monotonic()

    def open(self, request: Any) -> None:
        params = request.sampling_params
        self._unsent[request.request_id] = _Unsent(
            request, request.rollserve, params.logprobs, frozenset(params.all_stop_token_ids)
        )

    def drop(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self._unsent.pop(request.request_id, None)

    def take_quiet(self, positions: dict[str, int], output: Any) -> dict[str, int]:
        """Does vLLM's bookkeeping for samples whose step was quiet. Gives the others."""
        if not positions:
            return positions
        self._drawn = drawn = _Drawn(output)
        for name, piece in output.rollserve.scores.items():
            if unsent := self._unsent.get(name):
                unsent.add_scores(piece)
        for name, experts in output.rollserve.prompt_experts.items():
            if (unsent := self._unsent.get(name)) and not unsent.started:
                unsent.prompt_experts = experts.astype(np.int16).tobytes()
        rest, sampled, indices = {}, output.sampled_token_ids, output.req_id_to_index
        for name, count in positions.items():
            unsent, tokens = self._unsent.get(name), sampled[indices[name]]
            if not (
                unsent
                and 0 < len(tokens) <= unsent.quiet_tokens
                and unsent.stops.isdisjoint(tokens)
                and (request := unsent.request).status is _RUNNING
            ):
                rest[name] = count
                continue
            request.append_output_token_ids(tokens)
            request.num_in_flight_tokens -= count
            request.num_output_placeholders -= len(tokens)
            unsent.quiet_tokens -= len(tokens)
            drawn.copy_to(unsent, name, tokens)
        return rest

    def release(self, by_client: dict[int, EngineCoreOutputs]) -> None:
        """Leaves in vLLM's outputs only the chunks that are due."""
        for outputs in by_client.values():
            outputs.outputs = list(self._due(outputs.outputs))
        if time.monotonic() - self._flushed_at > CHUNK_SECONDS:
            self._flush(by_client)
        for client, outputs in list(by_client.items()):
            if not (outputs.outputs or outputs.scheduler_stats or outputs.finished_requests):
                del by_client[client]

    def _due(self, outputs: list[EngineCoreOutput]) -> Iterator[EngineCoreOutput]:
        for output in outputs:
            name, tokens = output.request_id, output.new_token_ids
            if (unsent := self._unsent.get(name)) is None:
                yield output
                continue
            if tokens and self._drawn is not None:
                self._drawn.copy_to(unsent, name, tokens)
            if output.finished:
                del self._unsent[name]
            # The first output carries the prompt's scores and the prefill's statistics.
            is_full = len(unsent.columns) >= unsent.ask.chunk_tokens
            if output.finished or output.events or is_full or not unsent.started:
                yield unsent.empty_into(output)
            unsent.started, unsent.quiet_tokens = True, self._quiet_tokens(unsent)

    def _quiet_tokens(self, unsent: _Unsent) -> int:
        request = unsent.request
        if not self._takes_quiet_steps or request.use_structured_output:
            return 0
        room = min(
            request.max_tokens - request.num_output_tokens, self._max_model_len - request.num_tokens
        )
        return int(min(room, unsent.ask.chunk_tokens - len(unsent.columns)) - 1)

    def _flush(self, by_client: dict[int, EngineCoreOutputs]) -> None:
        self._flushed_at = time.monotonic()
        for name, unsent in self._unsent.items():
            if unsent.columns:
                outputs = by_client.setdefault(unsent.request.client_index, EngineCoreOutputs())
                outputs.outputs.append(unsent.empty_into(EngineCoreOutput(name, [])))
                unsent.quiet_tokens = self._quiet_tokens(unsent)
