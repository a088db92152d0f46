"""`make chaos`. Nothing is killed in the second half, so that a leak has time to show."""

import os
from statistics import median

import pytest

from tests.support import chaos, scripted_app
from tests.support.ray_cluster import RayCluster
from tests.support.service import wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(14_400)]
ROLLOUTS = int(os.environ.get("CHAOS_ROLLOUTS", 25_000))


@pytest.mark.parametrize("full", [True, False], ids=["full weights", "adapters"])
async def test_nothing_is_lost_wrong_or_stale_and_memory_is_level(base, model_folder, full):
    values = chaos.VALUES | {"model": str(model_folder), "fullWeights": full}
    with RayCluster(scripted_app.PATH, **values) as cluster:
        for group in ("head", "gpu", "gpu", "gpu"):
            cluster.add_node(group)
        chaos.grow(cluster)
        rollouts, pushes, rounds = (ROLLOUTS // 20, 100, 2) if full else (ROLLOUTS, 1000, 8)
        done = await chaos.run(cluster, rollouts, pushes, rounds, kills_until=0.5)
        with cluster.client() as client:
            wait_for(lambda: not client.rollouts())
        refused = {e["caller"] for e in cluster.log() if e.get("outcome") == "overloaded"}
    assert refused == {"api"}
    assert not full or done.deltas > pushes / 2
    lasting = set.intersection(*map(set, done.memory[60:]))
    early, late = (
        {name: median(each[name] for each in part) for name in lasting}
        for part in (done.memory[60:70], done.memory[90:])
    )
    growth = sorted((round(late[name] - early[name]), name) for name in lasting)
    print(f"MiB: {sum(early.values()):.0f}, then {sum(late.values()):.0f}; most: {growth[-5:]}")
    assert sum(late.values()) < 1.03 * sum(early.values())
    assert growth[-1][0] < 100
