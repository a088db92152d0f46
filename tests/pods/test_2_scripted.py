"""Changes in place, rarer faults and Redis, in this order, with scripted engines."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pods.node import ADDRESS
from tests.pods.release import IMAGE, RESTRICTED, SHOWN
from tests.support import programs
from tests.support.adapters import CONFIG, tensors
from tests.support.scripted import assert_scripted

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
ASSIGNS_USERS = True
SCRIPTED = {"PYTHONPATH": "/shown:/shown/tests/support/altered", "ALTER_VLLM": "scripted"}


def step(client, policy):
    version = client.push(policy, tensors(mark := random.randint(1, 90)), CONFIG)
    for group in client.rollout([[1, 2], [3]], policy=policy, n=2, max_tokens=40):
        assert_scripted(group, {version: mark})


def works(release):
    with release.client(retry_seconds=600) as client:
        step(client, "check")


def end(pod, container, command):
    named = (each for each in pod.processes(container) if command in " ".join(each.cmdline()[1:3]))
    next(named).kill()


def head_is_replaced(release, old):
    release.wait("the status tells of it", lambda: not release.status().ready)
    release.wait_for_another_head(old)
    works(release)


def test_it_installs(release):
    other = {"image": IMAGE, "securityContext": RESTRICTED, "volumeMounts": [SHOWN]}
    sidecar = other | {"name": "beside", "command": ["sleep", "infinity"]}
    # Like a slow pull, for the pod that takes the file. Ray's default gives up after five minutes.
    wait = "if rm /shown/signals/slow; then sleep 360; fi"
    slow = other | {"name": "slow", "command": ["sh", "-c", wait]}
    release.deploy(
        env=[{"name": name, "value": value} for name, value in SCRIPTED.items()],
        ingressPods=release.values["ingressPods"] | {"sidecars": [sidecar]},
        worker=release.values["worker"] | {"initContainers": [slow]},
    )
    release.wait_until_ready()
    works(release)


def test_scaling_and_the_service_change_in_place(release):
    cluster, wanted = release.cluster(), {"type": "NodePort", "annotations": {"a": "b"}}
    release.deploy(maxReplicas=2, sequencesPerReplica=8, service=wanted)
    found = release.service()
    assert (found["spec"]["type"], found["metadata"]["annotations"]["a"]) == ("NodePort", "b")
    release.wait("the bound is new", lambda: release.answers().scale.max_replicas == 2)
    assert [*release.api.items("ray.io/v1", "RayCluster", release.namespace)] == [cluster]


def test_a_node_takes_one_replica(release):
    def is_kept_off():
        statuses = str([pod.found["status"].get("conditions") for pod in release.pods("gpu")])
        return "didn't match pod anti-affinity rules" in statuses

    with release.client() as client:
        client.reserve(2, seconds=1800, reservation_id="two")
        release.wait("the second pod has no node", is_kept_off)
        client.unreserve("two")


def test_a_head_without_its_dashboard_is_replaced(release):
    (head,) = release.pods("head")
    end(head, "ray", "dashboard/dashboard.py")
    release.wait("the status names it", lambda: "dashboard" in str(release.status().pods), 60)
    head_is_replaced(release, head)


def test_a_head_without_its_autoscalers_container_is_replaced(release):
    (head,) = release.pods("head")
    head.processes("autoscaler")[0].kill()
    release.wait(
        "the status names it", lambda: "autoscaler ended" in str(release.status().pods), 60
    )
    head_is_replaced(release, head)


@pytest.fixture(scope="module")
def redis(kubernetes):
    flags = "--bind", ADDRESS, "--protected-mode", "no", "--save", ""
    with programs.running(kubernetes.folder / "redis.log", "redis-server", *flags):
        yield {"redis": {"address": f"{ADDRESS}:6379"}}


def test_trainers_go_on_through_an_upgrade_and_replicas_outlive_a_head_with_redis(release, redis):
    changes = {"ray": release.values["ray"] | redis, "longestRolloutSeconds": 30}
    changes["worker"] = release.values["worker"] | {"onePerNode": False}
    assert release.replace_cluster(step, **changes) < 60
    release.wait("the old cluster has gone", lambda: len(release.status().pods) == 2)
    (head,), (replica,) = release.pods("head"), release.answers().replicas
    release.api.http.delete(head.path)
    head_is_replaced(release, head)
    assert [each.id for each in release.answers().replicas] == [replica.id]


def test_it_grows_with_a_restarted_autoscaler_and_waits_for_a_slow_pod(release, shown):
    (head,) = release.pods("head")
    end(head, "autoscaler", "bin/ray")
    (shown / "signals").mkdir()
    (shown / "signals").chmod(0o777)
    (shown / "signals/slow").touch()
    with release.client() as client, ThreadPoolExecutor(1) as pool:
        options = {"n": 8, "max_tokens": 90_000, "request_id": "load"}
        running = pool.submit(client.rollout, [[1], [2]], **options)
        first = release.wait("it has two", lambda: len(pods := release.pods("gpu")) == 2 and pods)
        release.wait("both serve", lambda: len(release.replicas()) == 2)
        assert (release.pods("gpu"), release.pods("head")) == (first, [head])
        assert not (shown / "signals/slow").exists()
        client.abort("load")
        running.result()
    release.uninstall()
