"""Helm and `rollserve kube` against a real API server."""

import base64
import copy
import json
import os
import shutil
import subprocess

import pytest
import yaml

import rollserve
from rollserve.client.endpoint import find_endpoint
from tests.support.chart import CHART, EXAMPLES, ROOT, groups, helm
from tests.support.service import COMMAND

DEFAULTS = {"model": "org/model"}
ROLES = {f"{user}s": [{"kind": "User", "name": user}] for user in ("viewer", "trainer", "doctor")}


def pods(spec):
    """As KubeRay makes them: the head gets the autoscaler beside it."""
    for name, group in groups(spec).items():
        pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(group["template"])}
        pod["metadata"]["name"] = name
        if name == "head":
            security = spec["rayClusterConfig"]["autoscalerOptions"]["securityContext"]
            sidecar = {"name": "autoscaler", "image": "same", "securityContext": security}
            pod["spec"]["containers"].append(sidecar)
        yield pod


def installed(kubernetes, namespace):
    return kubernetes.items("ray.io/v1", "RayService", namespace)["rollserve"]


def made_keys(kubernetes, namespace):
    data = kubernetes.items("v1", "Secret", namespace).get("rollserve-keys", {}).get("data", {})
    return {name: base64.b64decode(value).decode() for name, value in data.items()}


@pytest.fixture
def kube(kubernetes, namespace):
    def run(user, command, *flags):
        environment = os.environ | {"KUBECONFIG": kubernetes.config(user), "COLUMNS": "300"}
        arguments = [COMMAND, "kube", command, f"{namespace}/rollserve", *flags]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.mark.parametrize("example", ["defaults", *EXAMPLES])
def test_install_upgrade_and_uninstall(kubernetes, namespace, tmp_path, example):
    values, where = EXAMPLES.get(example, DEFAULTS), ["--namespace", namespace]
    assert "rollserve generate" in helm("install", "rollserve", CHART, *where, values=values)
    first, keys = installed(kubernetes, namespace), made_keys(kubernetes, namespace)
    assert len(set(keys.values())) == (0 if "existingSecret" in values else 2)
    hook = yaml.safe_load(helm("get", "hooks", "rollserve", *where))
    for pod in [*pods(first["spec"]), hook]:
        kubernetes.create(pod, namespace, dryRun="All")

    bumped = shutil.copytree(CHART, tmp_path / "chart")
    (bumped / "Chart.yaml").write_text(
        (CHART / "Chart.yaml").read_text().replace("version: 0", "version: 9")
    )
    helm("upgrade", "rollserve", bumped, *where, values=values)
    second = installed(kubernetes, namespace)
    assert second["metadata"]["labels"]["helm.sh/chart"].startswith("rollserve-9.")
    assert (second["spec"], second["metadata"]["generation"]) == (first["spec"], 1)

    helm("upgrade", "rollserve", bumped, *where, values=values | {"maxReplicas": 77})
    third = installed(kubernetes, namespace)["spec"]
    assert "max_replicas: 77" in third["serveConfigV2"]
    assert third["rayClusterConfig"] == first["spec"]["rayClusterConfig"]
    assert made_keys(kubernetes, namespace) == keys

    helm("uninstall", "rollserve", *where)
    assert not kubernetes.items("ray.io/v1", "RayService", namespace)
    claims = kubernetes.items("v1", "PersistentVolumeClaim", namespace)
    assert list(claims) == ([] if "store" in values else ["rollserve-store"])
    helm("install", "rollserve", CHART, *where, values=values)


