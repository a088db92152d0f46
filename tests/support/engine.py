"""The real engine without Ray."""

import os
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest import mock

from rollserve.client.adapter import open_adapter
from rollserve.core.columns import Columns
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import GroupJob, SampleJob, Terms
from rollserve.core.policies import VersionId
from rollserve.core.requests import Sampling
from rollserve.engine import config
from rollserve.engine.engine import Engine
from rollserve.settings import Settings
from rollserve.weights import frozen
from rollserve.weights.checkpoint import locate
from tests.support.in_process import Cluster


class BareEngine:
    def __init__(self, dtype):
        self.dtype = dtype
        self._pushed = {}

    async def fetch(self, version):
        return self._pushed.pop(version)

    async def push(self, source, config=None):
        """Returns what `sample` takes to run on it."""
        payload, version = open_adapter(source, config), VersionId(uuid.uuid4().hex, 1)
        frozen.check(payload.config, record := self.engine.record, [record.card.identity.name])
        self._pushed[version] = payload.config, list(payload.parts(2**30))
        return await self.engine.load(version)

    async def sample(
        self, prompt, adapter=None, seed=None, generated=(), max_tokens=4, variables=None, **options
    ):
        sample = SampleJob(0, ModelInput.of(generated).token_ids, seed, score_prompt=True)
        sampling = Sampling(**{"ignore_eos": True} | options)
        job = GroupJob(
            Terms(), ModelInput.of(prompt), sampling, max_tokens, [sample], variables or {}
        )
        found = SimpleNamespace(columns=Columns(), prompt_scores=None, prompt_experts=None)
        async for chunk in self.engine.generate(uuid.uuid4().hex, job, sample, adapter):
            found.columns.extend(chunk.columns)
            found.prompt_scores = found.prompt_scores or chunk.prompt_scores
            found.prompt_experts = found.prompt_experts or chunk.prompt_experts
            found.finish, found.cached_tokens = chunk.ending, chunk.cached_tokens
        found.token_ids, found.logprobs = found.columns.token_ids, found.columns.logprobs
        return found


class Shelf(dict):
    async def read_reference(self, key):
        return self.get(key)

    async def keep_reference(self, key, data):
        self[key] = data


SHELF = Shelf()


async def _start(settings, fetch, slow):
    os.environ.pop("VLLM_CPU_OMP_THREADS_BIND", None)  # The last engine's, which had other ranks.
    scheduler = f"tests.support.steady_bursts.{'Slow' * slow}Scheduler"
    with mock.patch.object(config, "SCHEDULER", scheduler):
        return await Engine.start(settings, locate(settings, None), 0, fetch, SHELF, print)


@asynccontextmanager
async def bare_engine(folder, slow=False, **options):
    settings = Settings(model=str(folder), **options)
    bare = BareEngine(settings.dtype)
    bare.engine = await _start(settings, bare.fetch, slow)
    bare.config = bare.engine._llm.vllm_config
    try:
        yield bare
    finally:
        bare.engine.stop()


@asynccontextmanager
async def real_cluster(folder, store, slow=False, **options):
    """The in-process cluster, with a real tokenizer, and replicas that all run one real engine."""
    settings, tasks = Settings(model=str(folder), store=str(store), auth=False, **options), []
    fleet = Cluster(tasks, settings, None)
    engine = await _start(settings, fleet.fetch, slow)
    fleet.backend, fleet.record = engine, engine.record
    try:
        await fleet.record_model(engine.record)
        fleet.add_replica()
        yield fleet, fleet.add_ingress()
    finally:
        for task in [*tasks, *fleet.registry._chores]:
            task.cancel()
        engine.stop()
