import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.engine.kernels import attention, attention_plan
from tests.support.kernels import HALF, ON_GPU, assert_near, cases


def batch(seed, rows, most_pages, page):
    """Each row begins with some of an earlier row's pages. What lies past its end is stale."""
    chance, numbers, found = random.Random(seed), itertools.count(1), []
    for _ in range(rows):
        other = chance.choice([[], *found[-3:]])
        shared = other[: chance.choice([len(other) - 1, chance.randint(0, len(other))])]
        own = chance.randint(1, chance.choice([2, most_pages]))
        found.append([*shared[: most_pages - 1], *itertools.islice(numbers, own)][:most_pages])
    chance.shuffle(found)
    table = np.array([(pages + found[0] * most_pages)[: most_pages + 1] for pages in found])
    lengths = np.array([len(pages) * page - chance.randrange(page) for pages in found])
    return table.astype(np.int32), lengths.astype(np.int32)


def assert_covers(plan, table, lengths, window=0):
    seen, results = np.zeros((len(lengths), lengths.max()), int), []
    for leader, first, count, start, end, part in plan.tasks:
        positions = np.arange(start, min(end, lengths[leader]))
        assert len(positions)
        for row in plan.order[first : first + count]:
            assert (table[row, positions // 16] == table[leader, positions // 16]).all()
            assert part < plan.offsets[row + 1] - plan.offsets[row]
            seen[row, positions] += 1
            results.append(plan.offsets[row] + part)
    back = lengths[:, None] - np.arange(seen.shape[1])
    assert (seen == (back > 0))[back <= (window or np.inf)].all()
    assert sorted(results) == list(range(plan.offsets[-1]))


@settings(deadline=None, derandomize=True)
@given(st.integers(), st.integers(1, 40), st.integers(1, 60), st.integers(2, 9), st.data())
def test_a_plan_covers_each_position_once_within_its_bounds(seed, rows, pages, tile, data):
    table, lengths = batch(seed, rows, pages, 16)
    wanted, window = data.draw(st.integers(1, 99)), data.draw(st.just(0) | st.integers(1, 500))
    plan = attention_plan.make_plan(table, lengths, 16, tile, wanted, window)
    for grown in (0, 5):
        assert_covers(plan, table, lengths + grown, window)
    assert plan.tasks[:, 2].max() <= tile
    assert plan.offsets[-1] <= attention_plan.most_results(rows, wanted, tile)
    assert len(plan.tasks) <= attention_plan.most_tasks(rows, wanted)


@settings(deadline=None, derandomize=True)
@given(st.integers(), st.integers(2, 12), st.data())
def test_a_kept_plan_is_right_for_whatever_batch_it_is_kept_for(seed, rows, data):
    table, lengths = batch(seed, rows, 20, 16)
    plan = attention_plan.make_plan(table, lengths, 16, 4, 9)
    assert plan.holds(table, lengths + 16)
    assert not plan.holds(table, lengths + 32)
    table, lengths, row = table.copy(), lengths.copy(), data.draw(st.integers(0, rows - 1))
    match data.draw(st.sampled_from(["page", "shorter", "swapped", "gone"])):
        case "page":
            table[row, data.draw(st.integers(0, 19))] = 9999
        case "shorter":
            lengths[row] = data.draw(st.integers(1, lengths[row]))
        case "swapped":
            table[[0, row]], lengths[[0, row]] = table[[row, 0]], lengths[[row, 0]]
        case "gone":
            table, lengths = np.delete(table, row, 0), np.delete(lengths, row)
    if plan.holds(table, lengths):
        assert_covers(plan, table, lengths)


def test_shuffled_groups_behind_one_system_prompt_read_their_prompts_once():
    groups = np.random.default_rng(0).permutation([0] * 8 + [1] + [2] * 16 + [3] * 3)
    table = np.array(
        [
            [1, 2, *range(100 * group + 3, 100 * group + 51), 1000 + row]
            for row, group in enumerate(groups)
        ],
        np.int32,
    )
    tasks = attention_plan.make_plan(table, np.full(28, 801), 16, 9, 1).tasks
    assert (np.minimum(tasks[:, 4], 801) - tasks[:, 3]).sum() == 5 * 800 + 28


def test_groups_read_their_window_once_though_what_lies_before_it_is_alike_in_all():
    table = np.zeros((16, 257), np.int32)
    table[:, 224:256] = np.arange(1, 33) + np.arange(16)[:, None] // 8 * 32
    table[:, 256] = np.arange(100, 116)
    tasks = attention_plan.make_plan(table, np.full(16, 4097), 16, 16, 1, 512).tasks
    assert (np.minimum(tasks[:, 4], 4097) - tasks[:, 3]).sum() == 2 * 512 + 16


@pytest.mark.parametrize("rows", [7, 34, 50, 64, 98])
def test_long_rows_keep_all_of_the_gpu_busy_to_the_end(rows):
    table, ends = np.arange(rows * 501, dtype=np.int32).reshape(rows, -1), np.zeros(99)
    for *_, start, end, _ in attention_plan.make_plan(table, np.full(rows, 8000), 16, 9, 99).tasks:
        ends[ends.argmin()] += min(end, 8000) - start
    assert ends.max() < 1.15 * ends.mean()


# On a GPU also the shards that tensor parallelism 2 and 8 make of 28 and 64 heads.
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page"),
    cases(
        [(7, 1, 32, 16), (2, 2, 64, 48), (20, 1, 32, 16)],
        [(*heads, 128, 16) for heads in [(28, 4), (14, 2), (32, 8), (8, 1), (32, 32)]]
        + [(14, 2, 64, 16), (16, 2, 256, 528), (8, 2, 512, 16)],
    ),
)
@pytest.mark.parametrize("window", [0, 100])
def test_rows_attend_to_their_own_pages(device, heads, kv_heads, size, page, window):
    most_rows, most_tokens = (150, 3000) if ON_GPU else (7, 400)
    shape = heads, kv_heads, size, page, window
    attend = attention.DecodeAttention(*shape, most_rows + 2, 20, device)
    for rows in (most_rows, 1):
        table, lengths = batch(rows, rows, most_tokens // page, page)
        attend.plan(table, (lengths - np.arange(rows) % 3 * 70).clip(1))  # They have grown since.
        table, lengths = torch.tensor(table), torch.tensor(lengths)
        cache = torch.randn(table.max() + 1, kv_heads, page, 2 * size, dtype=HALF)
        freed = torch.ones(len(cache), dtype=torch.bool)
        for pages, length in zip(table, lengths, strict=True):
            freed[pages[max(0, length - (window or length)) // page : -(-length // page)]] = False
        cache[freed] = torch.nan
        cache = cache.transpose(1, 2).split(size, -1)
        query = (2 * torch.randn(rows + 2, heads + 2, size)).to(HALF)[:, :heads]
        attend(query, cache, table, lengths, size**-0.5, out := torch.full_like(query, torch.nan))
        wanted = attention.reference(query[:rows], cache, table, lengths, size**-0.5, window)
        assert_near(out[:rows], wanted)
        assert not out[rows:].any()
