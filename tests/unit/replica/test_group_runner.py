"""How often a replica sends a group's tokens, in pretended time."""

import asyncio
from array import array
from itertools import pairwise

import pytest

from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import GroupJob, SampleJob, Terms
from rollserve.core.requests import Sampling
from rollserve.replica import group_runner
from tests.support.jumping_loop import JumpingLoop
from tests.support.scripted import SCRIPTED, ScriptedBackend

TOKENS = 120


@pytest.fixture(autouse=True)
def short_waits():
    """The real waits are under test."""


async def times_of_messages(groups):
    card = SCRIPTED.card.model_copy(update={"max_sequences": groups})
    backend = ScriptedBackend(None, 0.02, SCRIPTED.model_copy(update={"card": card}))
    runner, clock = group_runner.GroupRunner(backend, "replica"), asyncio.get_running_loop().time

    async def listen():
        job = GroupJob(Terms(), ModelInput(array("i", [1])), Sampling(), TOKENS, [SampleJob(0)])
        return [clock() async for _ in runner.generate(job)]

    return await asyncio.gather(*(listen() for _ in range(groups)))


@pytest.mark.parametrize(("groups", "seconds"), [(4, 0.25), (80, 0.4), (200, 0.5)])
def test_many_groups_send_less_often_but_start_and_end_as_promptly(groups, seconds):
    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        heard = runner.run(times_of_messages(groups))
    for times in heard:
        assert times[0] == pytest.approx(0.25)
        assert max(later - earlier for earlier, later in pairwise(times)) == pytest.approx(seconds)
        assert times[-1] == pytest.approx(TOKENS * 0.02, abs=0.05)
