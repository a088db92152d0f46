"""vLLM's own loading of a layer that it quantizes, without the kernels that need a GPU."""

import importlib
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import reload


def load(layer, value):
    """In a checkpoint's order, so the layer is complete only after its biases have come."""
    for shard, rows in (("k", 4), ("q", 8), ("v", 4)):
        layer.bias.weight_loader(layer.bias, torch.full((rows,), value), shard)
        layer.weight.weight_loader(layer.weight, torch.full((rows, 16), -value), shard)


def test_a_bias_survives_the_first_load_and_follows_a_reload(monkeypatch):
    importlib.import_module("rollserve.engine.worker.extension")
    monkeypatch.setattr(fp8, "get_current_vllm_config", mock.MagicMock())
    monkeypatch.setattr(fp8, "init_fp8_linear_kernel", mock.MagicMock())
    monkeypatch.setattr(fp8.Fp8OnlineLinearMethod, "process_weights_after_loading", mock.Mock())
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_rank", lambda: 0)
    monkeypatch.setattr(parameter, "get_tensor_model_parallel_world_size", lambda: 1)
    with set_current_vllm_config(VllmConfig()):
        layer = QKVParallelLinear(16, 4, 2, 1, quant_config=fp8.Fp8Config(), disable_tp=True)
    reload.record_metadata_for_reloading(layer)

    load(layer, 7.0)
    assert layer.bias.tolist() == [7] * 16
    reload.initialize_layerwise_reload(layer)
    load(layer, 3.0)
    reload.finalize_layerwise_reload(layer, None)
    assert layer.bias.tolist() == [3] * 16
    assert layer.weight.unique().tolist() == [-3]
