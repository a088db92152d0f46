"""The SDK of the first release, taken from git, against today's service."""

import json
import os
import subprocess
import sys

import pytest

from rollserve import Group
from tests.support.chart import ROOT
from tests.support.models import assert_exact, with_adapter

RELEASE = "3abe190"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "service"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "service"


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_the_released_sdk_works(service, released, base, name, tmp_path, protocol):
    (model := with_adapter(base, seed=1)).save_pretrained(tmp_path)
    url = service.url if protocol == "rest" else f"grpc://{service.grpc_address}"
    program = [sys.executable, "-P", ROOT / "tests/support/released_sdk.py", url, name, tmp_path]
    printed = subprocess.check_output(program, env=os.environ | {"PYTHONPATH": str(released)})
    groups = [Group(**group) for group in json.loads(printed)]
    assert [len(group.samples) for group in groups] == [2] * 4
    assert_exact(model, groups, 1)
