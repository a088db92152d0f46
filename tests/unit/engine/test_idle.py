"""The device's wait for the host, which sets the length of bursts, in pretended time."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from rollserve.engine.messages import StepKind, StepPlan
from rollserve.engine.runner import bursts, runner, tools

SCHEDULING, PREFILL, LAYOUT, BURST = 1, 20, 300, 4000


@pytest.mark.parametrize(
    ("kind", "idle"), [(StepKind.BURST, SCHEDULING + LAYOUT), (StepKind.MIXED, LAYOUT)]
)
def test_a_burst_reports_the_wait_since_the_work_before_it(monkeypatch, kind, idle):
    spent, ids = [], np.zeros((1, 1), int)

    def taking(seconds, result):
        return lambda *_: spent.append(seconds) or result

    output = ModelRunnerOutput(["a"], {"a": 0}, [[0]], LogprobsLists(ids, ids, ids[0]))
    first = SimpleNamespace(get_output=lambda: output)
    burst = SimpleNamespace(run=taking(BURST, (ids[None, None], ids[None, None], None)))
    monkeypatch.setattr(tools, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
    monkeypatch.setattr(runner, "Options", MagicMock())
    monkeypatch.setattr(runner._Stock, "__init__", lambda *_: None)
    monkeypatch.setattr(runner._Stock, "sample_tokens", taking(PREFILL, first))
    monkeypatch.setattr(bursts, "Burst", taking(LAYOUT, burst))
    ours = runner.ModelRunner(MagicMock(), device := torch.device("cpu"))
    ours.sampler, ours.req_states, ours.execute_model_state = (MagicMock() for _ in range(3))
    ours.device, ours._plan = device, StepPlan(kind, ends={"a": 2})
    spent.append(SCHEDULING)
    report = ours.sample_tokens(None).get_output().rollserve
    assert (report.idle_seconds, report.burst_seconds) == (idle, BURST)
