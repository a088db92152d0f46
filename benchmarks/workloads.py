"""The batches that the engine benchmarks generate."""

import itertools
import math
import random
import time
import uuid
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

from benchmarks import models, stand_in
from benchmarks.servers import Prompt

# No prompt or seed comes twice, so no round gains from another's cache or drafts.
_seeds = itertools.count()


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    n: int
    new_tokens: int
    longest: int | None = None
    """With this, lengths are log-normal, and `new_tokens` is their median."""
    as_trl: bool = False
    """Each sample is a request with its own seed, and asks for the eight likeliest tokens."""
    shuffled: bool = False
    """Each sample is a request, and those of a prompt are not side by side."""
    predictable: bool = False
    """The prompts lead into the stand-in's chain, and no earlier round can be drafted from."""
    sampling: dict[str, Any] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Workload":
        return replace(self, **changes)

    async def run(self, draw: Any, policy: str | None) -> float:
        """Tokens per second, from the first byte sent to the last reply parsed."""
        lengths, seed = self._lengths(), next(_seeds)
        ids = models.random_prompts(self.prompts, self.prompt_tokens, seed)
        ids = [[*each[1:], stand_in.TOKENS[0]] for each in ids] if self.predictable else ids
        prompts: list[Prompt] = [(each, {}) for each in ids]
        options = {"n": self.n, "max_tokens": self.new_tokens, "ignore_eos": True} | self.sampling
        options |= {"cache_salt": uuid.uuid4().hex} if self.predictable else {}
        if self.longest or self.as_trl or self.shuffled:
            options |= {"n": 1} | ({"logprobs": 8} if self.as_trl else {})
            prompts = [
                (
                    ids[place // self.n],
                    {"max_tokens": length} | ({"seed": seed << 20 | place} if self.as_trl else {}),
                )
                for place, length in enumerate(lengths)
            ]
        if self.shuffled:
            random.Random(0).shuffle(prompts)
        began = time.monotonic()
        samples = await draw(prompts, policy, **options)
        seconds = time.monotonic() - began
        if [(len(tokens), len(scores)) for _, tokens, scores in samples] != [
            (n, n) for n in lengths
        ]:
            raise RuntimeError("a server did not do the whole workload")
        return sum(lengths) / seconds

    def _lengths(self) -> list[int]:
        count = self.prompts * self.n
        if self.longest is None:
            return [self.new_tokens] * count
        places = [NormalDist().inv_cdf((rank + 0.5) / count) for rank in range(count)]
        spread = math.log(self.longest / self.new_tokens) / places[-1]
        lengths = [round(self.new_tokens * math.exp(spread * place)) for place in places]
        random.Random(0).shuffle(lengths)
        return lengths
