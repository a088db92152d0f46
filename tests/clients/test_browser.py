"""A report of 10,000 samples in headless Chromium."""

import html
import os
import random
import re
import subprocess

import pytest

from rollserve.evaluation.report import Item, write_report
from rollserve.evaluation.results import SavedGroup
from tests.support.programs import find

pytestmark = pytest.mark.long

HOSTILE = "</script><script>document.title = 'taken'</script><img src=x onerror=alert(1)>"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --virtual-time-budget=60000 --dump-dom"""


def test_a_large_report_opens_and_a_models_script_stays_text(tmp_path):
    chance = random.Random(0)

    def sample():
        ids = list(HOSTILE.encode()) + chance.choices(range(32, 127), k=500)
        spans = [{"version": 3, "start": 0, "end": len(ids)}]
        logprobs = [-chance.expovariate(1) for _ in ids]
        return {"token_ids": ids, "logprobs": logprobs, "versions": spans}

    def group(line):
        timing = {"started_at": line / 10, "queued": 1, "decode": 3, "replica": HOSTILE}
        samples = [sample() | {"finish_reason": "length", "reward": line % 2} for _ in range(8)]
        return SavedGroup(line=line, id=HOSTILE, samples=samples, timing=timing)

    with (path := tmp_path / "report.html").open("w") as file:
        items = (Item.of_group(group(line)) for line in range(1250))
        write_report(file, "run", items, lambda ids: bytes(ids).decode())
    flags = [
        *FLAGS.split(),
        f"--user-data-dir={tmp_path}/profile",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [find("chromium"), *flags, path.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "<title>run</title>" in page
    assert "<img" not in page
    for expected in ("10000 samples", "1 to 20 of 10000", "queued 25%", "<b>v3</b>"):
        assert expected in page
    tokens = re.findall(r'<span title="logprob [^>]*rgba[^>]*>(.*?)</span>', page)
    assert html.unescape("".join(tokens)).startswith(HOSTILE)
