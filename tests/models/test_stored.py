"""Stores that a release wrote, with what it drew from each version, on today's engine."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.support.engine import real_cluster
from tests.support.in_process import request
from tests.support.models import TOLERANCE

STORES = Path(__file__).parents[1] / "stores"


@pytest.mark.parametrize(("kind", "versions"), [("adapters", 3), ("full", 4)])
async def test_each_version_in_parts_draws_what_it_drew(kind, versions, tmp_path):
    with tarfile.open(STORES / "format-1-parts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    drawn = json.loads((tmp_path / "drawn.json").read_text())[kind]
    assert len({tuple(each["logprobs"]) for each in drawn.values()}) >= versions - 1
    options = {"full_weights": kind == "full", "self_check": False}
    async with real_cluster(tmp_path / "model", tmp_path / kind, **options) as (_, door):
        client = door.client()
        stored = (await client.policy("p")).versions
        assert [f"p@{each.version}" for each in stored] == list(drawn)
        for reference, wanted in reversed(drawn.items()):
            if kind == "full":  # A fleet holds only the newest.
                version = await client.rollback("p", int(reference[2:]))
                reference = f"p@{version}"
            greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
            (group,) = (await door.run(request([[5, 6, 7, 8]], policy=reference, **greedy))).groups
            assert group.samples[0].token_ids == wanted["token_ids"]
            assert group.samples[0].logprobs == pytest.approx(wanted["logprobs"], abs=TOLERANCE)
