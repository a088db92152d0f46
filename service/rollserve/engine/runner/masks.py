"""Sampling masks. Their sizes are known only once the device has done the step.

A copy that begins then waits behind the next burst, and leaves the device idle after it. So each
step copies as many ids as earlier masks make likely, and only a wider mask is fetched late.
"""

from collections import deque
from typing import Any

import numpy as np
import torch

from rollserve.engine.messages import StepReport
from rollserve.engine.runner.tools import to_host

_FIRST_WIDTH, _REMEMBERED_STEPS = 64, 64


class Masks:
    """Those of one step and its burst."""

    def __init__(self, before: "Masks | None" = None) -> None:
        self._widths: deque[int] = before._widths if before else deque(maxlen=_REMEMBERED_STEPS)
        self._parts: list[tuple[Any, torch.Tensor, Any, Any]] = []
        self.rows = 0
        """Of logits, so far."""

    def add(self, asking: Any, ids: torch.Tensor, sizes: torch.Tensor) -> None:
        """For some of the next rows. A mask that overflows its row of `ids` counts as empty."""
        likely = to_host(ids[:, : 2 * max(self._widths, default=_FIRST_WIDTH)])
        sizes = to_host(sizes * (sizes <= ids.shape[1]))
        self._parts.append((self.rows + asking, ids, likely, sizes))

    def deliver(self, report: StepReport, order: Any) -> None:
        sizes, flat = np.zeros(self.rows, int), []
        for rows, ids, likely, own in self._parts:
            self._widths.append(width := int(own.max()))
            found = likely[:, :width] if width <= likely.shape[1] else ids[:, :width].cpu().numpy()
            flat.append(found[np.arange(width) < own[:, None]])
            sizes[rows] = own
        if flat:
            ends = sizes.cumsum()
            report.mask_ids = np.concatenate(flat)
            report.mask_spans = np.stack([ends - sizes, ends], 1)[order].tolist()
