"""An engine without a model. Its tokens depend on all that went before and on the weights."""

import asyncio
import heapq
import itertools
import math
import random
import zlib
from contextlib import asynccontextmanager

import numpy as np
from safetensors.numpy import save

from rollserve.core.columns import Columns
from rollserve.core.jobs import Chunk, Finish, Format
from rollserve.core.model import ModelRecord, Tensor
from rollserve.core.status import EngineBuild
from rollserve.errors import ReplicaLostError
from rollserve.weights.tensors import TensorFile
from tests.support.adapters import CARD, RECORD, A

MARK = "mark.weight"
SCRIPTED = RECORD.model_copy(update={"card": CARD.model_copy(update={"max_model_len": 100_000})})
FULL = ModelRecord(
    card=SCRIPTED.card.model_copy(update={"full_weights": True, "max_loras": 0}),
    modules={},
    tensors={MARK: Tensor(shape=(4, 5))},
)
POISON = 99


def full_tensors(mark=0.5):
    return {MARK: np.full((4, 5), mark, np.float32)}


def full_file(mark=0.5):
    return save(full_tensors(mark))


def next_token(prefix, mark):
    """`mark` is the value that fills the adapter's tensors, and 0 for the base model."""
    return zlib.crc32(np.array(prefix).astype(np.uint8), int(mark)) % POISON


def expected_tokens(prompt, mark, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, mark))
    return tokens[len(prompt) :]


def assert_scripted(group, marks):
    """Every token is the one that its span's version draws. `marks` has each version's."""
    assert group.error is None, group.error
    for sample in group.samples:
        drawn = []
        for span in sample.versions:
            assert span.start == len(drawn)
            prefix = group.prompt_token_ids + drawn
            drawn += expected_tokens(prefix, marks[span.version], span.end - span.start)
        assert sample.token_ids == drawn
        assert sample.logprobs == [-token for token in drawn]


class Seats:
    """As in vLLM, only so many samples run, and the waiting ones start in order of their rank."""

    def __init__(self, count):
        self._free, self._waiting, self._arrivals = count, [], itertools.count()

    @asynccontextmanager
    async def take(self, rank):
        seat = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), seat))
        self._fill()
        try:
            await seat
            yield
        finally:
            self._free += not seat.cancelled()
            self._fill()

    def _fill(self):
        while self._free and self._waiting:
            if not (seat := heapq.heappop(self._waiting)[-1]).done():
                self._free -= 1
                seat.set_result(None)


class ScriptedBackend:
    """A prompt that starts with POISON kills it."""

    def __init__(self, fetch, step_seconds=0.002, record=SCRIPTED):
        self.record, self.dead, self.step_seconds = record, False, step_seconds
        self.mark, self.mortal, self.held = 0, False, None
        self.build = EngineBuild(vllm="none", tuned=True)
        self._fetch, self._seats = fetch, Seats(record.card.max_sequences)

    async def load(self, version):
        _, parts = await self._fetch(version)
        return float(np.frombuffer(TensorFile(parts).read(A), np.float32)[0])

    async def replace(self, file):
        """Full weights. It dies half-way on a mark of POISON."""
        self.mark = None
        await asyncio.sleep(self.step_seconds * 20)
        self.held = file and file.read_bytes()
        marked = file and MARK in (tensors := TensorFile([self.held])).specs
        mark = np.frombuffer(tensors.read(MARK), np.float32)[0] if marked else 0
        if mark == POISON and self.mortal:
            self.dead = True
            raise OSError("half-way")
        self.mark = float(mark)

    async def generate(self, request_id, job, sample, mark, rank):
        prefix = [*job.prompt.token_ids, *sample.generated]
        left = job.max_tokens - len(sample.generated)
        self.dead |= prefix[0] == POISON
        async with self._seats.take(rank):
            if job.sampling.only_scores:
                scores = Columns.of(token_ids=prefix, logprobs=[math.nan, *[-1] * len(prefix[1:])])
                yield Chunk(sample.index, Columns(), Finish("length"), scores)
            while left:
                count = min(left, random.randint(1, 4))
                await asyncio.sleep(self.step_seconds * count)
                if self.dead:
                    raise ReplicaLostError
                tokens = expected_tokens(prefix, mark or self.mark, count)
                prefix, left = prefix + tokens, left - count
                columns = Columns.of(token_ids=tokens, logprobs=[-token for token in tokens])
                yield Chunk(sample.index, columns, None if left else Finish("length"))

    async def unload(self, mark): ...

    async def abort(self, request_ids): ...

    async def ping(self): ...

    def describe_format(self, tools, variables):
        return Format()

    def metrics(self):
        return []

    def stop(self): ...
