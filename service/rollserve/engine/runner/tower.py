"""Adapters on a vision tower and its connector.

vLLM would encode a step's images together, and find each one's adapter by counting rows. Its counts
are estimates, and include cached images that it then skips, so rows get another image's adapter.
Here the tower runs once for each adapter, and all rows take that one.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Tower:
    """Stands in for vLLM's punica wrapper, with the calls that its linear LoRA layers make.

    Those give A and B for each part of a layer, as [slots, 1, outputs, inputs].
    """

    def __init__(self) -> None:
        self._slot: int | None = None

    def take_over_encoding(self, runner: Any) -> None:
        encode, slots = runner.model_state.execute_mm_encoder, runner.req_states.req_id_to_index

        def by_adapter(images: dict[str, list[int]]) -> None:
            """Takes the numbers of the images to encode, by sample."""
            groups: dict[int, dict[str, list[int]]] = defaultdict(dict)
            for name, own in images.items():
                groups[runner.lora_state.lora_ids[slots[name]]][name] = own
            for adapter, group in groups.items():
                self._slot = runner.adapters.lora_index_to_id.index(adapter) if adapter else None
                encode(group)

        runner.model_state.execute_mm_encoder = by_adapter

    def add_lora_linear(
        self, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Any, scale: float, sizes: Any
    ) -> None:
        x, y = x.flatten(0, -2), y.view(-1, y.shape[-1])
        low = x.new_zeros(len(a), len(x), a[0].shape[2])
        self.add_shrink(low, x, a, scale)
        self.add_expand(y, low, b, sizes)

    def add_shrink(self, low: Tensor, x: Tensor, a: Sequence[Tensor], scale: float) -> None:
        if self._slot is not None:
            for own, each in zip(low, a, strict=True):
                own.add_(x.to(each.dtype) @ each[self._slot, 0].T, alpha=scale)

    def add_expand(
        self, y: Tensor, low: Tensor, b: Any, sizes: Any, offset_start: int = 0, **_: bool
    ) -> None:
        if self._slot is not None:
            parts = y.narrow(1, offset_start, sum(sizes)).split(list(sizes), 1)
            for part, own, each in zip(parts, low, b, strict=True):
                part.addmm_(own.to(y.dtype), each[self._slot, 0].T.to(y.dtype))
