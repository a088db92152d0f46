"""Servers and tools that some tests need: from PATH, or else from conda-forge or Debian."""

import functools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

_PREFIX = Path(sys.prefix) / "programs"
_DEBIAN = {"promtool": "prometheus"}
_CONDA = {
    "etcd": "etcd",
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "kube-controller-manager": "kubernetes-server",
    "kube-proxy": "kubernetes-server",
    "kube-scheduler": "kubernetes-server",
    "redis-server": "redis-server",
    "weed": "seaweedfs",
}
_NODE = {"coredns": "coredns", "kubelet": "kubernetes-node"}  # Only `make test-pods` needs these.
_CONDA_PREFIXES = {"conda": _CONDA, "node": _NODE}


@functools.cache
def find(name):
    """Skips the test if the program cannot be had."""
    prefix = _PREFIX / next(
        (each for each, names in _CONDA_PREFIXES.items() if name in names), name
    )
    path = os.pathsep.join([os.environ["PATH"], str(prefix / "bin"), str(prefix / "usr/bin")])
    if not shutil.which(name, path=path):
        _install(name, prefix)
    return shutil.which(name, path=path) or pytest.skip(f"needs {name} on PATH")


def _install(name, prefix):
    if (packages := _CONDA_PREFIXES.get(prefix.name)) and shutil.which("micromamba"):
        channel = ["--override-channels", "--channel", "conda-forge"]
        command = ["micromamba", "create", "-q", "-y", "-p", prefix, *channel]
        subprocess.run([*command, *{*packages.values()}])  # One solve for all takes no longer.
    elif name in _DEBIAN and shutil.which("apt-get"):
        # Unpacked, not installed, so it needs no root and starts no service.
        prefix.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", "-qq", _DEBIAN[name]], cwd=prefix)
        for package in prefix.glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, prefix])


@contextmanager
def running(log, name, *arguments, **options):
    with log.open("w") as output:
        command = [find(name), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":  # Fetches them for tests that have no network.
    for wanted in sys.argv[1:]:
        find(wanted)
