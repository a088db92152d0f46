"""Reads the experts that vLLM has captured for each slot of the KV cache. Prefix hits keep them."""

import inspect
from functools import partial
from typing import Any

import numpy as np
from vllm.model_executor.layers.fused_moe.layer import FusedMoE
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCapturer


def capture_routing(runner: Any) -> tuple[int, int] | str:
    """Gives the layers and top-k, or why they cannot be captured. vLLM would then give zeros."""
    capturer = RoutedExpertsCapturer.get_instance()
    if len(runner.kv_cache_config.kv_cache_groups) > 1:
        return "vLLM cannot capture the routing of a model with recurrent layers"
    for layer in (each for each in runner.get_model().modules() if isinstance(each, FusedMoE)):
        method = layer.quant_method
        if hasattr(method, "cpu_fused_moe"):
            method.cpu_fused_moe = partial(_capture_on_cpu, capturer, method.cpu_fused_moe)
        elif method.is_monolithic or getattr(layer.router, "capture_fn", None) is None:
            return "the experts' kernel routes by itself; set moe_backend to triton"

    def read(row: int, start: int, end: int) -> np.ndarray:
        table = runner.input_batch.block_table[0]
        blocks, offsets = np.divmod(np.arange(start, end), table.block_size)
        slots = table.get_numpy_array()[row, blocks] * table.block_size + offsets
        return np.asarray(capturer._host_buffer_view[slots])

    if capturer._host_buffer_view is not None:  # Only the first rank has it.
        runner.extras.routes = read
    _, layers, top_k = capturer._device_buffer.shape
    return layers, top_k


def _capture_on_cpu(capturer: Any, kernel: Any, *given: Any) -> Any:
    """That kernel keeps its choice to itself, so the choice is made twice."""
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import select_experts

    named = inspect.signature(kernel).bind(*given).arguments
    wanted = inspect.signature(select_experts).parameters.keys() & named.keys()
    _, ids = select_experts(named["x"], **{name: named[name] for name in wanted})
    capturer.capture(named["layer"].layer_id, ids)
    return kernel(*given)
