import httpx

from tests.support.models import assert_exact, with_adapter
from tests.support.ray_cluster import RayCluster
from tests.support.service import wait_for


def test_the_rendered_chart_serves_a_push_and_a_rollout_on_real_vllm(base, model_folder):
    with RayCluster(model=str(model_folder), maxLoras=1) as cluster:
        cluster.add_node("head")
        cluster.add_node("gpu")
        cluster.submit()
        cluster.wait_until_running()
        wait_for(lambda: httpx.get(f"{cluster.url}/readyz", trust_env=False).is_success)
        for version, protocol in enumerate(["rest", "grpc"], 1):
            model = with_adapter(base, seed=version)
            with cluster.client(protocol) as client:
                assert client.push("p", model) == version
                groups = client.rollout(["The quick"], policy="p", n=2, max_tokens=8)
            assert_exact(model, groups, version)
        assert cluster.node_of(*cluster.pids("replica")) == 1
        assert cluster.node_of(*cluster.pids("ingress")) == 0
