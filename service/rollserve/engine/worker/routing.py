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
    layers = [each for each in runner.get_model().modules() if isinstance(each, FusedMoE)]
    for layer in layers:
        if hasattr(layer.quant_method, "cpu_fused_moe"):
            method = layer.quant_method
            method.apply_monolithic = partial(_capture_on_cpu, method.apply_monolithic)
        elif layer.quant_method.is_monolithic:
            return "the experts' kernel routes by itself; set moe_backend to triton"
    routed = [layer.layer_id for layer in layers]

    def read(rows: Any, positions: np.ndarray) -> np.ndarray:
        """-1 where a position has one expert twice, which is how vLLM's zeros show."""
        table = runner.input_batch.block_table[0]
        blocks, offsets = np.divmod(positions, table.block_size)
        slots = table.get_numpy_array()[rows, blocks] * table.block_size + offsets
        found = np.array(capturer._host_buffer_view[slots], np.int16)
        found[~np.diff(np.sort(found[:, routed])).all((1, 2))] = -1
        return found

    if capturer._host_buffer_view is not None:  # Only the first rank has it.
        runner.extras.routes = read
    return tuple(capturer._device_buffer.shape[1:])


def _capture_on_cpu(kernel: Any, layer: Any, x: Any, router_logits: Any, **rest: Any) -> Any:
    """That kernel keeps its choice to itself, so the choice is made twice."""
    from vllm.model_executor.layers.fused_moe.cpu_fused_moe import select_experts

    _, _, *names = inspect.signature(select_experts).parameters
    _, ids = select_experts(x, router_logits, *(getattr(layer, name) for name in names))
    RoutedExpertsCapturer.get_instance().capture(layer.layer_id, ids)
    return kernel(layer, x, router_logits, **rest)
