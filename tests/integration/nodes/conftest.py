"""One Ray cluster of a head and three workers, with scripted engines."""

import pytest

from tests.support import chaos, scripted_app
from tests.support.ray_cluster import RayCluster


@pytest.fixture(scope="package")
def cluster(base, model_folder):
    values = {"model": str(model_folder), "minReplicas": 0, "maxReplicas": 2}
    values |= {"sequencesPerReplica": 8, "scaleDownIdleSeconds": 12} | chaos.VALUES
    with RayCluster(scripted_app.PATH, **values) as made:
        for group in ("head", "gpu", "gpu", "gpu"):
            made.add_node(group)
        made.submit()
        made.wait_until_running()
        yield made


@pytest.fixture
def client(cluster):
    with cluster.client() as opened:
        yield opened
