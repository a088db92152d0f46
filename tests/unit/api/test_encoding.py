"""A reply that is encoded in pieces is the one that its model describes."""

import asyncio
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.api import encoding
from rollserve.api.openai import logprobs
from rollserve.core.columns import Columns
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk, Finish, Spent, Terms
from rollserve.core.requests import Sampling
from rollserve.core.results import Group, RolloutResult, RolloutStart, Sample
from rollserve.errors import BadRequestError
from rollserve.ingress.progress import GroupProgress
from rollserve.proto import rollserve_pb2 as pb
from rollserve.proto.convert import from_message


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(encoding, "_RUN_BYTES", 40)
    monkeypatch.setattr(encoding, "_CHUNK_BYTES", 30)


def columns(count, top):
    ids = [token for token in range(count) for _ in range(top)]
    values = [-token / 4 for token in range(count)]
    return Columns.of(token_ids=range(count), logprobs=values, top_ids=ids, top_logprobs=ids)


def tops(count, top):
    return (
        [{"token_ids": [at] * top, "logprobs": [at] * top} for at in range(count)] if top else None
    )


async def as_json(value):
    chunks = [chunk async for chunk in encoding.json_chunks(value)]
    assert not any(map(encoding.is_last, chunks[:-1]))
    return json.loads(b"".join(chunks))


@given(st.integers(1, 150), st.lists(st.integers(0, 40), min_size=1, max_size=3), st.integers(0, 2))
def test_a_result_reads_the_same_over_both_protocols(prompt, lengths, top):
    sampling = Sampling(logprobs=top, prompt_logprobs=top)
    group = GroupProgress(0, len(lengths), sampling, 0, prompt=ModelInput.of(range(prompt)))
    group.next_job(Terms())
    group.note_spent("a", Spent(prefill=0.5))
    (scores := columns(prompt, top)).logprobs[0] = math.nan
    for index, length in enumerate(lengths):
        group.add(Chunk(index, columns(length, top), Finish("stop", 0), scores), version=7)
    failed = GroupProgress(1, 1, sampling, 1, error=BadRequestError("é"))
    start = RolloutStart(request_id="r", metadata={"7": {"step": None}})
    expected = Group(
        index=0,
        prompt_token_ids=range(prompt),
        prompt_logprobs=[None, *(-token / 4 for token in range(1, prompt))],
        prompt_top_logprobs=tops(prompt, top),
        timing={"prefill": 0.5, "replica": "a"},
        samples=[
            Sample(
                token_ids=range(length),
                logprobs=[-token / 4 for token in range(length)],
                versions=[{"version": 7, "start": 0, "end": length}] * bool(length),
                finish_reason="stop",
                stop_reason=0,
                top_logprobs=tops(length, top),
            )
            for length in lengths
        ],
    )
    error = Group(index=1, error={"code": "bad_request", "message": "é"})
    whole = RolloutResult(**dict(start), groups=[expected, error]).wire()
    assert asyncio.run(as_json(encoding.result_data(start, [group, failed]))) == whole
    data = encoding.result_data(start, [group, failed])
    message = pb.RolloutResult.FromString(
        b"".join(asyncio.run(encoding.proto_pieces(pb.RolloutResult, data)))
    )
    for sample in expected.samples:  # The wire cannot tell an empty list from none.
        sample.top_logprobs = sample.top_logprobs or None
    found = RolloutResult(**from_message(message)).groups
    assert (found, found[0].timing) == ([expected, error], expected.timing)


async def test_offsets_run_on_across_pieces():
    found = await as_json(logprobs.for_completion([columns(30, 1)] * 2, lambda _: "ab", 1, 5))
    assert found["text_offset"] == list(range(5, 125, 2))
    assert {len(each) for each in found.values()} == {60}
