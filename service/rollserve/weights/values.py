"""What adapters and full weights are checked for alike."""

from typing import Any

import numpy as np

from rollserve.core import limits
from rollserve.errors import BadRequestError, quote
from rollserve.weights.tensors import DTYPE_NAMES, ITEM_BYTES, TensorSpec


def check_is_float(spec: TensorSpec) -> None:
    if spec.dtype not in ITEM_BYTES:
        raise BadRequestError(
            f"{quote(spec.name)} has the dtype {quote(spec.dtype)}; use {', '.join(DTYPE_NAMES)}"
        )


def check_magnitude(spec: TensorSpec, data: Any, scale: float = 1.0) -> None:
    """`data` is some of the tensor's elements."""
    largest = _largest_magnitude(data, spec.dtype)
    if not np.isfinite(largest):
        raise BadRequestError(f"{quote(spec.name)} holds NaN or infinity")
    if max(largest, scale, largest * scale) > limits.WEIGHT_MAGNITUDE:
        raise BadRequestError(
            f"{quote(spec.name)} holds {largest:.3g} at a scale of {scale:.3g}; the limit for "
            f"either and for their product is {limits.WEIGHT_MAGNITUDE:.0f}"
        )


def _largest_magnitude(data: Any, dtype: str) -> float:
    """Without its sign, a float's bits sort as it does, with infinity and NaN on top.

    Read as signed integers, the largest is a positive float if there is one, and as unsigned a
    negative one. That copies nothing, and works for bfloat16, which numpy lacks.
    """
    width = ITEM_BYTES[dtype]
    without_sign = 2 ** (8 * width - 1) - 1
    largest = max(int(np.frombuffer(data, f"<{kind}{width}").max()) & without_sign for kind in "iu")
    if dtype == "BF16":
        largest, width = largest << 16, 4
    return float(np.frombuffer(largest.to_bytes(width, "little"), f"<f{width}")[0])
