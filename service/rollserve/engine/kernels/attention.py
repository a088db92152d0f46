"""Attention for rows that have one new token each, by the tasks of `attention_plan`.

A program does one task for one KV head. A second kernel joins each row's results.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from rollserve.engine.kernels import attention_plan
from rollserve.engine.kernels.overlap import wait_for_inputs

_TASK_FIELDS = tl.constexpr(attention_plan.TASK_FIELDS)
_PROGRAMS_PER_CORE = 2  # As many as its registers and shared memory hold.
_JOINED_HEADS, _JOINED_RESULTS = 4, 4  # By one program, at once.
_LOWEST = tl.constexpr(-1e30)
# By the size of a head, from a search on a Hopper: the queries and the positions that a program
# takes at once, its stages and its warps. A row has a query for each head that shares its KV head.
_TILES = dict.fromkeys([32, 64, 128], (64, 64, 5, 4)) | {256: (32, 32, 5, 4), 512: (32, 32, 3, 4)}


def covers(heads: int, kv_heads: int, head_size: int) -> bool:
    return head_size in _TILES and heads // kv_heads <= _TILES[head_size][0] // 2


def reference(
    query: torch.Tensor,
    cache: Sequence[torch.Tensor],
    table: torch.Tensor,
    lengths: torch.Tensor,
    scale: float,
    window: int,
) -> torch.Tensor:
    outputs = []
    for own, pages, length in zip(query.float(), table, lengths, strict=True):
        seen = torch.stack([each[pages] for each in cache]).flatten(1, 2)[:, :length].float()
        keys, values = seen[:, -window:].repeat_interleave(len(own) // seen.shape[2], 2)
        weights = (torch.einsum("hd,thd->ht", own, keys) * scale).softmax(-1)
        outputs.append(torch.einsum("ht,thd->hd", weights, values))
    return torch.stack(outputs)


class DecodeAttention:
    """Keeps the plan at one address, so that a CUDA graph follows whichever was made last."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        size: int,
        page: int,
        window: int,
        most_rows: int,
        cores: int,
        device: torch.device,
    ) -> None:
        """A `window` of 0 is none."""
        self._page, self.window = page, window
        self._tile = _TILES[size][0] // (heads // kv_heads)
        self._wanted = math.ceil(cores * _PROGRAMS_PER_CORE / kv_heads)
        tasks = attention_plan.most_tasks(most_rows, self._wanted) * attention_plan.TASK_FIELDS
        self._sizes = [triton.cdiv(size, 4) * 4 for size in (tasks, most_rows, most_rows + 1)]
        self._plan = torch.zeros(sum(self._sizes), dtype=torch.int32, device=device)
        self._tasks, self._order, self._offsets = self._plan.split(self._sizes)
        self._made: attention_plan.Plan | None = None

    def plan(self, table: attention_plan.Ints, lengths: attention_plan.Ints) -> None:
        if self._made is not None and self._made.holds(table, lengths):
            return
        sizes = self._page, self._tile, self._wanted, self.window
        made = attention_plan.make_plan(table, lengths, *sizes)
        staged = torch.zeros_like(self._plan, device="cpu", pin_memory=self._plan.is_cuda)
        tasks, order, offsets = (each.numpy() for each in staged.split(self._sizes))
        tasks[: made.tasks.size], order[: len(lengths)] = made.tasks.ravel(), made.order
        offsets[: len(lengths)], offsets[len(lengths) :] = made.offsets[:-1], made.offsets[-1]
        self._plan.copy_(staged, non_blocking=True)
        self._made = made

    def clear(self) -> None:
        self._plan.zero_()
        self._made = None

    def __call__(
        self,
        query: torch.Tensor,
        cache: Sequence[torch.Tensor],
        table: torch.Tensor,
        lengths: torch.Tensor,
        scale: float,
        output: torch.Tensor,
    ) -> None:
        """`cache` is keys and values by page, place and head. Rows past the plan's get zeros."""
        rows, heads, size = query.shape
        kv_heads, (queries, step, stages, warps) = cache[0].shape[2], _TILES[size]
        results = attention_plan.most_results(rows, self._wanted, self._tile)
        means = query.new_empty(results, heads, size, dtype=torch.float32)
        masses = query.new_empty(results, heads, dtype=torch.float32)
        _attend[(kv_heads, attention_plan.most_tasks(rows, self._wanted))](
            (query, query.stride(0), query.stride(1)),
            (*cache, *cache[0].stride()[:3]),
            (table, table.stride(0), lengths),
            (self._tasks, self._order, self._offsets),
            (means, masses),
            scale * math.log2(math.e),
            *(heads // kv_heads, size, self._page, self.window),
            *(max(16, triton.next_power_of_2(heads // kv_heads)), queries, step),
            num_stages=stages,
            num_warps=warps,
            launch_pdl=True,
        )
        joined = means, masses, self._offsets, output, *output.stride()[:2]
        together = math.gcd(heads, _JOINED_HEADS)
        _join[(rows, heads // together)](
            *joined, size, together, _JOINED_RESULTS, num_warps=together, launch_pdl=True
        )


@triton.jit
def _attend(
    queries,
    cache,
    pages,
    plan,
    results,
    scale,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    NARROW: tl.constexpr,
    WIDE: tl.constexpr,
    STEP: tl.constexpr,
):
    wait_for_inputs()
    count = tl.load(plan[0] + tl.program_id(1) * _TASK_FIELDS + 2)
    given = queries, cache, pages, plan, results, scale, count
    if count * GROUP > NARROW:
        _do_task(given, GROUP, SIZE, PAGE, WINDOW, WIDE, STEP)
    elif count > 0:
        _do_task(given, GROUP, SIZE, PAGE, WINDOW, NARROW, STEP)


@triton.jit
def _do_task(
    given,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
):
    queries, cache, pages, plan, results, scale, count = given
    query, row_stride, head_stride = queries
    keys, values, page_stride, place_stride, kv_head_stride = cache
    table, table_stride, lengths = pages
    tasks, order, offsets = plan
    means, masses = results
    kv_head, task = tl.program_id(0), tasks + tl.program_id(1) * _TASK_FIELDS
    leader, first, start = tl.load(task), tl.load(task + 1), tl.load(task + 3)
    end = tl.minimum(tl.load(task + 4), tl.load(lengths + leader))
    table += leader * table_stride

    lanes, dims = tl.arange(0, LANES), tl.arange(0, SIZE)[None, :]
    used, heads = lanes < count * GROUP, kv_head * GROUP + lanes % GROUP
    rows = tl.load(order + first + lanes // GROUP, used, 0)
    q = tl.load(query + (rows * row_stride + heads * head_stride)[:, None] + dims, used[:, None], 0)
    if WINDOW:  # Pages before every row's window may hold anything by now.
        opens = tl.load(lengths + rows, used, end + WINDOW) - WINDOW
        start = tl.maximum(start, tl.min(opens))
    top = tl.full((LANES,), _LOWEST, tl.float32)
    mass, total = tl.zeros((LANES, STEP), tl.float32), tl.zeros((LANES, SIZE), tl.float32)
    for at in range(start, end, STEP):
        positions = at + tl.arange(0, STEP)
        inside = positions < end
        places = tl.load(table + positions // PAGE, inside, 0).to(tl.int64) * page_stride
        places = (places + positions % PAGE * place_stride + kv_head * kv_head_stride)[:, None]
        k = tl.load(keys + places + dims, inside[:, None], 0)
        v = tl.load(values + places + dims, inside[:, None], 0)
        scores = tl.where(inside[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        if WINDOW:
            scores = tl.where(positions[None, :] >= opens[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(weights.to(v.dtype), v, total * shrink[:, None])
        mass, top = mass * shrink[:, None] + weights, new_top

    mass = tl.maximum(tl.sum(mass, 1), 1)  # Less only if the window has left the task behind.
    result = tl.load(offsets + rows, used, 0) + tl.load(task + 5)
    result = result * (tl.num_programs(0) * GROUP) + heads
    tl.store(means + result[:, None] * SIZE + dims, total / mass[:, None], used[:, None])
    tl.store(masses + result, top + tl.log2(mass), used)


@triton.jit
def _join(
    means,
    masses,
    offsets,
    output,
    row_stride,
    head_stride,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
):
    """`masses` are logarithms to base 2."""
    row, places = tl.program_id(0), tl.program_id(1) * HEADS * SIZE + tl.arange(0, HEADS * SIZE)
    heads, start, end = places // SIZE, tl.load(offsets + row), tl.load(offsets + row + 1)
    wait_for_inputs()
    mass = tl.zeros((HEADS * SIZE,), tl.float32)
    top, total = mass + _LOWEST, mass
    for at in range(start, end, STEP):
        for each in tl.static_range(STEP):  # So that their loads go out together.
            first = (at + each) * tl.num_programs(1) * HEADS
            log = tl.load(masses + first + heads, at + each < end, float("-inf"))
            part = tl.load(means + first * SIZE + places, at + each < end, 0)
            new_top = tl.maximum(top, log)
            weight, shrink = tl.exp2(log - new_top), tl.exp2(top - new_top)
            total, mass, top = total * shrink + part * weight, mass * shrink + weight, new_top
    output += row * row_stride + heads * head_stride + places % SIZE
    tl.store(output, total / tl.maximum(mass, 1))
