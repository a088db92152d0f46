import asyncio
from collections import Counter
from contextlib import AsyncExitStack

from prometheus_client import CollectorRegistry
from prometheus_client import Counter as Meter

from rollserve.ingress.routing import Load, Route, Router
from rollserve.registry.metrics import FleetMetrics

REPLICAS = list("abcd")


def route(prompt, samples=8, cache=None, home=None):
    return Route(prompt, cache, home, Load(samples, samples * 100))


def prompt(seed, length=256):
    return [seed] * length


async def place_all(stack, router, routes):
    return [(await stack.enter_async_context(router.place(each, 10**6))).replica for each in routes]


async def test_new_prompts_spread_evenly_also_behind_one_system_prompt():
    for start in ([], prompt(0, 2048)):
        async with AsyncExitStack() as stack:
            routes = [route(start + prompt(seed)) for seed in range(1, 65)]
            counts = Counter(await place_all(stack, Router(lambda: REPLICAS), routes))
        assert max(counts.values()) - min(counts.values()) <= 1


async def test_a_later_turn_returns_to_its_cache_but_only_on_the_same_version():
    router = Router(lambda: REPLICAS)
    async with AsyncExitStack() as stack:
        first = await place_all(stack, router, [route(prompt(seed), 1) for seed in range(8)])
    for cache, returns in ((None, True), ("other", False)):
        async with AsyncExitStack() as stack:
            later = [route(prompt(seed) + prompt(99), 1, cache) for seed in (7, 3, 1, 5)]
            assert (
                await place_all(stack, router, later) == [first[i] for i in (7, 3, 1, 5)]
            ) == returns


async def test_one_prompt_sent_many_times_stays_together_until_it_overloads():
    async with AsyncExitStack() as stack:
        placed = await place_all(stack, Router(lambda: REPLICAS), [route(prompt(1), 1)] * 400)
    assert len(set(placed[:16])) == 1
    assert max(Counter(placed).values()) < 160


async def test_ingresses_agree_on_a_sessions_home():
    homes = []
    for replicas in (REPLICAS, REPLICAS[::-1]):
        async with AsyncExitStack() as stack:
            routes = [route([1], 1, home=f"session-{index}") for index in range(20)]
            homes.append(await place_all(stack, Router(lambda replicas=replicas: replicas), routes))
    assert homes[0] == homes[1]
    assert len(set(homes[0])) > 2


async def test_groups_wait_in_order_while_every_replica_is_full():
    router, order = Router(lambda: ["a"]), []

    async def draw(index):
        async with router.place(route([1]), full_at=8):
            order.append((index, router.waiting_samples))
            await asyncio.sleep(0.01)

    await asyncio.gather(*map(draw, range(4)))
    assert order == [(0, 0), (1, 16), (2, 8), (3, 0)]


def test_the_fleets_counts_outlast_a_replica_and_count_a_repeated_report_once():
    tally, meters = FleetMetrics(lambda: 0), CollectorRegistry()
    meter = Meter("tokens", "", registry=meters)
    for source, more in (("a", 5), ("a", 0), ("a", 2), ("b", 0)):
        meter.inc(more)
        tally.add(source, meters.collect())
    ((sample,),) = (family.samples for family in tally.families(replicas=["b"]))
    assert (sample.name, sample.value) == ("tokens_total", 14)
