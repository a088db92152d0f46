import math

import numpy as np
import pytest
import torch

import rollserve
from rollserve import Group, Sample, VersionSpan


def batch_of(layout="padded", **more):
    def sample(logprobs, versions):
        spans = [VersionSpan(version=v, start=at, end=at + 1) for at, v in enumerate(versions)]
        extras = {name: [value] * len(logprobs) for name, value in more.items()}
        ids = [7] * len(logprobs)
        return Sample(
            token_ids=ids, logprobs=logprobs, versions=spans, finish_reason="stop", **extras
        )

    samples = [sample([-1, -2], [3, 4]), sample([-3], [4])]
    return rollserve.pack([Group(index=0, prompt_token_ids=[1, 2], samples=samples)], layout=layout)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("form", ["whole", "shifted", "flat"])
@pytest.mark.parametrize("kind", [np.array, lambda x: torch.tensor(x).bfloat16().requires_grad_()])
def test_each_form_gives_the_figures_by_hand(layout, form, kind):
    batch, own = batch_of(layout), np.array([-1.5, -2, -2.75])
    whole = np.full(batch.logprobs.shape, np.nan)
    whole[batch.loss_mask == 1] = own
    given = {"whole": whole, "shifted": whole[:, 1:], "flat": own}[form]
    found, ratios = rollserve.drift(batch, kind(given)), [math.exp(-0.5), 1, math.exp(0.25)]
    assert (found.tokens, found.mean, found.largest) == (3, 0.25, 0.5)
    assert found.kl == pytest.approx(sum(r - 1 - math.log(r) for r in ratios) / 3)
    spread = found.ratio_min, found.ratio_max, found.ratio_std
    assert spread == pytest.approx((ratios[0], ratios[2], np.std(ratios)))
    assert {v: (e.tokens, e.mean) for v, e in found.by_version.items()} == {
        3: (1, 0.5),
        4: (2, 0.125),
    }


def test_a_trainer_without_masks_is_held_against_untruncated_logprobs():
    assert rollserve.drift(batch_of(untruncated_logprobs=-4), [-4] * 3).largest == 0
    masked = batch_of(untruncated_logprobs=-4, sampling_mask=[7])
    assert rollserve.drift(masked, [-1, -2, -3]).largest == 0


def test_what_cannot_be_compared_is_not_hidden():
    assert math.isnan(rollserve.drift(batch_of(), [-1, math.nan, -3]).largest)
    with pytest.raises(rollserve.BadRequestError, match=r"\(2, 2\), and this batch takes \(2, 4\)"):
        rollserve.drift(batch_of(), np.zeros((2, 2)))
    with pytest.raises(rollserve.BadRequestError, match="no token with a loss"):
        rollserve.drift(rollserve.pack([]), [])
