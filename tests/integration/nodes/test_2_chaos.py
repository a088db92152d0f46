"""The short form of `make chaos`."""

from tests.support import chaos
from tests.support.service import wait_for


async def test_nothing_is_lost_wrong_or_stale(cluster, client):
    chaos.grow(cluster)
    await chaos.run(cluster, rollouts=500, pushes=20, rounds=1)
    wait_for(lambda: not client.rollouts())
    assert any(line["event"] == "replica lost" for line in cluster.log())
