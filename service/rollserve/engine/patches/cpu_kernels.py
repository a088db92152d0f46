"""NumPy in place of the Triton kernels that vLLM's runner launches at every step.

On a CPU those run in Triton's interpreter, which takes milliseconds for each sample. Each function
here has its kernel's arguments, with tensors as arrays. Rarer kernels stay interpreted.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker import mamba_utils

_RUNNER = "vllm.v1.worker.gpu"


def _ints(address: Any, first: Any, count: Any) -> Any:
    """Part of a block table that the kernel knows only by its address."""
    pointer = ctypes.cast(int(address) + 4 * int(first), ctypes.POINTER(ctypes.c_int32))
    return np.ctypeslib.as_array(pointer, [int(count)])


def _spans(slots: Any, starts: Any) -> Any:
    return zip(slots.tolist(), starts.tolist(), starts[1:].tolist(), strict=False)


def _write(output: Any, stride: Any, rows: Any, starts: Any, values: Any, *rest: Any) -> None:
    ends, groups = rest
    for place, own in enumerate(np.split(values, ends)[: len(rows)]):
        if groups is None:
            first = int(rows[place]) * stride + starts[place]
            output.reshape(-1)[first : first + len(own)] = own
        else:
            first = rows[place] * stride[groups[place]] + starts[place]
            _ints(output[groups[place]], first, len(own))[:] = own


def _gather_tables(slots: Any, tables: Any, outputs: Any, strides: Any, *rest: Any) -> None:
    for table, output, stride, counts in zip(tables, outputs, strides, rest[0], strict=True):
        for row, slot in enumerate(slots):
            _ints(output, row * stride, counts[slot])[:] = _ints(table, slot * stride, counts[slot])


def _find_kv_slots(_: Any, slots: Any, starts: Any, positions: Any, *rest: Any) -> None:
    tables, strides, sizes, enabled, _, found, *_ = rest
    own = slots.repeat(np.diff(starts[: len(slots) + 1]))
    found[:] = -1
    for group in np.flatnonzero(enabled):
        table = _ints(tables[group], 0, (slots.max() + 1) * strides[group])
        blocks, offsets = np.divmod(positions[: len(own)], sizes[group])
        found[group, : len(own)] = table[own * strides[group] + blocks] * sizes[group] + offsets


def _feed_prompts(inputs: Any, following: Any, _: int, ahead: int, *rest: Any) -> None:
    slots, starts, texts, _, prefills, computed = rest
    for slot, start, end in _spans(slots, starts):
        if len(left := texts[slot, computed[slot] : prefills[slot]]):
            inputs[start:end] = left[: end - start]
            following[:, slot] = [*left[end - start :][:ahead], *[0] * ahead][:ahead]


def _find_positions(positions: Any, lengths: Any, slots: Any, starts: Any, *rest: Any) -> None:
    lengths[:], computed = 0, rest[0]
    for row, (slot, start, end) in enumerate(_spans(slots, starts)):
        lengths[row] = computed[slot] + end - start
        positions[start:end] = np.arange(computed[slot], lengths[row])


def _feed_tokens(inputs: Any, slots: Any, last: Any, starts: Any, *rest: Any) -> None:
    lengths, prefills, drafts, _, logit_starts, logit_places = rest
    for row, (slot, first, after) in enumerate(_spans(slots, logit_starts)):
        count, end = after - first, starts[row + 1]
        logit_places[first:after] = np.arange(end - count, end)
        if lengths[row] > prefills[slot]:
            inputs[end - count + 1 : end] = drafts[slot, : count - 1]
        if lengths[row] - count >= prefills[slot]:
            inputs[end - count] = last[slot, 0]


def _count_tokens(sampled: Any, failed: Any, lengths: Any, logit_starts: Any, *rest: Any) -> None:
    slots, prefills = rest
    draws = lengths[: len(slots)] >= prefills[slots]
    sampled *= draws
    failed[:] = (np.diff(logit_starts) - sampled) * draws


def _take_tokens(slots: Any, computed: Any, last: Any, counts: Any, *rest: Any) -> None:
    _, tokens, _, sampled, failed, starts, texts, _, lengths = rest
    for row, (slot, start, end) in enumerate(_spans(slots, starts)):
        for token in tokens[row, : sampled[row]]:
            last[slot] = texts[slot, lengths[slot]] = token
            lengths[slot] += 1
            counts[slot, token] += 1
        computed[slot] += end - start - failed[row]


def _find_rope_positions(positions: Any, _: int, prompts: Any, *rest: Any) -> None:
    _, _, shifts, slots, starts, prefills, computed = rest
    by_slot = prompts.reshape(len(shifts), len(positions), -1)
    for slot, start, end in _spans(slots, starts):
        places = computed[slot] + np.arange(end - start)
        in_prompt = computed[slot] < prefills[slot]
        positions[:, start:end] = by_slot[slot][:, places] if in_prompt else places + shifts[slot]


STAND_INS: dict[str, Callable[..., None]] = {
    "block_table._compute_slot_mappings_kernel": _find_kv_slots,
    "block_table._gather_block_tables_kernel": _gather_tables,
    "buffer_utils._apply_write_kernel": _write,
    "input_batch._combine_sampled_and_draft_tokens_kernel": _feed_tokens,
    "input_batch._get_num_sampled_and_rejected_kernel": _count_tokens,
    "input_batch._post_update_kernel": _take_tokens,
    "input_batch._prepare_pos_seq_lens_kernel": _find_positions,
    "input_batch._prepare_prefill_inputs_kernel": _feed_prompts,
    "mm.rope._prepare_rope_positions_kernel": _find_rope_positions,
}


def on_tensors(stand_in: Callable[..., None]) -> Callable[..., None]:
    def launch(*given: Any, **_constants: Any) -> None:
        stand_in(*(each.numpy() if isinstance(each, torch.Tensor) else each for each in given))

    return launch


def replace_slow_kernels() -> None:
    register_kernels({f"{_RUNNER}.{name}": on_tensors(each) for name, each in STAND_INS.items()})
    mamba_utils._TEMPORAL_TILES = 1  # Each tile of a copied state is one more interpreted program.
