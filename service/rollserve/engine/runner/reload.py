"""Runs in each worker, and reads full weights into the model a tensor at a time.

vLLM's layerwise reload takes a layer back to its checkpoint's form, loads it, fuses, repacks or
quantizes it again, and copies the result to the addresses that CUDA graphs know. It miscounts or
loses what a family keeps outside such layers, so that is loaded in place.
"""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import reload

from rollserve.core.limits import MIB
from rollserve.core.model import ModelRecord, Tensor
from rollserve.core.policies import DRAFT
from rollserve.engine.plain_adapter import TORCH_DTYPES
from rollserve.weights import full_weights
from rollserve.weights.tensors import TensorSpec, read_layout

_READERS = 8
_PIECE_BYTES, _AHEAD_BYTES = 8 * MIB, 256 * MIB
_MEASURED_PIECES = 16


class _Source:
    """Threads read ahead into the device's memory, so a worker holds little more than a layer."""

    def __init__(
        self, files: Sequence[BinaryIO], tensors: Mapping[str, Tensor], scale: float, device: Any
    ) -> None:
        layouts = [(file, read_layout(file)) for file in files]
        self._places = {
            name: (file, offset)
            for file, layout in layouts
            for name, offset in layout.offsets.items()
        }
        specs = (spec for _, layout in layouts for spec in layout.specs.values())
        self.specs = full_weights.plan(specs, tensors)
        self._tensors = tensors
        self._scale = scale
        self._device = device
        self._stream = torch.cuda.current_stream() if device.type == "cuda" else None

    def read(self, draft: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """In order of their names, since a layer is kept waiting until it has all of its own."""
        coming: deque[tuple[str, torch.Tensor, list[Future[None]]]] = deque()
        with ThreadPoolExecutor(_READERS) as pool:
            for name in sorted(self.specs):
                if name.startswith(DRAFT) == draft and self._tensors[name].tied_to is None:
                    coming.append((name, *self._begin(name, pool)))
                while sum(tensor.nbytes for _, tensor, _ in coming) > _AHEAD_BYTES:
                    yield self._finish(*coming.popleft())
            while coming:
                yield self._finish(*coming.popleft())

    def _begin(self, name: str, pool: Executor) -> tuple[torch.Tensor, list[Future[None]]]:
        spec, within, transposed = self.specs[name]
        # Padding is the last rows, so it is trimmed by not being read.
        trimmed = TensorSpec(name, spec.dtype, self._tensors[name].shape)
        data = torch.empty(trimmed.size, dtype=torch.uint8, device=self._device)
        file, offset = self._places[spec.name]
        values, shape = data.view(TORCH_DTYPES[spec.dtype]), trimmed.shape
        return values.view(*shape[:-2], -1, shape[-2]).mT if transposed else values.view(shape), [
            pool.submit(self._fill, piece, file, offset + within + index * _PIECE_BYTES)
            for index, piece in enumerate(data.split(_PIECE_BYTES))
        ]

    @torch.inference_mode()
    def _fill(self, piece: torch.Tensor, file: BinaryIO, offset: int) -> None:
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            staged = torch.empty_like(piece, device="cpu", pin_memory=piece.is_cuda)
            if os.preadv(file.fileno(), [staged.numpy()], offset) != len(piece):
                raise OSError(f"{file.name} ends inside a tensor")
            piece.copy_(staged)

    def _finish(
        self, name: str, tensor: torch.Tensor, pieces: list[Future[None]]
    ) -> tuple[str, torch.Tensor]:
        for piece in pieces:
            piece.result()
        if self._scale != 1 and tensor.is_floating_point():
            tensor.mul_(self._scale)
        return name.removeprefix(DRAFT), tensor


def replace_weights(runner: Any, paths: list[str], record: str, scale: float) -> None:
    """The self-check gives a `scale`."""
    config, model = runner.vllm_config, runner.get_model()
    with ExitStack() as stack:
        files = [stack.enter_context(Path(path).open("rb")) for path in paths]
        tensors = ModelRecord.model_validate_json(record).tensors
        source = _Source(files, tensors, scale, runner.device)
        # Quantized and fused layers look the config up while they process their weights.
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(torch.no_grad())
        _load(model, source.read(draft=False), config.model_config)
        _process_tied_heads(model)
        if any(name.startswith(DRAFT) for name in source.specs):
            draft = runner.get_draft_model()
            with _detached(draft, model) as shared:
                own = (
                    each for each in source.read(draft=True) if not shared & {*each[0].split(".")}
                )
                _load(draft, own, config.speculative_config.draft_model_config)


def bytes_in_flight(model: Any, config: Any) -> int:
    """During a reload, each rank holds its largest layer whole, and once more as its own share."""
    largest = max(
        sum(e.numel() for e in layer.parameters(recurse=False)) for layer in model.modules()
    )
    shares = config.parallel_config.tensor_parallel_size + 1
    return int(largest * shares * config.model_config.dtype.itemsize + _AHEAD_BYTES)


def measure_layers(model: Any) -> dict[str, float]:
    """The sum of the magnitudes in each layer that has a matrix."""

    def total(tensor: torch.Tensor) -> float:
        pieces = torch.atleast_1d(tensor.detach()).chunk(_MEASURED_PIECES)
        return float(sum(each.float().abs().nan_to_num().sum() for each in pieces))

    return {
        name: sum(map(total, layer.parameters(recurse=False)))
        for name, layer in model.named_modules()
        if any(each.ndim > 1 and each.numel() for each in layer.parameters(recurse=False))
    }


def _load(model: Any, weights: Iterator[tuple[str, torch.Tensor]], config: Any) -> None:
    processed = torch.nn.ModuleList(
        layer
        for layer in model.modules()
        if hasattr(layer, "quant_method") or hasattr(layer, "process_weights_after_loading")
    )
    reload.initialize_layerwise_reload(processed)
    model.load_weights(weights)
    reload.finalize_layerwise_reload(processed, config)


def _process_tied_heads(model: Any) -> None:
    """Nothing is loaded into such a head, so vLLM leaves it any copy that it had repacked."""
    others = (module for module in model.modules() if not isinstance(module, ParallelLMHead))
    theirs = {id(weight) for module in others for weight in module.parameters(recurse=False)}
    for module in model.modules():
        if isinstance(module, ParallelLMHead) and id(getattr(module, "weight", None)) in theirs:
            module.quant_method.process_weights_after_loading(module)


@contextmanager
def _detached(draft: Any, model: Any) -> Iterator[set[str]]:
    """Takes off the draft what it shares with the model, which its weights must not overwrite."""
    theirs = set(model.modules())
    shared = {
        name: module
        for name, module in draft.named_modules()
        if module in theirs and next(module.parameters(), None) is not None
    }
    for name in shared:
        draft.set_submodule(name, torch.nn.Identity())
    try:
        yield {name.rpartition(".")[2] for name in shared}
    finally:
        for name, module in shared.items():
            draft.set_submodule(name, module)
