"""Sampling masks. Their sizes vary, so they stay on the device until it has done the step."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from rollserve.engine.messages import StepReport
from rollserve.engine.runner.tools import to_host


class Masks:
    """Those of one step and its burst."""

    def __init__(self, side_stream: Any) -> None:
        self._side_stream = side_stream
        self._parts: list[tuple[Any, torch.Tensor, Any]] = []
        self.rows = 0
        """Of logits, so far."""

    def add(self, asking: Any, ids: torch.Tensor, sizes: torch.Tensor) -> None:
        """For some of the next rows. A mask that overflows its row of `ids` counts as empty."""
        self._parts.append((self.rows + asking, ids, to_host(sizes * (sizes <= ids.shape[1]))))

    def deliver(self, report: StepReport, order: Any) -> None:
        sizes, flat = np.zeros(self.rows, int), []
        for rows, ids, own in self._parts:
            # The main stream is busy with the next step.
            with torch.cuda.stream(self._side_stream) if ids.is_cuda else nullcontext():
                found = ids[:, : own.max()].cpu().numpy()
            flat.append(found[np.arange(own.max()) < own[:, None]])
            sizes[rows] = own
        if flat:
            ends = sizes.cumsum()
            report.mask_ids = np.concatenate(flat)
            report.mask_spans = np.stack([ends - sizes, ends], 1)[order].tolist()
