import asyncio
from collections import Counter
from types import SimpleNamespace

from rollserve.core import pacing
from rollserve.core.tasks import SharedCalls


async def test_all_long_work_together_gets_one_slice_of_each_turn(monkeypatch):
    clock, turns, steps = SimpleNamespace(now=0.0), [0], Counter()
    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    async def work():
        for _ in range(20):
            await pacing.breathe()
            clock.now += 0.003
            steps[turns[0]] += 1

    working = asyncio.gather(*(work() for _ in range(100)))
    while not working.done():
        turns[0] += 1
        await asyncio.sleep(0)
    assert (steps.total(), max(steps.values())) == (2000, 4)


async def test_callers_share_only_a_call_that_starts_after_them():
    calls, released = [], asyncio.Event()

    async def work(key):
        calls.append(key)
        await released.wait()

    shared = SharedCalls(work)
    first = asyncio.gather(shared("a"), shared("a"), shared("b"))
    while len(calls) < 2:
        await asyncio.sleep(0)
    later = asyncio.gather(shared("a"), shared("a"))
    await asyncio.sleep(0)
    released.set()
    await asyncio.gather(first, later)
    assert calls == ["a", "b", "a"]
