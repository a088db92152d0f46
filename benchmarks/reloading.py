"""Whether pushed full weights give what a fresh engine gives, where only a GPU can tell.

    python -m benchmarks.reloading [ROW ...]

It covers CUDA graphs, fp8 and an Eagle3 draft, on a small random model. A CPU runs only `bf16`.
"""

import math
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal, get_args

import cyclopts
import httpx
import torch

import rollserve
from benchmarks import models
from benchmarks.servers import Ours
from tests.support import full_models
from tests.support.models import TOLERANCE, logits_for, pick

Row = Literal["bf16", "fp8", "draft"]

PUSHES = 3
# Every version gets the same, so a prefix cache that outlived a push would show.
PROMPTS = [[first, *[5, 6, 7] * 50] for first in range(10, 14)]
# In bfloat16, checking several tokens at once rounds differently, which breaks near ties.
DTYPES = {"bf16": "bfloat16", "fp8": "bfloat16", "draft": "float32"}
# Two engines draw other samples, so their mean errors differ by chance.
NOISE = 1.5
FORCED_TOKENS = 41
METRICS_LAG_SECONDS = 3


def greedy(client: rollserve.Client, policy: str | None) -> list[rollserve.Sample]:
    """One at a time, and with `min_tokens` in no burst, since other rows change the last bits."""
    options = {"temperature": 0, "max_tokens": 64, "min_tokens": 1, "ignore_eos": True}
    return [client.rollout([each], policy=policy, **options)[0].samples[0] for each in PROMPTS]


def error_in_bursts(client: rollserve.Client, policy: str | None, model: Any) -> float:
    """The mean distance from transformers in float32. The second run drafts from the first."""
    options, gaps = {"n": 4, "seed": 0, "max_tokens": 64, "ignore_eos": True}, []
    for _ in range(2):
        for group in client.rollout(PROMPTS, policy=policy, **options):
            for sample in group.samples:
                logits = logits_for(model, group.prompt_token_ids, sample.token_ids)
                gaps.append(pick(logits, sample.token_ids) - torch.tensor(sample.logprobs))
    return float(torch.cat(gaps).abs().mean())


def distance(ours: list[rollserve.Sample], theirs: list[rollserve.Sample]) -> float:
    """The largest gap in logprobs, or infinity if tokens differ."""
    if [each.token_ids for each in ours] != [each.token_ids for each in theirs]:
        return math.inf
    pairs = (zip(a.logprobs, b.logprobs, strict=True) for a, b in zip(ours, theirs, strict=True))
    return max(abs(a - b) for pair in pairs for a, b in pair)


def accepted_share(server: Ours, client: rollserve.Client) -> float:
    """Of the draft's proposals, when its first token is the only one allowed."""

    def read_metrics() -> str:
        time.sleep(METRICS_LAG_SECONDS)
        return httpx.get(f"{server.url}/metrics", trust_env=False).text

    forced = {"allowed_token_ids": [full_models.FIRST_DRAFT_TOKEN], "max_tokens": FORCED_TOKENS}
    return full_models.accepted_share(
        read_metrics, lambda: client.rollout([[5, 6]], policy="p", **forced)
    )


def check(
    row: Row, pushed: Ours, fresh: Ours, versions: list[Any], draft: dict[str, Any]
) -> Iterator[tuple[str, float, bool]]:
    with rollserve.Client(fresh.url, admin_key=fresh.key) as client:
        wanted, rounding = greedy(client, None), error_in_bursts(client, None, versions[-1])
    allowed = max(NOISE * rounding, TOLERANCE)
    yield "in bursts, the fresh engine against transformers", rounding, True
    with rollserve.Client(pushed.url, admin_key=pushed.key) as client:
        for model in versions[:-1]:
            client.push("p", model)
            found = distance(greedy(client, "p"), wanted)
            yield "control: other weights against the fresh engine", found, found > 0.1
            found = error_in_bursts(client, "p", versions[-1])
            yield "control: other weights against transformers", found, found > allowed
        padded = None
        if row == "draft":
            share = accepted_share(pushed, client)
            yield "control: share accepted of the first draft", share, share < 0.5
            padded = full_models.padded(
                full_models.always_first(draft), embed_tokens=62, lm_head=28
            )
        client.push("p", versions[-1], draft=padded)
        found = distance(greedy(client, "p"), wanted)
        tolerance = TOLERANCE if row == "draft" else 0
        yield "the last push against the fresh engine", found, found <= tolerance
        found = error_in_bursts(client, "p", versions[-1])
        yield "in bursts, the last push against transformers", found, found <= allowed
        if row == "draft":
            share = accepted_share(pushed, client)
            yield "share accepted of the pushed draft", share, share == 1


def main(*rows: Row, logs: Path | None = None) -> None:
    """Without rows it runs them all, on two servers each, started at once."""
    passed = True
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        base = full_models.save_base(folder / "base", tied=True)
        versions = [full_models.trained(base, seed + 1) for seed in range(PUSHES)]
        full_models.save(versions[-1], folder / "last")
        draft, speculative_config = full_models.save_draft(folder / "draft")

        def start(row: Row, name: str, **settings: Any) -> Ours:
            engine = models.shared_engine_arguments(1, "fp8" if row == "fp8" else None)
            settings |= {"model": folder / name, "dtype": DTYPES[row], "max_loras": 0}
            server = Ours(f"{row} {name}", logs or folder, settings, engine)
            return stack.enter_context(closing(server))

        pairs = {}
        for row in rows or get_args(Row):
            own = {"speculative_config": speculative_config} if row == "draft" else {}
            pairs[row] = start(row, "base", full_weights=True, **own), start(row, "last")
        print(models.device_name())
        for row, (pushed, fresh) in pairs.items():
            try:
                pushed.wait_until_ready()
                fresh.wait_until_ready()
                for what, figure, holds in check(row, pushed, fresh, versions, draft):
                    print(f"  {row:6}{what:50}{figure:<10.3g}{'' if holds else 'FAILED'}")
                    passed &= holds
            except (RuntimeError, rollserve.RollserveError) as error:  # The other rows go on.
                print(f"  {row:6}FAILED: {error}")
                passed = False
    sys.exit(not passed)


if __name__ == "__main__":
    cyclopts.run(main)
