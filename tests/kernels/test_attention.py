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


def assert_covers(plan, table, lengths):
    seen, results = np.zeros((len(lengths), lengths.max()), int), []
    for leader, first, count, start, end, part in plan.tasks:
        positions = np.arange(start, min(end, lengths[leader]))
        assert len(positions)
        for row in plan.order[first : first + count]:
            assert (table[row, positions // 16] == table[leader, positions // 16]).all()
            assert part < plan.offsets[row + 1] - plan.offsets[row]
            seen[row, positions] += 1
            results.append(plan.offsets[row] + part)
    assert (seen == (np.arange(seen.shape[1]) < lengths[:, None])).all()
    assert sorted(results) == list(range(plan.offsets[-1]))


@settings(deadline=None, derandomize=True)
@given(st.integers(), st.integers(1, 40), st.integers(1, 60), st.integers(2, 9), st.integers(1, 99))
def test_a_plan_covers_each_position_once_within_its_bounds(seed, rows, pages, tile, wanted):
    table, lengths = batch(seed, rows, pages, 16)
    plan = attention_plan.make_plan(table, lengths, 16, tile, wanted)
    assert_covers(plan, table, lengths + 5)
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


# On a GPU also the shards that tensor parallelism 2 and 8 make of 28 and 64 heads.
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page"),
    cases(
        [(7, 1, 32, 16), (2, 2, 64, 48), (20, 1, 32, 16)],
        [(*heads, 128, 16) for heads in [(28, 4), (14, 2), (32, 8), (8, 1), (32, 32)]]
        + [(14, 2, 64, 16), (16, 2, 256, 528), (8, 2, 512, 16)],
    ),
)
def test_rows_attend_to_their_own_pages(device, heads, kv_heads, size, page):
    most_rows, most_tokens = (150, 3000) if ON_GPU else (7, 400)
    attend = attention.DecodeAttention(heads, kv_heads, size, page, most_rows + 2, 20, device)
    for rows in (most_rows, 1):
        table, lengths = batch(rows, rows, most_tokens // page, page)
        attend.plan(table, lengths)
        table, lengths = torch.tensor(table), torch.tensor(lengths)
        cache = torch.randn(table.max() + 1, kv_heads, page, 2 * size, dtype=HALF)
        cache[0] = torch.nan
        cache = cache.transpose(1, 2).split(size, -1)
        query = (2 * torch.randn(rows + 2, heads + 2, size)).to(HALF)[:, :heads]
        attend(query, cache, table, lengths, size**-0.5, out := torch.full_like(query, torch.nan))
        assert_near(
            out[:rows], attention.reference(query[:rows], cache, table, lengths, size**-0.5)
        )
        assert not out[rows:].any()
