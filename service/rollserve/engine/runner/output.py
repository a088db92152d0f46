"""Joins one of vLLM's steps and the burst after it into one output, once the device has both.

Rows of logits are numbered as they were drawn: first those of vLLM's step, then the burst's.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from rollserve.engine.messages import StepReport
from rollserve.engine.runner.tools import Mark


class BurstResult(NamedTuple):
    """Its arrays go by step and then by sample."""

    names: list[str]
    ids: Any
    logprobs: Any
    """Those two have a row for a sample's token and one for each of its drafts."""
    right: Any
    """How many of the sample's guesses were right, or None if there were none."""
    idle_from: Mark
    began: Mark


class StepOutput(AsyncModelRunnerOutput):
    def __init__(
        self,
        first: Any,
        burst: BurstResult | None,
        report: StepReport,
        ended: Mark,
        extras: Sequence[Callable[[StepReport, Any], None]] = (),
    ) -> None:
        """`first` is vLLM's output for its own step, if it took one. Each of `extras` adds to the
        report, and is told the rows of logits that the output has, in its order."""
        self._first, self._burst, self._report, self._ended = first, burst, report, ended
        self._extras = extras

    def get_output(self) -> ModelRunnerOutput:
        self._ended.wait()
        output, order = self._first and self._first.get_output(), ...
        if self._burst is not None:
            output, order = self._with_burst(output, self._burst)
        for deliver in self._extras:
            deliver(self._report, order)
        output.rollserve = self._report
        return output

    def _with_burst(self, output: Any, burst: BurstResult) -> tuple[ModelRunnerOutput, Any]:
        steps, samples, width = shape = burst.ids.shape[:3]
        right = np.zeros((steps, samples), int) if burst.right is None else burst.right
        kept = np.arange(width) <= right.T[:, :, None]
        order, counts = np.arange(kept.size).reshape(shape).swapaxes(0, 1)[kept], kept.sum((1, 2))
        ids, logprobs = (each.reshape(kept.size, -1) for each in (burst.ids, burst.logprobs))
        if output is None:
            rows = {name: row for row, name in enumerate(burst.names)}
            output = ModelRunnerOutput(burst.names, rows)
        else:
            drew = np.flatnonzero([len(each) for each in output.sampled_token_ids])
            rows_in_burst = np.array([output.req_id_to_index[name] for name in burst.names])
            owners = np.concatenate([drew, rows_in_burst.repeat(counts)])
            order = np.concatenate([drew, len(output.req_ids) + order])[owners.argsort(stable=True)]
            ids = np.concatenate([output.logprobs.logprob_token_ids, ids])
            logprobs = np.concatenate([output.logprobs.logprobs, logprobs])
            counts = np.bincount(owners, minlength=len(output.req_ids))
        ids, logprobs = ids[order], logprobs[order]
        tokens, starts = ids[:, 0].tolist(), [0, *counts.cumsum().tolist()]
        output.sampled_token_ids = [tokens[start:end] for start, end in itertools.pairwise(starts)]
        output.logprobs = LogprobsLists(ids, logprobs, ids[:, 0], starts)
        if burst.right is not None:
            self._report.right = np.bincount(right.ravel(), minlength=max(2, width)).tolist()
        self._report.burst_seconds = self._ended.seconds_since(burst.began)
        self._report.idle_seconds = burst.began.seconds_since(burst.idle_from)
        return output, order
