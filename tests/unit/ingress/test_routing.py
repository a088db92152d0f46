from collections import Counter

from rollserve.core.inputs import ModelInput
from rollserve.ingress.routing import Load, Route, Router

REPLICAS = list("abcd")


def route(prompt, samples=8, cache=None, home=None):
    return Route(ModelInput.of(prompt), cache, home, Load(samples, samples * 100))


def prompt(seed, length=256):
    return [seed] * length


def place_all(router, routes):
    """They all run at once, and then end."""
    placed = []
    for each in routes:
        placed.append(router.choose(each, list(router.loads())))
        router.add_load(placed[-1], each.load, 1)
    for replica, each in zip(placed, routes, strict=True):
        router.add_load(replica, each.load, -1)
    return placed


def test_new_prompts_spread_evenly_also_behind_one_system_prompt():
    for start in ([], prompt(0, 2048)):
        routes = [route(start + prompt(seed)) for seed in range(1, 65)]
        counts = Counter(place_all(Router(lambda: REPLICAS), routes))
        assert max(counts.values()) - min(counts.values()) <= 1


def test_a_later_turn_returns_to_its_cache_but_only_on_the_same_version():
    router = Router(lambda: REPLICAS)
    first = place_all(router, [route(prompt(seed), 1) for seed in range(8)])
    for cache, returns in ((None, True), ("other", False)):
        later = [route(prompt(seed) + prompt(99), 1, cache) for seed in (7, 3, 1, 5)]
        assert (place_all(router, later) == [first[i] for i in (7, 3, 1, 5)]) == returns


def test_one_prompt_sent_many_times_stays_together_until_it_overloads():
    placed = place_all(Router(lambda: REPLICAS), [route(prompt(1), 1)] * 400)
    assert len(set(placed[:16])) == 1
    assert max(Counter(placed).values()) < 160


def test_ingresses_agree_on_a_sessions_home():
    routes = [route([1], 1, home=f"session-{index}") for index in range(20)]
    homes = [place_all(Router(each.copy), routes) for each in (REPLICAS, REPLICAS[::-1])]
    assert homes[0] == homes[1]
    assert len(set(homes[0])) > 2
