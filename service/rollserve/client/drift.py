"""How far a trainer's logprobs are from the sampler's."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollserve.client.packing import Packed
from rollserve.errors import BadRequestError


@dataclass
class Drift:
    """Over the tokens with a loss. The ratio is the trainer's probability over the sampler's."""

    tokens: int
    mean: float
    largest: float
    """These two are of the absolute gap in logprobs."""
    kl: float
    """Of the sampler from the trainer, for each token: the mean of ratio - 1 - log(ratio)."""
    ratio_min: float
    ratio_max: float
    ratio_std: float
    by_version: dict[int, "Drift"] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"logprob gap {self.mean:.1e} (largest {self.largest:.1e})  KL {self.kl:.1e}"


def drift(batch: Packed, trainer_logprobs: Any) -> Drift:
    """`trainer_logprobs` is an array or a tensor: in the shape of `batch.logprobs`, or without its
    first column, as shifted logits give it, or one row of only the tokens that have a loss.

    They are held against the untruncated logprobs, if the batch has those and no sampling mask.
    """
    trains, trained = _array(batch.loss_mask) > 0, _array(trainer_logprobs)
    if not (count := int(trains.sum())):
        raise BadRequestError("the batch has no token with a loss")
    shifted = trains[:, 1:]
    if trained.shape in (trains.shape, shifted.shape):
        trained = trained[trains if trained.shape == trains.shape else shifted]
    if trained.shape != (count,):
        raise BadRequestError(
            f"trainer_logprobs has the shape {trained.shape}, and this batch takes "
            f"{trains.shape}, {shifted.shape} or {(count,)}"
        )
    untruncated = batch.untruncated_logprobs is not None and batch.sampling_mask is None
    gaps = trained - _array(batch.untruncated_logprobs if untruncated else batch.logprobs)[trains]
    found, versions = _summary(gaps), _array(batch.versions)[trains]
    found.by_version = {int(each): _summary(gaps[versions == each]) for each in np.unique(versions)}
    return found


def _array(values: Any) -> Any:
    if hasattr(values, "detach"):  # A tensor may need a gradient, lie on a GPU, or be bfloat16.
        values = values.detach().cpu().double().numpy()
    return np.asarray(values, np.float64)


def _summary(gaps: Any) -> Drift:
    sizes, ratios, kl = np.abs(gaps), np.exp(gaps), (np.expm1(gaps) - gaps).mean()
    figures = sizes.mean(), sizes.max(), kl, ratios.min(), ratios.max(), ratios.std()
    return Drift(len(gaps), *(each.item() for each in figures))
