"""The tile sizes, as vLLM's own reader finds them, and its kernel run layer by layer."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from vllm.config import CompilationConfig
from vllm.lora.ops.triton_ops import utils

from rollserve.engine.kernels import lora_expand, lora_tiles

DEVICE = "NVIDIA H100-80GB HBM3"
PASS = "post_grad_custom_post_pass"


@pytest.fixture
def platform(monkeypatch):
    platform = mock.Mock(get_device_name=lambda: DEVICE)
    monkeypatch.setattr(lora_tiles, "current_platform", platform)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: DEVICE)
    utils.load_lora_op_config.cache_clear()
    utils.get_lora_op_configs.cache_clear()
    with mock.patch.dict(os.environ):
        os.environ.pop(lora_tiles.FOLDER_VARIABLE, None)
        yield platform


@pytest.fixture
def config():
    return mock.Mock(compilation_config=CompilationConfig())


def passes(config):
    return config.compilation_config.inductor_compile_config


def found(kernel, tokens, size, fused=1):
    adds = True if kernel == "expand" else None
    return utils.get_lora_op_configs(kernel, 9, tokens, size, 32, fused, adds)


def test_a_sum_is_split_into_equal_parts(platform, config):
    lora_tiles.tune(config)
    assert [found("shrink", 256, size)["split_k"] for size in (64, 3584, 18944)] == [1, 28, 37]
    assert found("shrink", 8192, 3584)["split_k"] == 7
    assert [found("expand", tokens, 3584)["block_m"] for tokens in (1, 64, 8192)] == [16, 32, 64]


@pytest.mark.parametrize("kernel", ["shrink", "expand"])
def test_any_layer_gets_all_that_the_kernel_reads(platform, config, kernel):
    lora_tiles.tune(config)
    needed = {"block_m", "block_n", "block_k", "num_warps", "num_ctas", "num_stages"}
    for tokens, size, fused in ((1, 8, 1), (300, 1000, 4), (70_000, 100_000, 16)):
        # vLLM's defaults have max_nreg too.
        assert found(kernel, tokens, size, fused).keys() - {"split_k"} == needed


def test_a_users_folder_and_pass_stay(platform, config):
    os.environ[lora_tiles.FOLDER_VARIABLE] = passes(config)[PASS] = "theirs"
    lora_tiles.tune(config)
    assert os.environ[lora_tiles.FOLDER_VARIABLE] == passes(config)[PASS] == "theirs"


@pytest.mark.parametrize(("hopper", "lora"), [(False, True), (True, None)])
def test_other_engines_are_left_alone(platform, config, hopper, lora):
    platform.is_device_capability.return_value, config.lora_config = hopper, lora
    lora_tiles.tune(config)
    assert lora_tiles.FOLDER_VARIABLE not in os.environ
    assert PASS not in passes(config)


def test_graphs_compiled_with_the_pass_are_cached_apart(platform, config):
    before = config.compilation_config.compute_hash()
    lora_tiles.tune(config)
    assert isinstance(passes(config)[PASS], lora_expand.ExpandByLayer)
    assert config.compilation_config.compute_hash() != before


def test_layer_by_layer_gives_the_same_bits(pytestconfig):
    command = [sys.executable, "-m", "tests.support.interpreted_kernel"]
    interpreted = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=pytestconfig.rootpath, env=interpreted, check=True)
