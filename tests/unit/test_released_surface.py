from pathlib import Path

import pytest

from tests.support.chart import CHART
from tests.support.surface import surface

RECORDS = sorted((Path(__file__).parents[1] / "released").glob("*.txt"))


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.stem)
def test_all_that_was_released_is_still_there(record):
    released = set(record.read_text().splitlines())
    kinds = {"sdk", "cli", "variable", "route", "body", "rpc", "proto", "helm"}
    assert {line.split()[0] for line in released} == kinds
    assert sorted(released - set(surface(CHART))) == []
