"""KubeRay's operator on a real cluster of one node. `make test-pods` gives it its namespaces."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import accelerate
import peft
import pytest

from tests.pods import node
from tests.pods.release import ASSIGNED, Release
from tests.support import models, programs
from tests.support.chart import ROOT
from tests.support.kubernetes import api_server

_ADMISSION = "admissionregistration.k8s.io/v1beta1"


def assign_users(kubernetes):
    """As OpenShift does, in namespaces with the label `assigns`. The user's group is root's."""
    users = f"Object.spec.securityContext{{runAsUser: {ASSIGNED}, fsGroup: {ASSIGNED}}}"
    change = {"expression": f"Object{{spec: Object.spec{{securityContext: {users}}}}}"}
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    match = {"resourceRules": [pods | {"operations": ["CREATE"]}]}
    match["namespaceSelector"] = {"matchLabels": {"assigns": "True"}}
    policy = {"matchConstraints": match, "failurePolicy": "Fail", "reinvocationPolicy": "Never"}
    policy["mutations"] = [{"patchType": "ApplyConfiguration", "applyConfiguration": change}]
    for kind, spec in {"Policy": policy, "PolicyBinding": {"policyName": "users"}}.items():
        made = {"apiVersion": _ADMISSION, "kind": f"MutatingAdmission{kind}", "spec": spec}
        kubernetes.create(made | {"metadata": {"name": "users"}})


@pytest.fixture(scope="session")
def shown(tmp_path_factory):
    """What pods see at /shown: the tiny model, the tests' helpers, and what a trainer needs."""
    (folder := tmp_path_factory.mktemp("shown")).chmod(0o755)
    for package in (ROOT / "tests", *(Path(each.__file__).parent for each in (accelerate, peft))):
        shutil.copytree(package, folder / package.name)
        for metadata in package.parent.glob(f"{package.name}-*.dist-info"):
            shutil.copytree(metadata, folder / metadata.name)
    return folder


@pytest.fixture(scope="session")
def base(shown):
    model = models.save_model(shown / "model", seed=0)
    node.shell(f"chmod -R a+rX {shown}")
    return model


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    node.prepare(folder := tmp_path_factory.mktemp("cluster"))
    crds = ["rayservices", "rayclusters", "rayjobs"]
    flags = f"--feature-gates=MutatingAdmissionPolicy=true --runtime-config={_ADMISSION}=true"
    with api_server(folder, crds, node.ADDRESS, flags) as made, ExitStack() as stack:
        assign_users(made)
        alone = [f"--kubeconfig={made.config('admin')}", "--leader-elect=false", "--secure-port=0"]
        for program, *flags in [
            ["kube-controller-manager", *alone, f"--root-ca-file={made.authority}"],
            ["kube-scheduler", *alone],
            [os.environ["KUBERAY_OPERATOR"], "--enable-leader-election=false"],
        ]:
            log = folder / f"{Path(program).name}.log"
            stack.enter_context(programs.running(log, program, *flags))
        with node.running(made):
            yield made


@pytest.fixture(scope="module")
def release(kubernetes, shown, base, request):
    return Release(kubernetes, shown, assigns_users=request.module.ASSIGNS_USERS)
