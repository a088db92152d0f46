"""The SDK of the first release, taken from git, against today's service."""

import json
import os
import subprocess
import sys

import pytest

from rollserve import Group
from tests.support.chart import ROOT
from tests.support.models import assert_exact, with_adapter


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_the_released_sdk_works(service, released, base, name, tmp_path, protocol):
    (model := with_adapter(base, seed=1)).save_pretrained(tmp_path)
    url = service.url if protocol == "rest" else f"grpc://{service.grpc_address}"
    program = [sys.executable, "-P", ROOT / "tests/support/released_sdk.py", url, name, tmp_path]
    printed = subprocess.check_output(program, env=os.environ | {"PYTHONPATH": str(released)})
    groups = [Group(**group) for group in json.loads(printed)]
    assert [len(group.samples) for group in groups] == [2] * 4
    assert_exact(model, groups, 1)
