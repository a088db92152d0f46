"""Agents on a pretended engine, in pretended time. Its cache evicts the least recently used,
and a turn waits until those that run leave it room.
"""

import asyncio
import random
from array import array
from collections import OrderedDict

import pytest

from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Flow, GroupJob, SampleJob, Terms
from rollserve.core.requests import Sampling
from rollserve.replica.cache_room import CacheRoom
from tests.support.jumping_loop import JumpingLoop

CACHE, START, NEW, TOOL = 40_000, 500, 50, 400
PREFILL_TOKENS_PER_SECOND = 20_000


class Engine:
    def __init__(self, holds_back, seed, decode_seconds):
        self.decode_seconds = decode_seconds
        self.clock = asyncio.get_running_loop().time
        self.room = CacheRoom(CACHE * holds_back, 0, self.clock)
        self.chance, self.computed, self.waits = random.Random(seed), 0, {}
        self._cached, self._gpu = OrderedDict(), asyncio.Lock()
        self._held, self._queue, self._freed = 0, asyncio.Lock(), asyncio.Condition()

    def text(self, length):
        return array("i", self.chance.randbytes(4 * length))

    async def turn(self, history, caller=""):
        terms, name = Terms(cache_salt=caller, flow=Flow(caller=caller)), history[0]
        job = GroupJob(terms, ModelInput(history), Sampling(), NEW, [SampleJob(0)])
        asked_at = self.clock()
        async with self.room.turn(job) as turn:
            self.waits.setdefault(caller, []).append(self.clock() - asked_at)
            async with self._queue, self._freed:
                size = len(history) + NEW
                await self._freed.wait_for(lambda: not self._held or self._held + size <= CACHE)
                hits, self._held = self._cached.pop(name, 0), self._held + size
                while self._cached and self._held + sum(self._cached.values()) > CACHE:
                    self._cached.popitem(last=False)
            async with self._gpu:
                await asyncio.sleep((len(history) - hits) / PREFILL_TOKENS_PER_SECOND)
                self.computed += len(history) - hits
            turn.note(0, new := self.text(NEW), hits)
            await self._decode()
            async with self._freed:
                self._cached[name], self._held = size, self._held - size
                self._freed.notify()
        return history + new + self.text(TOOL)

    async def _decode(self):
        """A step reads the weights and the running samples' cache, and waits for any prefill."""
        seconds = self.decode_seconds * (0.4 + 0.6 * self._held / CACHE)
        while seconds:
            before = self.computed
            await asyncio.sleep(seconds)
            seconds = (self.computed - before) / PREFILL_TOKENS_PER_SECOND

    async def play(self, turns, tool_seconds, caller=""):
        history = self.text(START)
        for _ in range(turns):
            history = await self.turn(history, caller)
            await asyncio.sleep(self.chance.expovariate(1 / tool_seconds))


def run(work, holds_back=True, seed=0, decode_seconds=0.5):
    async def main():
        await work(engine := Engine(holds_back, seed, decode_seconds))
        engine.seconds = engine.clock()
        return engine

    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        return runner.run(main())


def agents(count, turns, tool_seconds):
    return lambda engine: asyncio.gather(*(engine.play(turns, tool_seconds) for _ in range(count)))


@pytest.mark.parametrize("seed", range(3))
def test_episodes_that_do_not_fit_wait_and_so_compute_less_again(seed):
    ours, plain = (run(agents(60, 8, 0.2), holds_back, seed) for holds_back in (True, False))
    assert ours.computed < 0.5 * plain.computed
    assert ours.seconds < 0.7 * plain.seconds


@pytest.mark.parametrize("tool_seconds", [1, 2, 5, 20])
def test_with_slow_tools_the_engine_is_not_left_idle(tool_seconds):
    ours, plain = (run(agents(200, 8, tool_seconds), holds_back) for holds_back in (True, False))
    assert ours.seconds < 1.2 * plain.seconds


def test_long_turns_that_keep_the_engine_busy_are_not_evicted_for_others():
    ours, plain = (run(agents(60, 8, 0.2), each, decode_seconds=3) for each in (True, False))
    assert ours.computed < 0.6 * plain.computed
    assert ours.seconds < plain.seconds


def test_episodes_that_fit_never_wait():
    assert max(run(agents(8, 8, 0.2)).waits[""]) == 0


def test_a_client_that_waits_for_all_of_each_turn_is_not_held_up():
    async def in_waves(engine):
        histories = [engine.text(START) for _ in range(60)]
        for _ in range(8):
            histories = await asyncio.gather(*map(engine.turn, histories))
            await asyncio.sleep(3)

    assert run(in_waves).seconds < 1.15 * run(in_waves, holds_back=False).seconds


def test_one_keys_episodes_hold_no_other_keys_back_and_count_for_scaling():
    async def both(engine):
        greedy = agents(200, 8, 0.2)(engine)
        await asyncio.sleep(10)
        assert engine.room.demand() > 4
        await engine.play(8, 0.2, "modest")
        await greedy
        await asyncio.sleep(60)
        assert engine.room.demand() == 0

    waits = run(both).waits
    assert max(waits["modest"]) < 0.1 < 10 < max(waits[""])


def test_none_starves_behind_episodes_that_never_end():
    async def endless(engine):
        async def agent(history):
            while True:
                history = (await engine.turn(history))[: len(history) + NEW]

        older = asyncio.create_task(agent(engine.text(CACHE // 4)))
        await asyncio.sleep(5)
        await engine.turn(await engine.turn(engine.text(CACHE * 2 // 3)))
        older.cancel()

    assert max(run(endless).waits[""]) == pytest.approx(300)
