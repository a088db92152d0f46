"""What the worker's parts share."""

from functools import cache
from typing import Any

import torch


def mix_in(target: Any, mixin: type) -> None:
    """Makes an object that vLLM has built one of a subclass."""
    target.__class__ = _subclass(mixin, target.__class__)


@cache
def _subclass(mixin: type, kind: type) -> type:
    # An object can only change to a class whose first base leads back to its own.
    bases = type(kind.__name__, (kind,), {}), mixin, kind
    return type(f"{mixin.__name__.lstrip('_')}{kind.__name__}", bases, {})


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Without waiting for the GPU."""
    staged = torch.tensor(values, dtype=dtype, device="cpu")
    return (staged.pin_memory() if device.type == "cuda" else staged).to(device, non_blocking=True)
