"""What a replica checks before it takes traffic."""

import sys
from contextlib import nullcontext

import pytest
from safetensors.numpy import load
from vllm.lora.model_manager import LoRAModelManager
from vllm.v1.request import Request

from rollserve.core.columns import Columns
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk
from rollserve.core.model import OWN_LAYERS, Module
from rollserve.engine import compat, selfcheck
from rollserve.errors import StartError
from rollserve.settings import Settings
from rollserve.weights import adapters
from rollserve.weights.tensors import TensorFile
from tests.support.adapters import RECORD


@pytest.mark.contract
@pytest.mark.parametrize(
    ("take_away", "named"),
    [
        (lambda patch: patch.delattr(LoRAModelManager, "activate_adapter"), "activate_adapter"),
        (lambda patch: patch.setattr(Request, "__init__", lambda self: None), "client_index"),
        (lambda patch: patch.setitem(sys.modules, "vllm.lora.peft_helper", None), "PEFTHelper"),
    ],
)
def test_what_the_tuned_path_lacks_is_named(monkeypatch, take_away, named):
    assert compat.tuned_path_lacks() is None
    take_away(monkeypatch)
    assert compat.tuned_path_lacks().endswith(named)


@pytest.mark.parametrize(
    ("release", "options", "named"),
    [
        ((0, 12), {}, "rollserve needs vLLM 0.13"),
        ((0, 13), {"max_model_len": "auto"}, "max_model_len=auto needs vLLM 0.14"),
        ((0, 14), {"full_weights": True}, "full_weights needs vLLM 0.17"),
        (
            (0, 17),
            {"speculative_config": {"method": "ngram"}},
            "speculative_config needs vLLM 0.20",
        ),
    ],
)
def test_an_option_that_a_release_lacks_is_refused_by_name(monkeypatch, release, options, named):
    monkeypatch.setattr(compat, "_RELEASE", release)
    monkeypatch.setattr(compat, "CPU_SPECULATES", True)
    with pytest.raises(StartError, match=named):
        compat.check_settings(Settings(model="m", **options))


def test_a_cpu_may_not_speculate(monkeypatch):
    monkeypatch.setattr(compat.current_platform, "is_cpu", lambda: True)
    with pytest.raises(StartError, match="speculative_config needs a GPU"):
        compat.check_settings(Settings(model="m", speculative_config={"method": "ngram"}))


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
