"""Reads the chunks that our scheduler sends inside vLLM's outputs."""

import math
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.engine.output_processor import OutputProcessor

from rollserve.core import limits
from rollserve.core.columns import Columns, unpack
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob
from rollserve.engine.messages import KEY
from rollserve.errors import BadRequestError, ReplicaLostError, RollserveError


class Outputs(OutputProcessor):
    """When a reader falls behind, vLLM merges its outputs, and would keep only the last chunk."""

    def __init__(self, stock: Any) -> None:
        super().__init__(
            stock.tokenizer,
            log_stats=stock.log_stats,
            tracing_enabled=stock.tracing_enabled,
            admission_stats=stock.admission_stats,
        )
        self._inboxes: dict[str, list[Any]] = {}

    @contextmanager
    def inbox(self, request_id: str) -> Iterator[list[Any]]:
        """Holds the chunks of the output that vLLM gives next, until `read_chunk` takes them."""
        try:
            yield self._inboxes.setdefault(request_id, [])
        finally:
            self._inboxes.pop(request_id, None)

    def process_outputs(self, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            state = self.request_states.get(output.request_id)
            if state is not None and output.kv_transfer_params:
                self._inboxes.get(state.external_req_id, []).append(output.kv_transfer_params[KEY])
        return super().process_outputs(outputs, *args, **kwargs)


def read_chunk(output: Any, inbox: list[Any], job: GroupJob, sample: SampleJob) -> Chunk:
    (completion,) = output.outputs
    _check_ending(reason := completion.finish_reason, job)
    chunk = Chunk(sample.index, columns := Columns(), cached_tokens=output.num_cached_tokens or 0)
    if stats := output.metrics:
        chunk.scheduled_at, chunk.preemptions = stats.scheduled_ts, stats.num_preemptions
    for packed, scores, prompt_experts in inbox:
        columns.extend(unpack(*packed))
        if scores is not None:
            chunk.prompt_scores = _with_first_token(_finite(unpack(*scores)), job)
        if prompt_experts is not None:
            chunk.prompt_experts = array("h", prompt_experts)
    inbox.clear()
    if len(_finite(columns).logprobs) != (count := len(completion.token_ids)):
        raise RollserveError(f"the engine gave {len(columns.logprobs)} logprobs for {count} tokens")
    if not all(columns.mask_sizes):
        raise BadRequestError(
            f"a sampling mask has over {limits.MASK_IDS} ids; lower top_p, or set top_k"
        )
    if job.sampling.only_scores:
        chunk.columns, chunk.ending = Columns(), Finish("length")
    elif reason:
        chunk.ending = Finish(reason, columns.token_ids[-1] if reason == "stop" else None)
    return chunk


def _check_ending(reason: str | None, job: GroupJob) -> None:
    if reason == "abort":
        raise ReplicaLostError("the engine dropped a sample")
    if reason == "error" and job.sampling.structured_outputs:
        raise BadRequestError("the grammar is too complex to be enforced in full")
    if reason not in (None, "stop", "length"):
        raise RollserveError(f"the engine ended a sample with {reason!r}")


def _finite(columns: Columns) -> Columns:
    if not math.isfinite(sum(columns.logprobs)):
        raise BadRequestError(
            "the model's logits overflowed or are NaN; check the weights and dtype"
        )
    return columns


def _with_first_token(later: Columns, job: GroupJob) -> Columns:
    """Nothing comes before a prompt's first token, so it has no score."""
    count = job.sampling.prompt_logprobs or 0
    scores = Columns.of(
        token_ids=job.prompt.token_ids[:1],
        logprobs=[math.nan],
        top_ids=[0] * count,
        top_logprobs=[-math.inf] * count,
    )
    scores.extend(later)
    return scores
