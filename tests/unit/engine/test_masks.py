import numpy as np
import torch

from rollserve.engine.messages import StepReport
from rollserve.engine.runner.masks import Masks


def test_masks_arrive_whole_however_their_width_jumps():
    chance, masks, most = np.random.default_rng(0), None, 1000
    for widest in (5, 700, 3, 1200, 40, 1000):
        masks, wanted = Masks(masks), []
        for _ in range(3):
            ids, sizes = chance.integers(9999, size=(2, most)), [widest, chance.integers(1, widest)]
            masks.add(np.array([0, 2]), torch.tensor(ids), torch.tensor(sizes))
            masks.rows += 3
            first, last = (
                row[: n * (n <= most)].tolist() for row, n in zip(ids, sizes, strict=True)
            )
            wanted += [first, [], last]
        masks.deliver(report := StepReport(), order := chance.permutation(9))
        found = [report.mask_ids[start:end].tolist() for start, end in report.mask_spans]
        assert found == [wanted[row] for row in order]
