"""Tokens a step when real groups, and the stand-in's, are replayed through the drafter.

    python -m benchmarks.replay GROUPS

GROUPS is a JSONL file, compressed with xz, of a `prompt` and its `samples` on each line. Without a
GPU, set TRITON_INTERPRET=1.
"""

import json
import lzma
import random
from pathlib import Path

import cyclopts
import psutil
import torch
from transformers import AutoTokenizer

from benchmarks import models, stand_in
from rollserve.core.limits import MIB
from rollserve.engine.kernels.drafts import Drafter

_BURST_STEPS = 4
_MANY_SAMPLES, _AT_ONCE = 100_000, 10_000

Sample = tuple[list[int], list[int]]
"""Its prompt, and the tokens drawn."""


def replay(samples: list[Sample], scopes: list[int], drafts: int, drafter: Drafter) -> float:
    """All run at once, and the drafter learns after each burst, as in the engine."""
    lengths = _ints([len(prompt) for prompt, _ in samples])
    ends = lengths + _ints([len(tokens) for _, tokens in samples])
    width, total, steps = int(ends.max()) + drafts, int((ends - lengths).sum()), 0
    texts = _ints([[*prompt, *tokens, *[0] * width][:width] for prompt, tokens in samples])
    slots, by_slot = torch.arange(len(samples)), torch.tensor(scopes)
    drafter.learn_ends(texts, lengths, slots, by_slot, int(lengths.max()))
    while len(slots):
        running = texts, lengths, slots, by_slot[slots]
        for _ in range(_BURST_STEPS):
            drawn = texts[slots[:, None], lengths[slots, None] + torch.arange(drafts)]
            right = (drafter.propose(*running, drafts) == drawn).cumprod(1).sum(1)
            gained = (right + 1).minimum((ends - lengths)[slots])
            lengths[slots], steps = (
                lengths[slots] + gained.int(),
                steps + int(gained.count_nonzero()),
            )
        drafter.learn_ends(*running, _BURST_STEPS * (1 + drafts))
        slots = slots[(lengths < ends)[slots]]
    return total / steps


def _ints(values: list[int] | list[list[int]]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32)


def main(groups: Path, *, drafts: int = 3, tokenizer: str = models.TOKENIZER) -> None:
    torch.set_default_device(device := torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    encode = AutoTokenizer.from_pretrained(tokenizer).encode
    rows = [json.loads(line) for line in lzma.decompress(groups.read_bytes()).splitlines()]
    real = [(encode(row["prompt"]), encode(each)) for row in rows for each in row["samples"]]
    of_groups = [1 + number for number, row in enumerate(rows) for _ in row["samples"]]
    chance = random.Random(0)
    made = [([0], stand_in.draw(512, chance)) for _ in range(64)]
    for name, samples, scopes in (
        ("real, each sample alone", real, list(range(1, 1 + len(real)))),
        ("real, each group alone", real, of_groups),
        ("real, all together", real, [1] * len(real)),
        ("stand-in, each sample alone", made, list(range(1, 1 + len(made)))),
        ("stand-in, all together", made, [1] * len(made)),
    ):
        print(f"{name}: {replay(samples, scopes, drafts, Drafter(device)):.2f} tokens a step")
    drafter, process = Drafter(device), psutil.Process()
    for done in range(_AT_ONCE, 1 + _MANY_SAMPLES, _AT_ONCE):
        noise = [([1], each) for each in models.random_prompts(_AT_ONCE, _BURST_STEPS, done)]
        replay(noise, list(range(done, done + _AT_ONCE)), 1, drafter)
        host, own = process.memory_info().rss, torch.cuda.memory_allocated()
        print(f"{done} samples: {host / MIB:.0f} MiB on the host, {own / MIB:.0f} on the GPU")


if __name__ == "__main__":
    cyclopts.run(main)
