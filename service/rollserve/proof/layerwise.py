"""Runs a model of transformers with the weights of one layer in memory at a time.

Each forward pass has a thread, and stops as it enters a layer. Once all have stopped, that layer is
loaded and they go through it one after the other. So only one thread runs at any moment, and the
checkpoint is read once for all passes.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers import core_model_loading as loading


class Layerwise:
    def __init__(
        self, load: Callable[[], Any], device: str, prepare: Callable[[Any], None]
    ) -> None:
        """`load` calls `from_pretrained`. `prepare` gets each layer once it has its weights."""
        self._device, self._prepare = device, prepare
        self._files: dict[str, str] = {}
        self._keys: dict[str | None, list[str]] = defaultdict(list)
        """By layer, the checkpoint's tensors. Those under None stay in memory."""
        self._stopped: queue.SimpleQueue[tuple[str, threading.Event] | None] = queue.SimpleQueue()
        with mock.patch.object(PreTrainedModel, "_load_pretrained_model", self._load_the_rest):
            self.model = load()
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(device))
        for name in self._layers:
            self.model.get_submodule(name).register_forward_pre_hook(partial(self._stop, name))

    def run(self, passes: Iterable[Callable[[], Any]]) -> list[Any]:
        results: list[Future[Any]] = []
        waiting: dict[str, list[threading.Event]] = defaultdict(list)

        def until_it_stops() -> None:
            if stopped := self._stopped.get():
                waiting[stopped[0]].append(stopped[1])

        for work in passes:
            results.append(result := Future[Any]())
            threading.Thread(target=self._run_pass, args=(work, result), daemon=True).start()
            until_it_stops()
        while waiting:
            layer = self.model.get_submodule(name := min(waiting, key=self._layers.index))
            empty = layer.state_dict(keep_vars=True)
            self._load(name)
            self._prepare(layer)
            for go in waiting.pop(name):
                go.set()
                until_it_stops()
            layer.load_state_dict(empty, assign=True)
        return [each.result() for each in results]

    def _run_pass(self, work: Callable[[], Any], result: "Future[Any]") -> None:
        try:
            with torch.no_grad():
                result.set_result(work())
        except Exception as error:
            result.set_exception(error)
        self._stopped.put(None)

    def _stop(self, layer: str, *_: Any) -> None:
        self._stopped.put((layer, go := threading.Event()))
        go.wait()

    def _load_the_rest(self, model: Any, _: Any, files: list[str], options: Any) -> Any:
        """In place of transformers' own step, once that has built the model without memory."""
        self.model, self._options = model, replace(options, device_map={"": self._device})
        self._layers = _find_layers(model)
        tensors = model.state_dict(keep_vars=True)
        by_kind = [
            [each for each in options.weight_mapping if isinstance(each, kind)]
            for kind in (loading.WeightRenaming, loading.WeightConverter)
        ]
        for path in files:
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        for key in sorted(self._files, key=loading.dot_natural_key):
            name, _ = loading.rename_source_key(key, *by_kind, model.base_model_prefix, tensors)
            self._keys[self._layer_of(key if key in tensors and name not in tensors else name)] += [
                key
            ]
        found = self._load(None)
        for name in filter(self._layer_of, tensors):
            found.missing_keys.discard(name)
            tensors[name]._is_hf_initialized = True
        if missing := found.missing_keys - model.all_tied_weights_keys.keys():
            raise ValueError(f"the checkpoint has no {min(missing)}")
        return found, None

    def _layer_of(self, tensor: str) -> str | None:
        return next((each for each in self._layers if tensor.startswith(f"{each}.")), None)

    def _load(self, layer: str | None) -> Any:
        with ExitStack() as stack:
            paths = {self._files[key] for key in self._keys[layer]}
            files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
            slices = {key: files[self._files[key]].get_slice(key) for key in self._keys[layer]}
            found, _ = loading.convert_and_load_state_dict_in_model(
                self.model, slices, self._options
            )
        faulty = {*found.conversion_errors, *(name for name, *_ in found.mismatched_keys)}
        faulty |= {name for name in found.missing_keys if layer and self._layer_of(name) == layer}
        if faulty:
            raise ValueError(f"the checkpoint has no {min(faulty)} of the right shape")
        return found


def _find_layers(model: Any) -> list[str]:
    """The members of the outermost lists that have parts of their own, a tower's first."""
    found: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and not name.startswith(tuple(found)):
            found += [f"{name}.{at}." for at, each in enumerate(module) if any(each.children())]
    of_text = set(model.get_decoder().modules())
    return sorted((e[:-1] for e in found), key=lambda each: model.get_submodule(each) in of_text)
