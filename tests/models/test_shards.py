"""Tensor parallelism without a second device: each rank's adapter against its share of B·A."""

import json
import subprocess
import sys

import pytest

from tests.support.families import FAMILIES

IN_CI = ["Qwen3-Next", "Granite 4"]
# With one group of state, as both have here.
COPIED = ("Granite 4", "Nemotron-H")


@pytest.mark.parametrize("names", [IN_CI, pytest.param(list(FAMILIES), marks=pytest.mark.long)])
def test_with_2_4_and_8_ranks_each_adapter_is_cut_as_its_layer_or_refused(names):
    printed = subprocess.check_output([sys.executable, "-m", "tests.support.shards", *names])
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith(b'{"')]
    refused = {name: [*FAMILIES[name].refused, *["in_proj"] * (name in COPIED)] for name in names}
    assert lines == [{name: {"wrong": [], "refused": refused[name]}} for name in names]
