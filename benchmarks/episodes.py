"""What a turn of an episode costs an ingress, by its length and by the number of open episodes.

    python -m benchmarks.episodes [EPISODES]

One process has an ingress, the registry and an engine that takes no time, with Qwen3.5's template
and a folder as the store. Episodes have 33 turns, and grow from 12,000 to 80,000 tokens. They take
their turns in rotation, one at a time, so all stay open. Their rounds alternate with those of a
second service, which has a tenth as many.
"""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from statistics import median
from typing import Any

from pydantic_core import from_json, to_json

from rollserve.core.columns import Columns
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob
from rollserve.ingress.episodes import Episodes
from tests.support.talking import connect, qwen_tokenizer, talking

TURNS, FIRST_TOKENS, LAST_TOKENS = 33, 12_000, 80_000
SHOWN_TURNS = (1, 8, 16, 32)
SENTENCE = "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the warm sun. "
ANSWER = f"{SENTENCE * 3}\n</think>\n\nNext.<|im_end|>"


def text_of(tokens: int) -> str:
    return SENTENCE * (tokens // len(qwen_tokenizer().encode(SENTENCE)))


async def generate(_: str, job: GroupJob, sample: SampleJob, *__: Any) -> AsyncGenerator[Chunk]:
    ids = qwen_tokenizer().encode(ANSWER)
    yield Chunk(
        sample.index, Columns.of(token_ids=ids, logprobs=[0] * len(ids)), Finish("stop", ids[-1])
    )


def time_store_calls(spent: list[float]) -> None:
    """All that an episode adds for the store: its key, the end of its log, and the new turn."""

    def timed(method: Any) -> Any:
        async def call(*given: Any) -> Any:
            began = time.perf_counter()
            try:
                return await method(*given)
            finally:
                spent[0] += time.perf_counter() - began

        return call

    for name in ("authenticate", "log", "record"):
        setattr(Episodes, name, timed(getattr(Episodes, name)))


async def play(count: int, recording: list[float]) -> AsyncGenerator[float]:
    """Yields the seconds that each round of turns took."""
    first, more = text_of(FIRST_TOKENS), text_of((LAST_TOKENS - FIRST_TOKENS) // (TURNS - 1))
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as store:
        async with talking(store, None) as (fleet, door):
            client, http = connect(door)
            (groups,) = fleet.groups.values()
            groups.backend.generate = generate
            fleet.generate = lambda _, job: groups.generate(job)
            episodes = [await client.episode() for _ in range(count)]
            messages = [{"role": "user", "content": first}]
            for turn in range(TURNS):
                body = to_json({"messages": messages})
                for episode in episodes:
                    headers = {"authorization": f"Bearer {episode.key}"}
                    headers["content-type"], recording[0] = "application/json", 0
                    began = time.perf_counter()
                    reply = await http.post("/v1/chat/completions", content=body, headers=headers)
                    seconds["turn", turn].append(time.perf_counter() - began)
                    seconds["recording", turn].append(recording[0])
                found = from_json(reply.raise_for_status().content)
                messages += [found["choices"][0]["message"], {"role": "user", "content": more}]
                if turn in SHOWN_TURNS:
                    own, added = (1000 * median(seconds[e, turn]) for e in ("turn", "recording"))
                    print(
                        f"{count} episodes, turn {turn + 1:2}: {found['usage']['prompt_tokens']} "
                        f"tokens in {len(body) // 1024} KiB take {own:.1f} ms, "
                        f"of which recording {added:.1f}",
                        flush=True,
                    )
                yield sum(seconds["turn", turn])
            await episodes[-1].close()
            assert len(episodes[-1].trajectories) == 1


async def main(count: int) -> None:
    time_store_calls(recording := [0.0])
    small, few, many = play(count // 10, recording), 0.0, 0.0
    async for seconds in play(count, recording):
        few, many = few + await anext(small), many + seconds
    await anext(small, None)
    print(f"{count // 10} take {few:.0f} s and {count} take {many:.0f}: {many / few:.1f} times")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1000))
