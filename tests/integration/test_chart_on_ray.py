from concurrent.futures import ThreadPoolExecutor

from tests.support.chart import EXAMPLES
from tests.support.models import assert_exact, with_adapter
from tests.support.ray_cluster import RayCluster
from tests.support.service import START_SECONDS


def test_the_rendered_chart_serves_a_push_and_a_rollout_on_real_vllm(base, model_folder):
    with RayCluster(**EXAMPLES["one-gpu"] | {"model": str(model_folder), "maxLoras": 1}) as cluster:
        cluster.add_node("head")
        cluster.submit()
        # As in an upgrade without spare GPUs, it takes traffic before it has a worker.
        cluster.wait_until_running()
        with cluster.client() as client, ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.rollout, [[5, 6]], max_tokens=2)
            cluster.add_node("gpu")
            assert_exact(base, waiting.result(START_SECONDS), 0)
            assert client.status().scale.min_replicas == 1
        for version, protocol in enumerate(["rest", "grpc"], 1):
            model = with_adapter(base, seed=version)
            with cluster.client(protocol) as client:
                assert client.push("p", model) == version
                groups = client.rollout(["The quick"], policy="p", n=2, max_tokens=8)
            assert_exact(model, groups, version)
        assert cluster.node_of(*cluster.pids("replica")) == 1
        assert cluster.node_of(*cluster.pids("ingress")) == 0
