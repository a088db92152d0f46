"""Divides a decode step's attention into tasks, so that rows which share KV pages read them once.

A task is a range of positions for one row, or for a tile of rows that have the same pages there.
A row's tasks cover each position in its window once. Only the page table says who shares what,
so separate requests and later turns gain as a group's samples do.
"""

from typing import Any, NamedTuple

import numpy as np

Ints = np.ndarray[Any, np.dtype[np.int32]]

TASK_FIELDS = 6
# A task's length is a multiple of the kernel's step, and long enough to be worth its result.
_STEP, _SHORTEST = 64, 128
# A row leaves its neighbour if they share less than this part of what the next pair does.
_WEAK_LINK = 0.75
_ENDLESS = 2**30
# A plan stays right as its rows grow, but its tasks grow uneven.
_KEPT_STEPS = 32


class Plan(NamedTuple):
    tasks: Ints
    """Longest first. Each has a row whose pages it reads, its first place in `order`, its number
    of rows, its start and end, and which of those rows' results it gives."""
    order: Ints
    """The rows, with those that share pages side by side."""
    offsets: Ints
    """Where each row's results begin, and where the last row's end."""
    shared: Ints
    """The table's first columns, as far as any task reads them for several rows."""
    lengths: Ints

    def holds(self, table: Ints, lengths: Ints) -> bool:
        """Whether it is still right for these rows, and its tasks are still about even."""
        if not np.array_equal(table[:, : self.shared.shape[1]], self.shared):
            return False
        grown = lengths - self.lengths
        return bool(grown.min() >= 0 and grown.max() < _KEPT_STEPS)


def most_tasks(rows: int, wanted: int) -> int:
    return rows + rows // 2 + wanted


def most_results(rows: int, wanted: int, tile: int) -> int:
    return 2 * rows + wanted * tile


def make_plan(
    table: Ints, lengths: Ints, page: int, tile: int, wanted: int, window: int = 0
) -> Plan:
    """A `tile` is the most rows in a task, and the GPU runs `wanted` tasks at once."""
    rows = len(lengths)
    order, links = _neighbours(table, (lengths - 1) // page)
    unseen = (lengths[order] - (window or _ENDLESS)).clip(0) // _STEP * _STEP
    firsts = _tile_starts((links * page - np.maximum(unseen[1:], unseen[:-1])).clip(0), tile)
    counts = np.diff(firsts, append=rows)
    inner = np.append(links, 0)
    inner[firsts + counts - 1] = np.where(counts > 1, _ENDLESS, 0)
    shared = np.minimum.reduceat(inner, firsts) * page

    # The ranges to cover: each tile's shared one, and then each row's own.
    first = np.concatenate([firsts, np.arange(rows)])
    count = np.concatenate([counts, np.ones(rows, int)])
    own_start = np.maximum(np.repeat(shared, counts), unseen)
    start = np.concatenate([np.minimum.reduceat(unseen, firsts).clip(max=shared), own_start])
    stop = np.concatenate([shared, lengths[order]])
    of, skipped, size = _cut(_divide_up(stop - start, _STEP), wanted)
    parts = np.bincount(of)
    earlier = np.concatenate([np.zeros_like(shared), np.repeat(parts[: len(firsts)], counts)])

    part = np.arange(len(of)) - (parts.cumsum() - parts)[of]
    begin = start[of] + skipped * _STEP
    end = np.minimum(begin + size * _STEP, stop[of])
    longest_first = np.argsort(begin - end, kind="stable")
    end[(count[of] == 1) & (part == parts[of] - 1)] = _ENDLESS
    tasks = np.stack([order[first[of]], first[of], count[of], begin, end, earlier[of] + part], 1)
    results = np.zeros(rows + 1, np.int32)
    results[order + 1] = (earlier + parts)[len(firsts) :]
    read_once = table[:, : shared.max() // page].copy()
    return Plan(tasks[longest_first], order, results.cumsum(), read_once, lengths.copy())


def _cut(sizes: Any, wanted: int) -> tuple[Any, Any, Any]:
    """Lays ranges end to end, and cuts that into `wanted` even shares. Gives each piece's range,
    its start in that and its size. Even pieces of each range may leave the last wave half empty.
    """
    ends = sizes.cumsum()
    share = max(_SHORTEST // _STEP, _divide_up(ends[-1], wanted))
    cuts = np.union1d(np.arange(0, ends[-1], share), ends - sizes)
    of = ends.searchsorted(cuts, "right")
    return of, cuts - (ends - sizes)[of], np.diff(cuts, append=ends[-1])


def _neighbours(table: Ints, full_pages: Ints) -> tuple[Any, Any]:
    """The rows in order of their pages, and how many each shares with the next."""
    pages = np.ascontiguousarray(table[:, : full_pages.max() + 1])
    order = pages.view(f"S{pages.shape[1] * pages.itemsize}").ravel().argsort(kind="stable")
    pages, full_pages = pages[order], full_pages[order]
    differs = pages[1:] != pages[:-1]
    differs[:, -1] = True
    return order, np.minimum(differs.argmax(1), np.minimum(full_pages[1:], full_pages[:-1]))


def _tile_starts(links: Any, tile: int) -> Any:
    around = np.concatenate([[0], links, [0]])
    weak = links <= _WEAK_LINK * np.maximum(around[:-2], around[2:])
    starts = np.flatnonzero(np.concatenate([[True], weak]))
    sizes = np.diff(starts, append=len(links) + 1)
    places = np.arange(len(links) + 1) - np.repeat(starts, sizes)
    even_size = _divide_up(sizes, _divide_up(sizes, tile))
    return np.flatnonzero(places % np.repeat(even_size, sizes) == 0)


def _divide_up(number: Any, by: Any) -> Any:
    return -(-number // by)
