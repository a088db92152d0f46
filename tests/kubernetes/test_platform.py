"""What KubeRay's operator needs of the rendered chart, and what a platform team sets in it."""

import os
import subprocess

import pytest

from tests.support.chart import EXAMPLES, HelmError, environment, groups, render, service_spec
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
    assert requests(fullWeights=True)["ephemeral-storage"] == "40Gi"
    assert requests(fullWeights=True, modelCache={"size": "1Ti"})["ephemeral-storage"] == "20Gi"
    assert environment(render(), "gpu")["FLASHINFER_WORKSPACE_BASE"].startswith("/compiled/")


@pytest.mark.parametrize("secret", ["teams", "rollserve-keys"])
def test_keys_reach_no_gpu_pod(secret):
    pods = groups(service_spec(render(namedKeys={"existingSecret": "teams"})))
    assert {name for name, each in pods.items() if secret in str(each)} == {"head", "ingress"}


def test_new_keys_change_no_pod():
    assert service_spec(render(apiKey="a", adminKey="b")) == service_spec(render())


def test_a_root_is_read_only_and_the_home_is_a_volume():
    def writable(**values):
        spec = service_spec(render(**values))
        rays = [each["template"]["spec"]["containers"][0] for each in groups(spec).values()]
        for each in (containers := [*rays, spec["rayClusterConfig"]["autoscalerOptions"]]):
            assert [mount["mountPath"] for mount in each["volumeMounts"]].count("/tmp") == 1
        return {not each["securityContext"]["readOnlyRootFilesystem"] for each in containers}

    assert writable() == writable(volumeMounts=[{"name": "own", "mountPath": "/tmp"}]) == {False}
    assert writable(readOnlyRoot=False) == {True}
    assert environment(render(), "head")["HOME"] == "/tmp"


def test_the_production_example_has_no_plain_way_in_and_keeps_its_head():
    made = render(**EXAMPLES["production"])
    assert made["Service", "rollserve-serve-svc"]["spec"]["type"] == "ClusterIP"
    assert all(made["Ingress", f"rollserve-{each}"]["spec"]["tls"] for each in ("rest", "grpc"))
    assert made["PodDisruptionBudget", "rollserve-head"]["spec"]["minAvailable"] == 1


def test_redis_can_be_cleaned_up_after_an_uninstall():
    made = render(ray={"redis": {"address": "redis:6379"}}, huggingFace={"token": "a"})
    head = groups(service_spec(made))["head"]["template"]["spec"]
    (ray,) = head["containers"]
    secrets = [each["valueFrom"]["secretKeyRef"] for each in ray["env"] if "valueFrom" in each]
    secrets += [each["secret"] for each in head["volumes"] if "secret" in each]
    assert [each["optional"] for each in secrets] == [True] * 2
    kept = made["ServiceAccount", "rollserve-head"]["metadata"]["annotations"]
    assert kept == {"helm.sh/resource-policy": "keep"}
