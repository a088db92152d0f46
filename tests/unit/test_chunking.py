"""The engine core's chunking, with vLLM's own types but without an engine."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from vllm.logprobs import FlatLogprobs
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists

from rollserve.engine import scheduler, translate


def open_request(chunker, name, top):
    params = SimpleNamespace(logprobs=top, extra_args=None)
    chunker.open(SimpleNamespace(request_id=name, client_index=0, sampling_params=params))


def run_step(chunker, counts, width, first, finishing=()):
    """Gives each request its count of tokens. Returns what stock vLLM sends, and what we do."""
    ids = np.arange(first, first + sum(counts.values()) * width, dtype=np.int32).reshape(-1, width)
    starts = np.cumsum([0, *counts.values()]).tolist()
    arrays = LogprobsLists(
        ids, -ids.astype(np.float32) / 7, ids[:, 0], starts if max(counts.values()) > 1 else None
    )
    indices = {name: index for index, name in enumerate(counts)}
    stock = {name: arrays.slice_request(indices[name], count) for name, count in counts.items()}
    outputs = [
        EngineCoreOutput(
            name,
            rows.logprob_token_ids[:, 0].tolist(),
            finish_reason=FinishReason.LENGTH if name in finishing else None,
        )
        for name, rows in stock.items()
    ]
    step = {0: EngineCoreOutputs(outputs=outputs)}
    chunker.regroup(step, SimpleNamespace(logprobs=arrays, req_id_to_index=indices))
    return stock, step[0].outputs if step else []


def positions(rows, width):
    columns = rows.logprob_token_ids[:, :width], rows.logprobs[:, :width], rows.sampled_token_ranks
    return list(zip(*(column.tolist() for column in columns), strict=True))


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 80)), min_size=1, max_size=5), st.randoms()
)
def test_chunks_add_up_to_the_stock_outputs(requests, random):
    chunker, expected, received = scheduler.Chunker(), defaultdict(list), defaultdict(list)
    widths = {str(index): top + 1 for index, (top, _) in enumerate(requests)}
    left = {str(index): steps for index, (_, steps) in enumerate(requests)}
    for name, width in widths.items():
        open_request(chunker, name, width - 1)
    while left:
        running = random.sample(list(left), random.randint(1, len(left)))
        counts = {name: random.choice([1, 1, 1, 2]) for name in running}
        left = {name: steps - (name in counts) for name, steps in left.items()}
        finishing = [name for name in counts if not left[name]]
        left = {name: steps for name, steps in left.items() if steps}
        width = max(widths[name] for name in counts)
        stock, sent = run_step(chunker, counts, width, sum(left.values()) * 100, finishing)
        for name, rows in stock.items():
            expected[name] += positions(rows, widths[name])
        for output in sent:
            assert output.new_token_ids == output.new_logprobs.logprob_token_ids[:, 0].tolist()
            received[output.request_id] += positions(output.new_logprobs, 99)
    assert received == expected


def test_tokens_leave_in_chunks_or_in_time_and_not_after_an_abort(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: clock.now))
    chunker = scheduler.Chunker()
    for name in ("running", "preempted", "aborted"):
        open_request(chunker, name, 0)

    def sizes(*names):
        sent = run_step(chunker, dict.fromkeys(names, 1), 1, 0)[1]
        return {output.request_id: len(output.new_token_ids) for output in sent}

    steps = [sizes("running", "preempted", "aborted") for _ in range(70)]
    assert [step["running"] for step in steps if step] == [1, 32, 32]
    chunker.close("aborted")
    clock.now = 1
    assert sizes("running") == {"running": 6, "preempted": 5}


def test_top_logprobs_survive_vllm_merging_two_outputs():
    flat, merged = FlatLogprobs(), FlatLogprobs()
    flat.append_fast([8, 7, 8, 9], [-2.0, -1.0, -2.0, -np.inf], [2, 1, 2, 3], [None] * 4)
    flat.append_fast([4, 7, 8, 9], [-9.0, -1.0, -2.0, -3.0], [5, 1, 2, 3], [None] * 4)
    merged.extend(flat)
    tops = [([7, 8], [-1.0, -2.0]), ([7, 8, 9], [-1.0, -2.0, -3.0])]
    assert len(merged.token_ids) < len(flat.token_ids)
    for logprobs in (flat, merged):
        assert translate._read_logprobs(logprobs, 3, first=0) == ([-2.0, -9.0], tops)