def test_the_namespace_refuses_a_pod_that_is_not_restricted(kubernetes, namespace):
    pod = {"metadata": {"name": "p"}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kubernetes.create(pod | {"apiVersion": "v1", "kind": "Pod"}, namespace, dryRun="All")


@pytest.mark.parametrize("name", ["one-gpu", "tensor-parallel-8", "trainer-job"])
def test_the_manifests_apply(kubernetes, namespace, name):
    for each in yaml.safe_load_all((ROOT / f"manifests/{name}.yaml").read_text()):
        made = kubernetes.create(each, namespace)
        if made["kind"] == "Job":
            pod = {"apiVersion": "v1", "kind": "Pod", **made["spec"]["template"]}
            kubernetes.create(pod | {"metadata": {"name": "job"}}, namespace, dryRun="All")


def test_status_says_why_pods_do_not_run(kubernetes, namespace, kube):
    helm("install", "rollserve", CHART, "-n", namespace, values=DEFAULTS | {"rbac": ROLES})
    assert "KubeRay has not taken it up" in kube("viewer", "status").stdout
    head, gpu, ingress = pods(installed(kubernetes, namespace)["spec"])
    container = {"name": "ray", "image": "i", "imageID": "", "ready": False, "restartCount": 3}
    container["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
    killed = {"lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}
    unplaced = {"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}
    kubernetes.create(
        head, namespace, {"phase": "Running", "containerStatuses": [container | killed]}
    )
    kubernetes.create(gpu, namespace, {"conditions": [unplaced]})
    about = kubernetes.create(ingress, namespace)["metadata"]
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "e"}, "type": "Warning"}
    event["involvedObject"] = {key: about[key] for key in ("name", "namespace", "uid")}
    kubernetes.create(event | {"message": "MountVolume failed [red]"}, namespace)
    parts = {"serveDeploymentStatuses": {"Replica": {"status": "UPDATING", "message": "waiting"}}}
    kubernetes.set_status(
        f"/apis/ray.io/v1/namespaces/{namespace}/rayservices/rollserve",
        {"pendingServiceStatus": {"applicationStatuses": {"rollserve": parts}}},
    )

    found = json.loads(kube("viewer", "status", "--json").stdout)
    assert [list(each.values()) for each in found["deployments"]] == [
        ["pending", "Replica", "UPDATING", "waiting"]
    ]
    problems = {pod["role"]: pod["problem"] for pod in found["pods"]}
    assert problems == {
        "head": "ray ended with code 137 (OOMKilled); raise its memory in the chart's resources",
        "gpu": "no node fits: Insufficient nvidia.com/gpu",
        "ingress": "MountVolume failed [red]",
    }
    table = kube("doctor", "status").stdout
    assert all(problem in table for problem in problems.values())
    assert "forbidden" in kube("nobody", "status").stderr


def test_doctor_names_what_is_missing(kubernetes, namespace, kube):
    def examine(user="doctor"):
        done = kube(user, "doctor", "--json")
        found = {each["check"]: each for each in json.loads(done.stdout)["findings"]}
        assert done.returncode == any(each["verdict"] == "failed" for each in found.values())
        return {name: f"{each['verdict']}: {each['detail']}" for name, each in found.items()}

    def add_node(name, gpus, **spec):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec}
        kubernetes.create(node, status={"allocatable": {"nvidia.com/gpu": str(gpus)}})

    def set_operator(version):
        path = f"/apis/apps/v1/namespaces/{namespace}/deployments"
        kubernetes.http.delete(f"{path}/operator")
        labels = {"app.kubernetes.io/component": "kuberay-operator"}
        pod = {"containers": [{"name": "c", "image": f"mirror:5000/kuberay/operator:{version}"}]}
        spec = {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        made = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "operator"}}
        kubernetes.create(made | {"spec": spec}, namespace, {"replicas": 1, "readyReplicas": 1})

    bare = examine("admin")
    assert [detail.partition(":")[0] for detail in bare.values()] == ["ok", *["failed"] * 3]
    assert "no default storage class" in bare["store"]

    values = DEFAULTS | {"rbac": ROLES, "tensorParallelSize": 4}
    helm("install", "rollserve", CHART, "-n", namespace, values=values)
    set_operator("v1.5.1")
    add_node("small", 2)
    found = examine()
    assert "older than 1.6" in found["operator"]
    assert "needs 4 nvidia.com/gpu on one node, and the most is 2" in found["GPU nodes"]
    add_node("tainted", 8, taints=[{"key": "team", "effect": "NoSchedule"}])
    assert "has the taint team" in examine()["GPU nodes"]

    set_operator("v1.10.0")
    add_node("fine", 4, taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
    claim = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/rollserve-store"
    kubernetes.set_status(claim, {"phase": "Bound"})
    assert all(detail.startswith("ok") for detail in examine().values())
    assert examine("viewer")["GPU nodes"].startswith("warning: not checked")


def test_a_trainer_connects_by_name(kubernetes, namespace, kube, monkeypatch):
    values = DEFAULTS | {
        "rbac": ROLES,
        "ingress": {"grpc": {"host": "g.example", "tlsSecret": "t"}},
    }
    helm("install", "rollserve", CHART, "-n", namespace, values=values)
    keys = made_keys(kubernetes, namespace)
    assert "port-forward service/rollserve-serve-svc 8000" in kube("trainer", "env").stderr
    assert "secrets" in kube("viewer", "env", "--url", "http://a").stderr
    assert kube("trainer", "env", "--grpc").stdout.split()[1::2] == [
        "ROLLSERVE_URL=grpcs://g.example",
        f"ROLLSERVE_API_KEY={keys['api-key']}",
        f"ROLLSERVE_ADMIN_KEY={keys['admin-key']}",
    ]

    monkeypatch.setenv("KUBECONFIG", kubernetes.config("trainer"))
    helm(
        "upgrade",
        "rollserve",
        CHART,
        "-n",
        namespace,
        "--kubeconfig",
        kubernetes.config("admin"),
        values=values | {"service": {"type": "LoadBalancer"}},
    )
    service = kubernetes.path("v1", "Service", namespace) + "/rollserve-serve-svc"
    kubernetes.set_status(service, {"loadBalancer": {"ingress": [{"ip": "2001:db8::1"}]}})
    found = find_endpoint(f"kube://{namespace}/rollserve", None, None)
    assert (found.url, found.admin_key) == ("http://[2001:db8::1]:8000", keys["admin-key"])
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    found = find_endpoint(f"kube+grpc://{namespace}/rollserve", None, None)
    assert found.url == f"grpc://rollserve-serve-svc.{namespace}.svc:9000"

    monkeypatch.setenv("KUBECONFIG", kubernetes.config("admin"))
    with pytest.raises(rollserve.NotFoundError, match="no release 'other'"):
        rollserve.Client(f"kube://{namespace}/other")
