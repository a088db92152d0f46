"""What KubeRay's operator needs of the rendered chart, and what a platform team sets in it."""

import os
import subprocess

import pytest

from tests.support.chart import HelmError, environment, groups, render, service_spec
from tests.support.service import wait_for

KINDS = {"head": "head", "worker": "gpu", "ingressPods": "ingress"}


def pod(group, **values):
    return groups(service_spec(render(**values)))[group]["template"]


def test_worker_groups_are_as_the_operator_writes_them_back():
    beside = {"name": "a", "resources": {"limits": {"cpu": 2}}}
    asked = {"resources": {"requests": {"cpu": 0.5, "memory": "1Gi"}}, "sidecars": [beside]}
    group = groups(service_spec(render(worker=asked)))["gpu"]
    assert group["scaleStrategy"] == {}
    assert [each["resources"] for each in group["template"]["spec"]["containers"]] == [
        {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"nvidia.com/gpu": "1"}},
        {"limits": {"cpu": "2"}},
    ]


def test_the_autoscaler_waits_for_a_slow_pod_and_may_have_more_memory():
    asked = {"autoscaler": {"resources": {"limits": {"memory": "9Gi"}}}}
    options = service_spec(render(ray=asked))["rayClusterConfig"]["autoscalerOptions"]
    variables = {each["name"]: each["value"] for each in options["env"]}
    assert variables["RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S"] == "3600"
    assert options["resources"]["limits"] == {"memory": "9Gi"}


def test_the_autoscalers_shell_restarts_it_until_it_is_told_to_stop(tmp_path):
    script, starts = tmp_path / "restart.sh", tmp_path / "starts"
    script.write_text(render()["ConfigMap", "rollserve-autoscaler"]["data"]["restart.sh"])
    (tmp_path / "ray").write_text(f'#!/bin/sh\necho "$1" >> {starts}; exit 1')
    (tmp_path / "ray").chmod(0o755)
    variables = {"BASH_ENV": str(script), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", "-c", "ray kuberay-autoscaler"], env=variables) as shell:
        try:
            wait_for(lambda: starts.exists() and starts.read_text().count("autoscaler") > 1)
        finally:
            shell.terminate()


def test_the_heads_probes_ask_the_dashboard_and_the_autoscaler():
    ray = pod("head")["spec"]["containers"][0]
    for probe in ("startupProbe", "livenessProbe"):
        assert all(port in ray[probe]["exec"]["command"][-1] for port in (":8265/", ":44217/"))


def test_the_service_is_helms_own():
    asked = {"type": "LoadBalancer", "annotations": {"a": "b"}}
    service = render(service=asked)["Service", "rollserve-serve-svc"]
    assert service["spec"]["type"] == "LoadBalancer"
    assert service["metadata"]["annotations"] == {"a": "b"}


def test_workers_of_two_clusters_may_share_a_node():
    def kept_apart(**values):
        made = pod("gpu", **values)
        ((rule,),) = made["spec"]["affinity"]["podAntiAffinity"].values()
        assert rule["labelSelector"]["matchLabels"].items() <= made["metadata"]["labels"].items()
        return rule

    assert kept_apart() == kept_apart(maxReplicas=9) != kept_apart(head={"labels": {"a": "b"}})


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_pod_takes_its_own_settings(kind):
    probe, affinity = {"tcpSocket": {"port": 1}}, {"nodeAffinity": {"a": "b"}}
    asked = {
        "labels": {"team": "123"},
        "annotations": {"note": "a: {{ b"},
        "affinity": affinity,
        "priorityClassName": "high",
        "initContainers": [{"name": "first"}],
        "sidecars": [{"name": "beside"}],
        "probes": {"livenessProbe": probe},
    }
    pods = groups(service_spec(render(**{kind: asked})))
    metadata, spec = map(pods.pop(KINDS[kind])["template"].get, ("metadata", "spec"))
    assert (metadata["labels"]["team"], metadata["annotations"]["note"]) == ("123", "a: {{ b")
    assert affinity.items() <= spec["affinity"].items()
    assert (spec["priorityClassName"], spec["containers"][0]["livenessProbe"]) == ("high", probe)
    names = [each["name"] for each in spec["initContainers"] + spec["containers"]]
    assert names == ["first", "ray", "beside"]
    assert not any("team" in each["template"]["metadata"]["labels"] for each in pods.values())


def test_a_drain_may_take_one_pod_of_a_kind_at_a_time():
    def budgets(**values):
        return {
            name: each["spec"]["minAvailable"]
            for (kind, name), each in render(**values).items()
            if kind == "PodDisruptionBudget"
        }

    assert budgets() == {}
    assert budgets(minReplicas=3, ingressReplicas=4, head={"minAvailable": 1}) == {
        "rollserve-gpu": 2,
        "rollserve-ingress": 2,
        "rollserve-head": 1,
    }


def test_the_image_the_user_and_the_queue():
    digest = "sha256:" + "a" * 64
    spec = pod("gpu", image={"digest": digest}, runAsUser=None)["spec"]
    assert spec["containers"][0]["image"] == f"rollserve@{digest}"
    assert not spec["securityContext"].keys() & {"runAsUser", "runAsGroup", "fsGroup"}
    labels = render(queueName="rl")["RayService", "rollserve"]["metadata"]["labels"]
    assert labels["kueue.x-k8s.io/queue-name"] == "rl"


def test_routes_of_the_gateway_api():
    hosts = {"restHost": "a.example", "grpcHost": "b.example"}
    made = render(gateway=hosts | {"parentRefs": [{"name": "outer"}]})
    for kind, port in (("HTTPRoute", 8000), ("GRPCRoute", 9000)):
        (rule,) = made[kind, "rollserve"]["spec"]["rules"]
        assert rule["backendRefs"] == [{"name": "rollserve-serve-svc", "port": port}]
    with pytest.raises(HelmError, match="parentRefs"):
        render(gateway=hosts)


def test_a_downloaded_model_has_disk_and_every_compiled_kernel_is_cached():
    def requests(**values):
        return pod("gpu", **values)["spec"]["containers"][0]["resources"]["requests"]

    assert requests()["ephemeral-storage"] == "20Gi"
    assert "ephemeral-storage" not in requests(modelCache={"size": "1Ti"})
    assert environment(render(), "gpu")["FLASHINFER_WORKSPACE_BASE"].startswith("/compiled/")


def test_named_keys_reach_no_gpu_pod():
    pods = groups(service_spec(render(namedKeys={"existingSecret": "teams"})))
    assert {name for name, each in pods.items() if "teams" in str(each)} == {"head", "ingress"}


def test_redis_can_be_cleaned_up_after_an_uninstall():
    made = render(ray={"redis": {"address": "redis:6379"}}, huggingFace={"token": "a"})
    ray = groups(service_spec(made))["head"]["template"]["spec"]["containers"][0]
    secrets = [each["valueFrom"]["secretKeyRef"] for each in ray["env"] if "valueFrom" in each]
    assert [each["optional"] for each in secrets] == [True] * 3
    kept = made["ServiceAccount", "rollserve-head"]["metadata"]["annotations"]
    assert kept == {"helm.sh/resource-policy": "keep"}
