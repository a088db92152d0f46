"""What the runner's parts share."""

import time
from collections.abc import Mapping
from typing import Any

import torch

OPERATORS = torch.library.Library("rollserve", "FRAGMENT")


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Without waiting for the GPU."""
    staged = torch.tensor(values, dtype=dtype, device="cpu")
    return (staged.pin_memory() if device.type == "cuda" else staged).to(device, non_blocking=True)


def to_host(values: torch.Tensor) -> Any:
    """An array that is filled by the time that the next `Mark` is reached."""
    return values.to("cpu", non_blocking=True, copy=True).numpy()


class Mark:
    """A moment in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self._at, self._event = time.monotonic(), None
        if device.type == "cuda":  # Waiting for it must leave the core to the scheduling thread.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        if earlier._event is None:
            return self._at - earlier._at
        return float(earlier._event.elapsed_time(self._event)) / 1000


def replace_modules(model: Any, new_by_old: Mapping[Any, Any]) -> None:
    """Under every name that a module has, but for a tied head, which stays the plain embedding."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in new_by_old and name != "lm_head":
                setattr(parent, name, new_by_old[child])
