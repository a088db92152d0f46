"""The tile sizes, as vLLM's own reader finds them."""

import os
from unittest import mock

import pytest
from vllm.lora.ops.triton_ops import utils

from rollserve.engine import kernels

DEVICE = "NVIDIA H100-80GB HBM3"


@pytest.fixture
def platform(monkeypatch):
    platform = mock.Mock(get_device_name=lambda: DEVICE)
    monkeypatch.setattr(kernels, "current_platform", platform)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: DEVICE)
    utils.load_lora_op_config.cache_clear()
    utils.get_lora_op_configs.cache_clear()
    with mock.patch.dict(os.environ):
        os.environ.pop(kernels.FOLDER_VARIABLE, None)
        yield platform


def found(kernel, tokens, size, fused=1):
    adds = True if kernel == "expand" else None
    return utils.get_lora_op_configs(kernel, 9, tokens, size, 32, fused, adds)


def test_a_sum_is_split_into_equal_parts(platform):
    kernels.use_own_tiles()
    assert [found("shrink", 256, size)["split_k"] for size in (64, 3584, 18944)] == [1, 28, 37]
    assert found("shrink", 8192, 3584)["split_k"] == 7
    assert [found("expand", tokens, 3584)["block_m"] for tokens in (1, 64, 8192)] == [16, 64, 128]


@pytest.mark.parametrize("kernel", ["shrink", "expand"])
def test_any_layer_gets_all_that_the_kernel_reads(platform, kernel):
    kernels.use_own_tiles()
    needed = {"block_m", "block_n", "block_k", "num_warps", "num_ctas", "num_stages"}
    for tokens, size, fused in ((1, 8, 1), (300, 1000, 4), (70_000, 100_000, 16)):
        # vLLM's defaults have max_nreg too.
        assert found(kernel, tokens, size, fused).keys() - {"split_k"} == needed


def test_a_users_folder_stays(platform):
    os.environ[kernels.FOLDER_VARIABLE] = "theirs"
    kernels.use_own_tiles()
    assert os.environ[kernels.FOLDER_VARIABLE] == "theirs"


def test_other_cards_keep_vllms_sizes(platform):
    platform.is_device_capability.return_value = False
    kernels.use_own_tiles()
    assert kernels.FOLDER_VARIABLE not in os.environ
