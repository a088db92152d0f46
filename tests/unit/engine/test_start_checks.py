"""What a replica checks before it starts vLLM."""

import os
import re
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm

from rollserve.engine import config
from rollserve.engine.runner import reload
from rollserve.errors import StartError
from rollserve.settings import Settings
from tests.support.models import save_model
from tests.support.seeing import save_seeing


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


def test_adapters_in_float32_on_a_gpu_need_our_kernels(configured, monkeypatch):
    gpu = SimpleNamespace(is_cpu=lambda: True, is_cuda=lambda: True)
    monkeypatch.setattr(config, "current_platform", gpu)
    monkeypatch.setattr(config, "_has_kernels", lambda: True)
    assert configured(dtype="float32").lora_config
    with pytest.raises(StartError, match="adapters in float32 need the tuned path"):
        configured(dtype="float32", tuned=False)


@pytest.mark.parametrize("option", [None, "compile_mm_encoder", "cudagraph_mm_encoder"])
def test_a_compiled_tower_takes_no_adapters(configured, tmp_path, option):
    save_seeing("Qwen2.5-VL", tmp_path)
    found = configured(engine_args={"compilation_config": {option: True}} if option else {})
    assert found.lora_config.enable_tower_connector_lora == (option is None)


def test_sharded_adapters_on_experts_in_mxfp4_are_refused():
    given = SimpleNamespace(model_config=SimpleNamespace(quantization="gpt_oss_mxfp4"))
    config._check(given, Settings(model="m", expert_adapters=True))
    with pytest.raises(StartError, match="needs a tensor_parallel_size of 1"):
        config._check(given, Settings(model="m", expert_adapters=True, tensor_parallel_size=2))


def test_a_reload_has_room_for_a_whole_layer_of_experts():
    """Qwen3-235B's, which has 4.8 GB."""
    with torch.device("meta"):
        experts = torch.nn.ParameterList(torch.empty(128, n * 1536 // 8, 4096) for n in (2, 1))
    given = SimpleNamespace(
        parallel_config=SimpleNamespace(tensor_parallel_size=8),
        model_config=SimpleNamespace(dtype=torch.bfloat16),
    )
    assert 4.8e9 < reload.bytes_in_flight(torch.nn.ModuleList([experts]), given) < 6e9


@pytest.mark.parametrize(
    ("hidden", "ranks", "step", "largest"),
    [
        (2560, 1, 8192, 8192),
        (2560, 1, 1000, 896),
        (5120, 1, 8192, 2560),
        (8192, 1, 8192, 2048),
        (8192, 8, 16384, 8192),
    ],
)
def test_the_lighter_a_rank_the_larger_its_prefills_with_a_graph(hidden, ranks, step, largest):
    given = SimpleNamespace(
        compilation_config=(graphs := SimpleNamespace(cudagraph_capture_sizes=[1, 8, 248, 512])),
        parallel_config=SimpleNamespace(tensor_parallel_size=ranks),
        model_config=SimpleNamespace(get_hidden_size=lambda: hidden),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=step),
    )
    config._capture_prefills(given)
    sizes = graphs.cudagraph_capture_sizes
    assert sizes[-1] == graphs.max_cudagraph_capture_size == largest
    assert all(more <= 1.25 * less for less, more in pairwise(sizes) if less >= 512)
