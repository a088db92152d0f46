"""What a replica checks before it takes traffic."""

import os
import re
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import vllm
from safetensors.numpy import load

from rollserve.core.columns import Columns
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk
from rollserve.core.model import OWN_LAYERS, Module
from rollserve.engine import config, selfcheck
from rollserve.errors import StartError
from rollserve.settings import Settings
from rollserve.weights import adapters
from rollserve.weights.tensors import TensorFile
from tests.support.adapters import RECORD
from tests.support.models import save_model


@pytest.fixture
def configured(tmp_path):
    save_model(tmp_path, seed=0)

    def configure(**given):
        return config.configure(Settings(model=str(tmp_path), **given), tmp_path, 0)

    with mock.patch.dict(os.environ):
        yield configure


@pytest.mark.parametrize("other", ["0.20.2", "0.32.1", "0.36.0+cpu"])
def test_another_release_is_refused(configured, monkeypatch, other):
    monkeypatch.setattr(vllm, "__version__", other)
    with pytest.raises(StartError, match=re.escape(f"needs vLLM 0.32.0, and {other} is installed")):
        configured()


@pytest.mark.parametrize(
    ("given", "seen"), [({}, False), ({"gdn_prefill_backend": "flashinfer"}, True)]
)
def test_vllm_sees_an_installed_flashinfer_only_if_it_is_asked_for(tmp_path, given, seen):
    (tmp_path / "flashinfer.py").touch()
    (tmp_path / "flashinfer_cubin.py").touch()
    program = f"""
from rollserve.engine import processes
from vllm.utils.flashinfer import has_flashinfer
processes.prepare({given})
print(has_flashinfer())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split()[-1] == str(seen)


def test_each_kind_of_layer_has_a_probe_of_its_own():
    probed = {}
    for kind, modules in selfcheck.kinds_of_layer(RECORD).items():
        weights = TensorFile([selfcheck.probe_adapter(modules)])
        probed[kind] = [
            each.module for each in adapters.plan(selfcheck.PROBE_CONFIG, weights, RECORD)
        ]
    assert probed == {
        "model.layers.*.q_proj": ["model.layers.0.q_proj"],
        "model.layers.*.up_proj": ["model.layers.0.up_proj"],
    }


@pytest.mark.parametrize(
    ("during", "after", "passes"),
    [
        (-2, -1, True),
        (-2, -1.01, True),
        (-1, -1, False),
        (-2, -2, False),
        (-1.01, -0.99, False),
        (-2, float("nan"), False),
    ],
)
async def test_a_probe_must_change_logprobs_and_leave_no_trace(during, after, passes):
    logprobs = iter([-1, -1, during, -1, after])

    async def draw(request_id, job, sample, loaded):
        yield Chunk(0, Columns.of(token_ids=[7], top_ids=[7], top_logprobs=[next(logprobs)]))

    probes = {"live": nullcontext(), "dead": nullcontext()}
    with nullcontext() if passes else pytest.raises(StartError, match="the self-check failed"):
        assert await selfcheck.find_ignored(draw, ModelInput.of([1]), nullcontext(), probes) == [
            "dead"
        ]


@pytest.mark.parametrize(
    ("moving", "kept"), [({"up_proj", "lm_head"}, True), ({"up_proj"}, True), ({"lm_head"}, False)]
)
async def test_our_own_head_does_not_hide_that_vllm_ignores_every_adapter(moving, kept):
    record = RECORD.model_copy(deep=True)
    record.modules["lm_head"] = Module(target=f"{OWN_LAYERS}head", in_features=4, out_features=4)

    async def draw(request_id, job, sample, loaded):
        changed = [name for name, each in load(loaded).items() if each.any()] if loaded else []
        moved = any(f"{each}.lora_B" in name for each in moving for name in changed)
        yield Chunk(0, Columns.of(token_ids=[7], top_ids=[7], top_logprobs=[-2 if moved else -1]))

    with nullcontext() if kept else pytest.raises(StartError, match="the self-check failed"):
        await selfcheck.withdraw_ignored_layers(record, draw, nullcontext, None)
        assert {name.rpartition(".")[2] for name in record.modules} == moving
