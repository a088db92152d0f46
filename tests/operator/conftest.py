"""KubeRay's real operator on a real control plane. `make test-operator` gives it its namespaces."""

import os
import signal
import socket
from contextlib import ExitStack

import pytest

from tests.operator.kubelet import BRIDGE, Kubelet, shell
from tests.operator.release import Release
from tests.support import models, programs
from tests.support.chart import ROOT
from tests.support.kubernetes import api_server

OFFLINE = {"HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}


def add_node(kubernetes, name, gpus):
    room = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "99"}
    room["nvidia.com/gpu"] = str(gpus)
    taints = [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] if gpus else []
    node = {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}}
    status = {"capacity": room, "allocatable": room}
    status["addresses"] = [{"type": "InternalIP", "address": BRIDGE}]
    status["conditions"] = [{"type": "Ready", "status": "True"}]
    kubernetes.create(
        node | {"apiVersion": "v1", "kind": "Node", "spec": {"taints": taints}}, status=status
    )


@pytest.fixture(scope="session")
def shown(tmp_path_factory):
    """What pods see of this machine: the tiny model."""
    (folder := tmp_path_factory.mktemp("shown")).chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def base(shown):
    model = models.save_model(shown / "model", seed=0)
    shell(f"chmod -R a+rX {shown}")
    return model


@pytest.fixture(scope="session")
def kubelet(tmp_path_factory, shown, base):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run make test-operator"
    shell(
        "ip link set lo up; mkdir -p /run/netns; mount -t tmpfs none /run/netns;"
        f"ip link add pods type bridge; ip addr add {BRIDGE}/24 dev pods; ip link set pods up;"
        "ip route add 10.96.0.0/24 dev pods; echo 1 > /proc/sys/net/ipv4/ip_forward"
    )
    folder = tmp_path_factory.mktemp("cluster")
    crds = ["rayservices", "rayclusters", "rayjobs"]
    with api_server(folder, crds, BRIDGE) as kubernetes, ExitStack() as stack:
        for number, gpus in enumerate([0, 8, 8, 8, 8]):
            add_node(kubernetes, f"node-{number}", gpus)
        alone = ["--leader-elect=false", "--secure-port=0"]
        proxy = ["--proxy-mode=nftables", "--masquerade-all", "--hostname-override=node-0"]
        proxy += ["--conntrack-max-per-core=0", "--conntrack-tcp-timeout-established=0"]
        for name, flags in {
            "kube-controller-manager": [*alone, "--controllers=*,-node-lifecycle-controller"],
            "kube-scheduler": alone,
            "kube-proxy": [*proxy, "--conntrack-tcp-timeout-close-wait=0"],
        }.items():
            config = f"--kubeconfig={kubernetes.config('admin')}"
            stack.enter_context(programs.running(folder / f"{name}.log", name, config, *flags))
        today = OFFLINE | {"PYTHONPATH": f"{ROOT}/service"}
        scripted = f"{ROOT}/service:{ROOT}:{ROOT}/tests/support/altered"
        images = {
            "rollserve:today": today,
            "rollserve:scripted": today | {"PYTHONPATH": scripted, "ALTER_VLLM": "scripted"},
        }
        made = Kubelet(kubernetes, images, [str(ROOT), str(shown)])
        operator = os.environ["KUBERAY_OPERATOR"], "--enable-leader-election=false"
        stack.enter_context(programs.running(folder / "operator.log", *operator))
        yield made
        made.stopped = True


@pytest.fixture(scope="module")
def release(kubelet, shown):
    yield Release(kubelet, shown / "model")
    for pod in kubelet.pods.values():
        for container in pod.containers.values():
            container.signal(signal.SIGKILL)
