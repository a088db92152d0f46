"""Keeps masks, untruncated logprobs and routed experts in the worker, until they are fetched.

They are kept by position, with the token that was sampled there. A token is fetched only after its
step's output has reached the host, so the copies that were started in that step have too.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rollserve.core import limits
from rollserve.engine.translate import EXTRAS_ARGUMENT
from rollserve.engine.worker.tools import to_device

# Nobody fetches the last tokens of a sample that was aborted.
_ORPHAN_SECONDS = 120.0


@dataclass(slots=True)
class _Token:
    row: int
    sampled: np.ndarray
    untruncated: np.ndarray | None
    """Those two are the whole step's."""
    mask: np.ndarray | None
    experts: np.ndarray | None = None
    """Of the position before it. A sample's first token has all before it."""


@dataclass(slots=True)
class _Kept:
    request: Any
    asked: dict[str, Any]
    tokens: dict[int, _Token] = field(default_factory=dict)
    gone_at: float = 0


class Extras:
    def __init__(self, runner: Any) -> None:
        self.routes: Callable[[Any, np.ndarray], np.ndarray] | None = None
        """By rows of the batch, and positions."""
        self._runner = runner
        self._kept: dict[str, _Kept] = {}
        self._metadata: Any = None
        self._asking: list[tuple[int, _Kept]] = []
        self._step: list[tuple[int, int, _Kept]] = []

    def rows(self) -> list[int]:
        """Those of this step's logits to `note`."""
        runner, batch = self._runner, self._runner.input_batch
        if batch.sampling_metadata is not self._metadata:  # A row has come, gone or moved.
            self._metadata, self._asking = batch.sampling_metadata, []
            for row, request in enumerate(map(runner.requests.get, batch.req_ids)):
                if asked := request.sampling_params.extra_args.get(EXTRAS_ARGUMENT):
                    kept = self._kept.setdefault(asked["key"], _Kept(request, asked))
                    self._asking.append((row, kept))
            self._drop_orphans()
        lengths = runner.optimistic_seq_lens_cpu.numpy()
        self._step = [
            (row, int(lengths[row]), kept)
            for row, kept in self._asking
            if not runner.discard_request_mask.np[row]
        ]
        return [row for row, _, _ in self._step]

    def note(
        self, logits: torch.Tensor, sampled: torch.Tensor, find_kept: Callable[[], torch.Tensor]
    ) -> None:
        """Each has just those rows. The logits are neither scaled nor truncated."""
        asked, untruncated = [kept.asked for _, _, kept in self._step], None
        if any(each["return_untruncated_logprobs"] for each in asked):
            scales = [[kept.request.sampling_params.temperature or 1] for _, _, kept in self._step]
            scaled = logits.float() / to_device(scales, torch.float32, logits.device)
            own = scaled.gather(1, sampled.long()[:, None])[:, 0]
            untruncated = _to_host(own - scaled.logsumexp(1))
        masks: list[np.ndarray | None] = [None] * len(asked)
        if wanted := [row for row, each in enumerate(asked) if each["return_sampling_mask"]]:
            kept = find_kept()[wanted]
            sizes = (kept := kept & (kept.sum(1, keepdim=True) <= limits.MASK_IDS)).sum(1)
            ids = kept.nonzero()[:, 1].int().cpu().split(sizes.tolist())
            for row, own in zip(wanted, ids, strict=True):
                masks[row] = own.numpy().copy()
        tokens = _to_host(sampled)
        for row, (_, position, found) in enumerate(self._step):
            found.tokens[position] = _Token(row, tokens, untruncated, masks[row])

    def note_routes(self) -> None:
        asking = [each for each in self._step if each[2].asked["return_routed_experts"]]
        self._step = []
        if self.routes is None or not asking:
            return
        rows, positions, _ = zip(*asking, strict=True)
        latest = self.routes(np.array(rows), np.array(positions) - 1)[:, None]
        for (row, position, kept), own in zip(asking, latest, strict=True):
            first = position == kept.request.num_prompt_tokens
            kept.tokens[position].experts = self.routes(row, np.arange(position)) if first else own

    def take(self, key: str, position: int, ids: list[int], last: bool) -> dict[str, bytes] | str:
        """A chunk's columns, or why there are none."""
        kept = self._kept.get(key) or _Kept(None, {})
        tokens = [kept.tokens.pop(position + at, None) for at in range(len(ids))]
        found = [each for each in tokens if each is not None]
        if last:
            self._kept.pop(key, None)
        if [each.sampled[each.row] for each in found] != ids:
            return "this engine's sampler cannot report masks, untruncated logprobs or experts"
        columns: dict[str, Any] = {}
        if kept.asked["return_untruncated_logprobs"]:
            values = [each.untruncated[each.row] for each in found if each.untruncated is not None]
            columns["untruncated"] = np.array(values, np.float32)
        if masks := [each.mask for each in found if each.mask is not None]:
            if not all(map(len, masks)):
                return f"a sampling mask has over {limits.MASK_IDS} ids; lower top_p, or set top_k"
            columns["mask_sizes"] = np.array(list(map(len, masks)), np.int32)
            columns["mask_ids"] = np.concatenate(masks)
        if routes := [each.experts for each in found if each.experts is not None]:
            if (rows := np.concatenate(routes)).min() < 0:
                return "vLLM has not captured the experts of this model"
            columns["prompt_experts"], columns["experts"] = np.split(rows, [-len(ids)])
        return {name: values.tobytes() for name, values in columns.items()}

    def _drop_orphans(self) -> None:
        now = time.monotonic()
        for key, kept in list(self._kept.items()):
            if kept.request.req_id in self._runner.requests:
                kept.gone_at = 0
            elif now - (gone_at := kept.gone_at or now) > _ORPHAN_SECONDS:
                del self._kept[key]
            else:
                kept.gone_at = gone_at


def _to_host(values: torch.Tensor) -> Any:
    return values.to("cpu", non_blocking=True, copy=True).numpy()
