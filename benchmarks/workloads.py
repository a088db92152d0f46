"""The batches and episodes that the engine benchmarks generate."""

import asyncio
import itertools
import math
import random
import time
import uuid
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

from benchmarks import models, stand_in
from benchmarks.servers import Drawn, Prompt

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
    in_flight: int | None = None
    """Each sample is a request, and the next is sent as soon as one of these is answered."""
    predictable: bool = False
    """The prompts lead into the stand-in's chain, and no earlier round can be drafted from."""
    sampling: dict[str, Any] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Workload":
        return replace(self, **changes)

    def warm_up(self) -> "Workload":
        """With every prompt, so that kernels for the prefill's sizes compile before a round."""
        return self.but(new_tokens=16, longest=self.longest and 64)

    def tiny(self) -> "Workload":
        sizes = {"prompts": 2, "prompt_tokens": 32, "n": 2, "new_tokens": 40}
        return self.but(**sizes, longest=self.longest and 80, in_flight=self.in_flight and 2)

    async def run(self, server: Any, policy: str | None) -> float:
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
        seats, began = asyncio.Semaphore(self.in_flight or 0), time.monotonic()

        async def alone(prompt: Prompt) -> Drawn:
            async with seats:
                return (await server.complete([prompt], policy, **options))[0]

        if self.in_flight:
            samples = await asyncio.gather(*map(alone, prompts))
        else:
            draw = server.complete if self.as_trl else server.draw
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


@dataclass(frozen=True)
class Episodes:
    """Agents that call a tool between their turns. A turn is a request with the whole history."""

    tasks: int = 16
    n: int = 8
    prompt_tokens: int = 1024
    turns: int = 6
    new_tokens: tuple[int, int] = 32, 160
    tool_seconds: float = 0.2
    """The mean of an exponential distribution."""
    tool_tokens: int = 384
    at_once: int | None = None
    sampling: dict[str, Any] = field(default_factory=dict)

    def but(self, **changes: Any) -> "Episodes":
        return replace(self, **changes)

    def warm_up(self) -> "Episodes":
        return self.but(tasks=min(2, self.tasks), turns=2, tool_seconds=0.05)

    def tiny(self) -> "Episodes":
        sizes = {"prompt_tokens": 32, "new_tokens": (4, 12), "tool_tokens": 20}
        return self.but(**sizes, tasks=1, n=2, turns=3, tool_seconds=0.05)

    async def run(self, server: Any, policy: str | None) -> float:
        """Generated tokens per second. Every run has the same lengths and tool times."""
        count = self.tasks * self.n
        tasks = models.random_prompts(self.tasks, self.prompt_tokens, next(_seeds))
        outputs = iter(models.random_prompts(count * self.turns, self.tool_tokens, next(_seeds)))
        seats, began = asyncio.Semaphore(self.at_once or count), time.monotonic()

        async def play(number: int) -> int:
            chance, history, generated = random.Random(number), tasks[number // self.n], 0
            async with seats:
                for turn in range(self.turns):
                    if turn:
                        await asyncio.sleep(chance.expovariate(1 / self.tool_seconds))
                    own = {"max_tokens": chance.randint(*self.new_tokens), "ignore_eos": True}
                    ((_, ids, scores),) = await server.complete([(history, own)], policy)
                    if not len(ids) == len(scores) == own["max_tokens"]:
                        raise RuntimeError("a server did not do the whole workload")
                    history, generated = history + ids + next(outputs), generated + len(ids)
            return generated

        return sum(await asyncio.gather(*map(play, range(count)))) / (time.monotonic() - began)
