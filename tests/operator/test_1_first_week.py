"""Install, scale, lose parts, upgrade and uninstall, in that order, with scripted engines."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.operator.kubelet import BRIDGE
from tests.support import programs
from tests.support.adapters import CONFIG, tensors
from tests.support.scripted import assert_scripted

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


def step(client, policy):
    version = client.push(policy, tensors(mark := random.randint(1, 90)), CONFIG)
    for group in client.rollout([[1, 2], [3]], policy=policy, n=2, max_tokens=40):
        assert_scripted(group, {version: mark})


def works(release):
    with release.client(retry_seconds=600) as client:
        step(client, "check")


def end(container, command):
    for process in container.processes():
        if any(command in each for each in process.cmdline()[1:2]):
            return process.kill()
    raise AssertionError(f"there is no {command}")


def head_is_replaced(release, old):
    release.wait("the status tells of it", lambda: not release.status().ready)
    release.wait("there is a new head", lambda: {*release.pods("head")} - {old})
    release.wait_until_ready()
    works(release)


def test_it_installs(release):
    sidecar = {"name": "beside", "image": "rollserve:scripted", "command": ["sleep", "infinity"]}
    sidecar["securityContext"] = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    pods = {"resources": {"requests": {"cpu": 0.5, "memory": "4Gi"}}, "sidecars": [sidecar]}
    release.deploy(image={"tag": "scripted"}, ingressPods=pods, runAsUser=None, minReplicas=0)
    release.wait_until_ready()
    works(release)


def test_scaling_and_the_service_change_in_place(release):
    cluster, wanted = release.cluster(), {"type": "NodePort", "annotations": {"a": "b"}}
    release.deploy(maxReplicas=2, sequencesPerReplica=8, service=wanted)
    found = release.service()
    assert (found["spec"]["type"], found["metadata"]["annotations"]["a"]) == ("NodePort", "b")
    release.wait("the bound is new", lambda: release.answers().scale.max_replicas == 2)
    assert [*release.api.items("ray.io/v1", "RayCluster", release.namespace)] == [cluster]


def test_load_takes_it_from_no_pod_to_two_with_a_restarted_autoscaler_and_a_slow_pull(release):
    (head,) = release.pods("head")
    end(head.containers["autoscaler"], "bin/ray")
    release.wait("it has no GPU pod", lambda: not release.pods("gpu"))
    assert release.status().ready
    release.kubelet.pull_seconds = [360, 0]
    with release.client() as client, ThreadPoolExecutor(1) as pool:
        options = {"n": 8, "max_tokens": 90_000, "request_id": "load"}
        running = pool.submit(client.rollout, [[1], [2]], **options)
        first = release.wait("it has two", lambda: len(pods := release.pods("gpu")) == 2 and pods)
        release.wait(
            "both serve", lambda: [r.state for r in client.status().replicas] == ["ready"] * 2
        )
        assert (release.pods("gpu"), release.pods("head")) == (first, [head])
        client.abort("load")
        running.result()
    release.wait("it has none again", lambda: not release.pods("gpu"))


def test_an_evicted_pod_loses_no_token(release):
    release.deploy(minReplicas=1, sequencesPerReplica=256)
    works(release)
    (pod,) = release.pods("gpu")
    with release.client(retry_seconds=0) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(client.rollout, [[1]], n=2, max_tokens=1500)
        release.wait("it runs", lambda: client.status().replicas[0].running_samples)
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        assert release.api.http.post(
            f"{pod.namespace}/pods/{pod.name}/eviction", json=eviction
        ).is_success
        release.wait("the pod has gone", lambda: not pod.thread.is_alive(), 60)
        (group,) = running.result()
        assert_scripted(group, {0: 0})
        release.wait("it is idle", lambda: not client.status().replicas[-1].running_samples)
        assert 0 < client.status().replicas[-1].generated_tokens < 3000


def test_a_head_without_its_dashboard_is_replaced(release):
    (head,) = release.pods("head")
    end(head.containers["ray"], "dashboard/dashboard.py")
    release.wait("the status names it", lambda: "dashboard" in str(release.status().pods), 60)
    head_is_replaced(release, head)


def test_a_head_without_its_autoscalers_container_is_replaced(release):
    (head,) = release.pods("head")
    head.containers["autoscaler"].signal(signal.SIGKILL)
    release.wait(
        "the status names it", lambda: "autoscaler ended" in str(release.status().pods), 60
    )
    head_is_replaced(release, head)


def test_trainers_go_on_through_an_upgrade_and_replicas_outlive_a_head_with_redis(
    release, tmp_path
):
    flags = "--bind", BRIDGE, "--protected-mode", "no", "--save", ""
    with programs.running(tmp_path / "log", "redis-server", *flags):
        ray = {"redis": {"address": f"{BRIDGE}:6379"}}
        changes = {"ray": ray, "longestRolloutSeconds": 30, "worker": {"labels": {"a": "b"}}}
        assert release.replace_cluster(step, **changes) < 60
        release.wait("the old cluster has gone", lambda: len(release.status().pods) == 2)
        (head,), (replica,) = release.pods("head"), release.answers().replicas
        release.api.http.delete(f"{head.namespace}/pods/{head.name}")
        head_is_replaced(release, head)
        assert [each.id for each in release.answers().replicas] == [replica.id]
        release.uninstall()
