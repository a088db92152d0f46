"""A scripted engine that answers in text, behind Qwen3.5's template and vLLM's own parsers."""

import asyncio
import itertools
import json
import zlib
from array import array
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import httpx

from rollserve.core.columns import Columns
from rollserve.core.jobs import Chunk, Finish
from rollserve.engine.parsers import Parsers, find_parsers
from rollserve.settings import Settings
from tests.support.in_process import app_of, cluster, until
from tests.support.models import make_tokenizer
from tests.support.scripted import SCRIPTED, ScriptedBackend

PARSERS = {"reasoning_parser": "qwen3", "tool_call_parser": "qwen3_coder"}
MARKS = ["<|im_start|>", "<|im_end|>"]


@cache
def qwen_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(MARKS, special_tokens=True)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    templates = Path(find_spec("trl").origin).parent / "chat_templates"
    tokenizer.chat_template = (templates / "qwen3_5_think.jinja").read_text()
    return tokenizer


def call_text(name, **arguments):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    given = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"


def logprob_after(ids, mark):
    """It tells what the token came after, and which weights drew it."""
    return -(zlib.crc32(array("i", ids), int(mark)) % 4096) / 64


class TalkingBackend(ScriptedBackend):
    """`say` gets a prompt's text and a sample's number, and gives what follows `<think>`."""

    def __init__(self, fetch, record, say, drawn, numbers):
        super().__init__(fetch, record=record)
        self._say, self._drawn, self._numbers = say, drawn, numbers
        parsers = Parsers(find_parsers(Settings(model="m", **PARSERS)), qwen_tokenizer())
        self.parse, self.describe_format = parsers.parse, parsers.describe_format

    async def generate(self, request_id, job, sample, mark, rank):
        tokenizer, prompt = qwen_tokenizer(), job.prompt.token_ids.tolist()
        if not sample.generated:
            text = self._say(tokenizer.decode(prompt), next(self._numbers)) + MARKS[1]
            # One token for each character, which is not how the tokenizer would split it.
            parts = (tokenizer.encode(text[at : at + 1]) for at in range(3))
            self._drawn[job.terms.flow.request_id] = [
                *itertools.chain(*parts),
                *tokenizer.encode(text[3:]),
            ]
        whole = self._drawn[job.terms.flow.request_id]
        ids = whole[: job.max_tokens]
        for start in range(len(sample.generated), len(ids), 8):
            await asyncio.sleep(self.step_seconds)
            run = ids[start : start + 8]
            logprobs = [
                logprob_after(prompt + ids[:at], mark or self.mark)
                for at in range(start, start + len(run))
            ]
            columns = Columns.of(token_ids=run, logprobs=logprobs)
            chunk = Chunk(
                sample.index, columns, self._ending(ids, whole) if start + 8 >= len(ids) else None
            )
            if job.sampling.return_sampling_mask:
                columns.extend(Columns.of(mask_sizes=[1] * len(run), mask_ids=run))
            if job.sampling.return_routed_experts:  # Each position's expert is its own token.
                columns.experts.extend((prompt + ids)[len(prompt) + start - 1 :][: len(run)])
                chunk.prompt_experts = array("h", prompt[:-1])
            yield chunk

    def _ending(self, ids, whole):
        return Finish("stop", ids[-1]) if ids == whole else Finish("length")


def connect(door):
    """The SDK and an agent's HTTP client, at one ingress."""
    door.service.ingress.tokenizer._tokenizer = qwen_tokenizer()
    transport = httpx.ASGITransport(app_of(door.service))
    return door.client(), httpx.AsyncClient(transport=transport, base_url="http://here")


@asynccontextmanager
async def talking(store, say, replicas=1, record=SCRIPTED, **settings):
    tokenizer = qwen_tokenizer()
    card = {"vocab_size": len(tokenizer), "eos_token_ids": tokenizer.encode(MARKS[1])}
    card |= {"max_model_len": 400_000, "routing_shape": (1, 1)}
    async with cluster(store, 0, card=card, record=record, **PARSERS | settings) as (fleet, door):
        fleet.make_backend = partial(TalkingBackend, say=say, drawn={}, numbers=itertools.count())
        for _ in range(replicas):
            fleet.add_replica()
        door.service.ingress.tokenizer._tokenizer = tokenizer
        await until(lambda: door.service.ingress.registry.state.card)
        yield fleet, door


def assert_rows_exact(trajectories, marks):
    """Each sampled token has the logprob that its version gives it on its row."""
    for row in trajectories:
        for at, version in enumerate(row.versions):
            if version is not None:
                assert row.logprobs[at] == logprob_after(row.token_ids[:at], marks[version])


def trained_texts(trajectories):
    runs = (
        [token for token, _ in run]
        for row in trajectories
        for trains, run in itertools.groupby(
            zip(row.token_ids, row.loss_mask, strict=True), lambda each: each[1]
        )
        if trains
    )
    return list(map(qwen_tokenizer().decode, runs))
