import itertools
import random

import pytest
import torch

from rollserve.engine.kernels import delta_rule
from tests.support.kernels import HALF, ON_GPU, cases

BLOCK, SIZE = 48, 128


@pytest.mark.parametrize(
    ("heads", "key_heads", "dtype", "sequences"),
    cases([(2, 1, HALF, 3)], [(32, 16, HALF, 90), (6, 2, torch.float16, 12)]),
)
def test_a_sequence_gives_the_same_however_its_steps_are_cut(heads, key_heads, dtype, sequences):
    """Each state moves from page to page as vLLM moves it, and pages start full of NaN."""
    chance, channels = random.Random(0), (2 * key_heads + heads) * SIZE
    weights = delta_rule.Weights(
        torch.randn(channels, 4).to(dtype), torch.linspace(-6, 1, heads), torch.randn(heads)
    )
    cuts = [[*[1] * 11, 2, 1], [70, 1, 1, 3, *[1] * 9], [2, 1, 20]]
    cuts += [chance.choices([1, 2, 16, 333], [20, 1, 1, 1], k=30) for _ in range(sequences - 3)]
    given = [torch.randn(sum(own), channels + 2 * heads).to(dtype) for own in cuts]
    given[1][10:60] = given[1][10]  # Equal keys are the hardest to solve for.
    recent = torch.full((1 + 2 * sequences, 3, channels), torch.nan, dtype=dtype)
    states = torch.full((len(recent), heads, SIZE + delta_rule.EXTRA_ROWS, SIZE), torch.nan)
    pages = 1 + 2 * torch.arange(sequences)[:, None] + torch.arange(99) % 2
    found, done = [[] for _ in cuts], [0] * sequences
    for counts in itertools.zip_longest(*cuts):
        order = sorted((row for row, n in enumerate(counts) if n), key=counts.__getitem__)
        sizes = [counts[row] for row in order]
        x = torch.cat([*(given[row][done[row] :][: counts[row]] for row in order), given[0][:2]])
        for row in order:
            old, new = pages[
                row, [(done[row] - 1) // BLOCK, (done[row] + counts[row] - 1) // BLOCK]
            ]
            recent[new], states[new] = recent[old], states[old]
            done[row] += counts[row]
        rows = delta_rule.Rows(
            torch.tensor([0, *sizes, 0, 0]).cumsum(0).int(),
            torch.tensor([*(done[row] for row in order), 0, 0]).int(),
            pages[[*order, 0, 0]].int(),
            BLOCK,
            only_decodes=max(sizes) == 1 and chance.random() < (0.5 if ON_GPU else 0.9),
        )
        output = torch.zeros(len(x), heads, SIZE, dtype=dtype)
        parts = x.split([channels, heads, heads], 1)
        delta_rule.attend(*parts, weights, (recent, states), rows, output)
        *outputs, padding = output.split([*sizes, 2])
        assert not padding.any()
        for row, own in zip(order, outputs, strict=True):
            found[row].append(own)
    assert states[0].isnan().all()
    for own, outputs in zip(given[:12], found, strict=False):
        wanted = delta_rule.reference(*own.split([channels, heads, heads], 1), weights)
        errors = (torch.cat(outputs) - wanted).flatten(1).norm(dim=1)
        assert errors.max() < 2 * torch.finfo(dtype).eps * wanted.flatten(1).norm(dim=1).max()
