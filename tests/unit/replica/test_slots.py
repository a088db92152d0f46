import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.core.policies import VersionId
from rollserve.replica.slots import Slots


async def pause(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


class Engine:
    def __init__(self, capacity, failing=()):
        self.capacity, self.failing = capacity, list(failing)
        self.held, self.in_use, self.violations = [], [], []
        self.slots = Slots(capacity, self.load, self.unload)

    async def load(self, version):
        await pause(3)
        if version.version in self.failing:
            self.failing.remove(version.version)
            raise OSError
        self.held.append(version)
        if len(self.held) > self.capacity:
            self.violations.append("over capacity")
        return version

    async def unload(self, version):
        await pause(1)
        if version in self.in_use:
            self.violations.append(f"evicted {version} in use")
        self.held.remove(version)

    async def use(self, number, turns):
        version = VersionId("p", number)
        async with self.slots.use(version, lambda: turns) as adapter:
            if adapter != version or version not in self.held:
                self.violations.append(f"ran {version} without its weights")
            self.in_use.append(version)
            try:
                await pause(turns)
            finally:
                self.in_use.remove(version)


STEPS = st.tuples(
    st.sampled_from(["use", "use", "prefetch", "cancel"]), st.integers(1, 5), st.integers(0, 12)
)


@given(st.integers(1, 3), st.lists(STEPS, max_size=40), st.lists(st.integers(1, 5), max_size=3))
def test_every_user_ends_and_no_version_is_evicted_in_use(capacity, steps, failing):
    async def run():
        engine, users = Engine(capacity, failing), []
        for action, number, turns in steps:
            if action == "use":
                users.append(asyncio.create_task(engine.use(number, turns)))
            elif action == "prefetch":
                engine.slots.prefetch(VersionId("p", number))
            elif users:
                users[-number % len(users)].cancel()
            await pause(turns % 3)
        await pause(1000)
        assert all(user.done() for user in users)
        assert all(
            isinstance(user.exception(), OSError | None) for user in users if not user.cancelled()
        )
        assert engine.violations == []
        assert engine.slots.loaded() == sorted(engine.held)

    asyncio.run(run())


def test_a_busy_version_does_not_keep_another_out():
    async def run():
        engine = Engine(capacity=1)
        busy = [asyncio.create_task(engine.use(1, 10))]
        waiting = asyncio.create_task(engine.use(2, 1))
        for _ in range(20):
            busy.append(asyncio.create_task(engine.use(1, 10)))
            await pause(3)
        assert waiting.done()
        await asyncio.gather(*busy)

    asyncio.run(run())


async def test_a_version_that_waits_holds_up_only_what_would_keep_it_waiting():
    engine = Engine(capacity=2)
    holders = [asyncio.create_task(engine.use(*each)) for each in ((1, 300), (2, 900))]
    await pause(10)
    waiting = asyncio.create_task(engine.use(3, 1))
    await pause(1)
    late = asyncio.create_task(engine.use(1, 301))
    await asyncio.gather(engine.use(1, 20), engine.use(2, 100))
    assert not any(task.done() for task in [*holders, waiting, late])
    await waiting
    assert [task.done() for task in [*holders, late]] == [True, False, False]
    await asyncio.gather(*holders, late)
    assert engine.violations == []


def test_a_failed_load_is_tried_again():
    async def run():
        engine = Engine(capacity=1, failing=[1])
        with pytest.raises(OSError):  # noqa: PT011
            await engine.use(1, 0)
        await engine.use(1, 0)
        assert engine.held == [VersionId("p", 1)]

    asyncio.run(run())
