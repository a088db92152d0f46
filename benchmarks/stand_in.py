"""Text that is about as predictable as real groups, from a model that was never trained.

A Markov chain on a few tokens is held in the embedding and the head. Each has one likely follower,
and the others are even. A prompt that ends outside the chain gets even draws from the rest.
"""

import math
import random
from typing import Any

import torch

TOKENS = range(64, 192)
# With these, `benchmarks.replay` finds no more tokens a step than in real groups.
_LIKELY = 0.73
_FOLLOWERS = random.Random(0).sample(TOKENS, len(TOKENS))
_NEVER = -40.0


def draw(length: int, chance: random.Random) -> list[int]:
    tokens = [TOKENS[0]]
    while len(tokens) < length:
        likely = _FOLLOWERS[TOKENS.index(tokens[-1])]
        others = [each for each in TOKENS if each != likely]
        tokens.append(likely if chance.random() < _LIKELY else chance.choice(others))
    return tokens


@torch.no_grad()
def install(model: Any) -> None:
    """Into vLLM's dummy weights, whose layers add next to nothing. The head must not be tied."""
    embedding, norm, head = (
        next(each for name, each in model.named_parameters() if part in name)
        for part in ("embed_tokens", "model.norm", "lm_head")
    )
    size, chain = len(TOKENS), slice(TOKENS.start, TOKENS.stop)
    embedding[:, size] = 1
    embedding[chain, : size + 1] = torch.eye(size, size + 1)
    norm[:] = len(norm) ** -0.5
    head[:, :size], head[chain, :size], head[chain, size] = _NEVER, 0, _NEVER
    head[_FOLLOWERS, range(size)] = math.log(_LIKELY / (1 - _LIKELY) * (size - 1))
