import asyncio
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollserve
from rollserve import Group, RolloutPool, Sample, Trajectory


def sample(ids, version=1, **ending):
    spans = [{"version": version, "start": 0, "end": len(ids)}]
    logprobs = [-each for each in ids]
    return Sample(
        token_ids=ids, logprobs=logprobs, versions=spans, **ending or {"finish_reason": "stop"}
    )


class Service:
    """A prompt is its id, and how many turns of the loop it takes."""

    def __init__(self):
        self.version, self.running, self.most, self.seeds = 1, 0, 0, []
        self.faults = {}

    async def rollout(self, prompts, **options):
        ((name, turns),), version = prompts, self.version
        self.running += 1
        self.most = max(self.most, self.running)
        self.seeds.append(options.get("seed"))
        try:
            for _ in range(turns):
                await asyncio.sleep(0)
        finally:
            self.running -= 1
        if isinstance(fault := self.faults.pop(name, {}), Exception):
            raise fault
        return [Group(index=0, id=name, samples=[sample([1], version, **fault)])]


@given(
    st.lists(st.integers(0, 60), max_size=40),
    st.integers(1, 6),
    st.integers(0, 2),
    st.integers(1, 4),
)
def test_each_prompt_that_is_kept_comes_once_and_never_too_stale(
    turns, in_flight, staleness, count
):
    async def run():
        service, taken = Service(), []
        service.faults = {1: {"finish_reason": "abort", "stop_reason": "paused"}}
        options = {"in_flight": in_flight, "max_staleness": staleness, "policy": "p", "seed": 1}
        async with RolloutPool(
            service, enumerate(turns), keep=lambda g: g.id % 3, **options
        ) as pool:
            while groups := await pool.take(count, version=service.version):
                taken.append(groups)
                for each in (group.samples[0] for group in groups):
                    assert service.version - each.versions[0].version <= staleness
                    assert each.finish_reason == "stop"
                await asyncio.sleep(0)
                service.version += 1
        assert all(len(groups) == count for groups in taken[:-1])
        names = sorted(group.id for groups in taken for group in groups)
        assert names == [name for name in range(len(turns)) if name % 3]
        assert pool.dropped == len(turns) - len(names)
        assert service.most <= in_flight

    asyncio.run(run())


async def test_an_error_is_raised_once_and_leaving_cancels_the_rest():
    service = Service()
    service.faults = {1: rollserve.ContextLengthError("long")}
    prompts = itertools.chain([(0, 0), (1, 5), (2, 9)], itertools.repeat((3, 10**9)))
    async with RolloutPool(service, prompts, in_flight=4, seed=1) as pool:
        with pytest.raises(rollserve.ContextLengthError):
            await pool.take(2, version=1)
        assert [group.id for group in await pool.take(2, version=1)] == [0, 2]
        assert service.running
    assert not service.running
    assert len({*service.seeds}) == len(service.seeds)


def test_packing():
    group = Group(index=5, prompt_token_ids=[7, 8], samples=[sample([1]), sample([2, 3], 4)])
    talk = Trajectory([9, 6], [0, 1], [0.0, -0.5], [None, 0])
    padded = rollserve.pack([group, talk], pad_token_id=99)
    assert padded.input_ids.tolist() == [[7, 8, 1, 99], [7, 8, 2, 3], [9, 6, 99, 99]]
    assert padded.loss_mask.tolist() == [[0, 0, 1, 0], [0, 0, 1, 1], [0, 1, 0, 0]]
    assert padded.logprobs.tolist() == [[0, 0, -1, 0], [0, 0, -2, -3], [0, -0.5, 0, 0]]
    assert padded.versions.tolist() == [[-1, -1, 1, -1], [-1, -1, 4, 4], [-1, 0, -1, -1]]
    packed = rollserve.pack([group, talk], layout="packed", return_tensors="pt")
    assert packed.position_ids.tolist() == [[0, 1, 2, 0, 1, 2, 3, 0, 1]]
    assert (packed.cu_seqlens.tolist(), packed.group_index.tolist()) == ([0, 3, 7, 9], [0, 0, 1])
    for name in ("input_ids", "loss_mask", "logprobs", "versions", "position_ids"):
        real = getattr(padded, name)[padded.attention_mask == 1]
        assert np.array_equal(getattr(packed, name)[0], real)
    with pytest.raises(rollserve.ContextLengthError):
        rollserve.pack([Group(index=0, error={"code": "context_length", "message": ""})])


async def test_a_version_that_the_policy_does_not_give_is_an_error():
    async with RolloutPool(Service(), itertools.repeat((0, 1)), policy="p@1") as pool:
        with pytest.raises(rollserve.BadRequestError, match=r"version 5, but .* gives version 1"):
            await pool.take(4, version=5)
        assert len(await pool.take(4, version=1)) == 4


def test_pack_marks_aborted_samples():
    samples = [sample([1]), sample([2], finish_reason="abort", stop_reason="paused")]
    packed = rollserve.pack([Group(index=0, prompt_token_ids=[9], samples=samples)])
    assert packed.aborted.tolist() == [False, True]
