"""`rollserve kube`: a release, as Kubernetes sees it."""

import shlex
import sys
from typing import Annotated

import cyclopts
from cyclopts import Parameter

from rollserve.cli import tables
from rollserve.cli.output import Flag, show
from rollserve.kube.doctor import examine
from rollserve.kube.release import Release
from rollserve.kube.status import read_status

app = cyclopts.App(name="kube", help="Inspect a Helm release, or connect to it.")

_Name = Annotated[str, Parameter(help="RELEASE or NAMESPACE/RELEASE.")]
_Context = Annotated[str | None, Parameter(help="The kubeconfig's context. Default: its current.")]
_Json = Annotated[Flag, Parameter(help="Print JSON, for scripts.")]


@app.command
def status(
    release: _Name = "rollserve", /, *, context: _Context = None, json: _Json = False
) -> None:
    """Show the service and its pods, and why a pod is pending or crashing."""
    found = read_status(Release(release, context))
    show(json, found.wire(), tables.release(found))


@app.command
def doctor(
    release: _Name = "rollserve", /, *, context: _Context = None, json: _Json = False
) -> None:
    """Check the CRDs, the operator, the GPU nodes and the store's volume. Exits 1 on a failure."""
    found = examine(Release(release, context))
    show(json, {"findings": [finding.wire() for finding in found]}, tables.findings(found))
    if any(finding.verdict == "failed" for finding in found):
        sys.exit(1)


@app.command
def env(
    release: _Name = "rollserve",
    /,
    *,
    context: _Context = None,
    url: str | None = None,
    grpc: Flag = False,
) -> None:
    """Print the release's address and keys, for `eval "$(rollserve kube env)"`.

    Args:
        url: Use this address, such as that of a port-forward.
        grpc: Give the gRPC address.
    """
    found = Release(release, context)
    values = url or found.url("grpc" if grpc else "rest"), *found.read_keys()
    for name, value in zip(("URL", "API_KEY", "ADMIN_KEY"), values, strict=True):
        print(f"export ROLLSERVE_{name}={shlex.quote(value or '')}")
