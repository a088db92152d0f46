"""One Kubernetes node: containerd, a kubelet, kube-proxy and CoreDNS. It runs under `enter`."""

import hashlib
import io
import json
import shutil
import socket
import subprocess
import tarfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import programs
from tests.support.service import wait_for

NAME, ADDRESS = "node", "10.244.0.1"
_CONTAINERD = """
version = 2
root = "{home}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "maxOpenFiles": 20_000,
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
}
_BRIDGE = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True, "hairpinMode": True}
_BRIDGE["ipam"] = {"type": "host-local", "subnet": "10.244.0.0/24"}


def shell(command):
    subprocess.run(["bash", "-ec", command], check=True)


def prepare(folder):
    """Makes private the folders, cgroups and network that a node takes for its own."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run make test-pods"
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    shell("mount -t sysfs none /sys; mount -t tmpfs none /sys/fs/cgroup; mount -t tmpfs none /run")
    for _, point, kind, options, *_ in mounts:
        if kind.startswith("cgroup"):
            shell(f"mkdir -p {point}; mount -t {kind} -o {options} none {point}")
    for name in ("lib", "log"):
        shell(f"mkdir {folder}/{name}; mount --bind {folder}/{name} /var/{name}")
    (folder / "resolv.conf").write_text(f"nameserver {ADDRESS}\nsearch cluster.local\n")
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n")
    shell(
        f"for it in resolv.conf hosts; do mount --bind {folder}/$it /etc/$it; done;"
        f"mount --make-rshared /; hostname {NAME}; ip link set lo up;"
        f"ip link add pods type bridge; ip addr add {ADDRESS}/24 dev pods; ip link set pods up;"
        "ip route add 10.96.0.0/24 dev pods; echo 1 > /proc/sys/net/ipv4/ip_forward"
    )


def _archive(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def _pause_image():
    """The process that holds a pod's namespaces. Kubernetes' own is in a registry."""
    layer = _archive({"pause": Path(shutil.which("catatonit")).read_bytes()})
    config = {"os": "linux", "architecture": "amd64", "config": {"Entrypoint": ["/pause", "-P"]}}
    digest = f"sha256:{hashlib.sha256(layer).hexdigest()}"
    config["rootfs"] = {"type": "layers", "diff_ids": [digest]}
    manifest = [{"Config": "config", "Layers": ["layer"], "RepoTags": ["localhost/pause:1"]}]
    texts = {"manifest.json": manifest, "config": config}
    return _archive(
        {"layer": layer} | {name: json.dumps(it).encode() for name, it in texts.items()}
    )


@contextmanager
def running(kubernetes):
    """Loads `image.tar` from the home folder, where images also stay from run to run."""
    folder, config = kubernetes.folder, kubernetes.config("admin")
    (folder / "cni").mkdir()
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [_BRIDGE]}
    dns = f"bind {ADDRESS}\nkubernetes cluster.local {{\nkubeconfig {config} it\n}}"
    no_other = f"bind {ADDRESS}\ntemplate ANY ANY {{\nrcode NXDOMAIN\n}}"
    for name, text in {
        "containerd.toml": _CONTAINERD.format(home=Path.home(), folder=folder),
        "cni/pods.conflist": json.dumps(network),
        "kubelet.json": json.dumps(_KUBELET),
        "Corefile": f"cluster.local {{\n{dns}\n}}\n. {{\n{no_other}\n}}",
    }.items():
        (folder / name).write_text(text)
    with ExitStack() as stack:

        def start(name, *flags):
            stack.enter_context(programs.running(folder / f"{name}.log", name, *flags, cwd=folder))

        start("containerd", "--config=containerd.toml")
        wait_for(Path("/run/containerd/containerd.sock").exists)
        load = ["ctr", "--namespace=k8s.io", "images", "import"]
        subprocess.run([*load, "-"], input=_pause_image(), check=True)
        shell(f"cd; [ loaded -nt image.tar ] || {' '.join(load)} image.tar; touch loaded")
        start("kubelet", f"--kubeconfig={config}", "--config=kubelet.json", f"--node-ip={ADDRESS}")
        untouched = ("max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait")
        proxy = [f"--conntrack-{each}=0" for each in untouched]
        proxy += ["--proxy-mode=nftables", "--masquerade-all"]
        start("kube-proxy", f"--kubeconfig={config}", *proxy)
        start("coredns")
        wait_for(lambda: kubernetes.items("v1", "Node"))
        kubernetes.set_status(f"/api/v1/nodes/{NAME}", {"capacity": {"nvidia.com/gpu": "8"}})
        yield
