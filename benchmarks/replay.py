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
from rollserve.core.limits import DRAFT_CONTEXT, MIB
from rollserve.engine.kernels.drafts import Drafter
from rollserve.engine.kernels.sequences import Sequences

_BURST_STEPS = 4
_MANY_SAMPLES, _AT_ONCE = 100_000, 10_000

Sample = tuple[list[int], list[int]]
"""Its prompt, and the tokens drawn."""


def replay(samples: list[Sample], scopes: list[int], drafts: int, drafter: Drafter) -> float:
    """All run at once, and the drafter learns after each burst, as in the engine."""
    prompts = [[0] * DRAFT_CONTEXT + prompt for prompt, _ in samples]
    marks = [
        scope * (at >= DRAFT_CONTEXT)
        for scope, prompt in zip(scopes, prompts, strict=True)
        for at in range(len(prompt))
    ]
    drafter.learn(_ints([token for each in prompts for token in each]), torch.tensor(marks))
    lengths = _ints([len(tokens) for _, tokens in samples])
    width = int(lengths.max()) + 1 + drafts
    texts = _ints([tokens + [0] * (width - len(tokens)) for _, tokens in samples])
    recent, drawn = _ints([each[-DRAFT_CONTEXT:] for each in prompts]), torch.zeros_like(lengths)
    state, total, steps = Sequences(recent, drawn, torch.tensor(scopes)), int(lengths.sum()), 0
    while len(lengths):
        state.begin(_BURST_STEPS, drafts, lengths)
        for _ in range(_BURST_STEPS):
            state.draft(drafter)
            sampled = texts.gather(1, drawn[:, None] + torch.arange(1 + drafts))
            gained = state.accept(sampled.ravel())[:, 0]
            drawn, steps = drawn + gained, steps + int(gained.count_nonzero())
        state.teach(drafter)
        state.keep(running := (drawn < lengths).nonzero()[:, 0])
        texts, drawn, lengths = texts[running], drawn[running], lengths[running]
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
        replay(noise, list(range(done, done + _AT_ONCE)), 0, drafter)
        host, own = process.memory_info().rss, torch.cuda.memory_allocated()
        print(f"{done} samples: {host / MIB:.0f} MiB on the host, {own / MIB:.0f} on the GPU")


if __name__ == "__main__":
    cyclopts.run(main)
