"""The real registry, ingress and replica logic on one event loop, around scripted engines."""

import asyncio
import copy
import itertools
import time
from collections import defaultdict
from contextlib import aclosing, asynccontextmanager
from functools import cache

import httpx
from starlette.datastructures import State

from rollserve.api.encoding import group_data, json_chunks, result_data
from rollserve.api.rest import create_app
from rollserve.api.service import Service
from rollserve.client.asynchronous import AsyncClient
from rollserve.client.rollout import build_batch
from rollserve.client.weights import open_weights
from rollserve.core import calls
from rollserve.core.caller import ADMIN, API
from rollserve.core.messages import DesiredState
from rollserve.core.policies import FULL_WEIGHTS
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import Group, RolloutEvent, RolloutResult, RolloutStart
from rollserve.core.schema import parse
from rollserve.core.status import ReplicaStatus
from rollserve.errors import ReplicaLostError
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.rollout import Rollout, Switched
from rollserve.registry.registry import Registry
from rollserve.replica.full_weight_runner import FullWeightRunner
from rollserve.replica.group_runner import GroupRunner
from rollserve.replica.source import Source
from rollserve.settings import Settings
from tests.support.adapters import CONFIG, weights
from tests.support.scripted import FULL, SCRIPTED, ScriptedBackend, full_file


def request(prompts=([1, 2],), **options):
    batch = build_batch(prompts, {"max_tokens": 10} | options)
    return parse(RolloutRequest, batch.model_dump(exclude_unset=True, by_alias=True))


async def until(condition, seconds=600):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


async def start(fleet, ingress, *arguments, **options):
    """A rollout of which the ingress has some tokens."""
    before = fleet.delivered
    running = asyncio.create_task(ingress.run(request(*arguments, **options)))
    await until(lambda: fleet.delivered > before + 30)
    return running


def samples(result):
    return [sample for group in result.groups for sample in group.samples]


async def decoded(kind, data):
    return kind.model_validate_json(b"".join([chunk async for chunk in json_chunks(data)]))


_first_app = cache(lambda: create_app(None))


def app_of(service):
    """Building the routes takes longer than most tests, so all share them."""
    app = copy.copy(_first_app())
    app.state = State({"service": service})
    return app


class Door:
    """An ingress, with its replies as a client reads them."""

    def __init__(self, service):
        self.service = service

    async def abort(self, request_id, caller=ADMIN):
        return await self.service.ingress.abort(request_id, caller)

    def open(self, asked, caller="api", live=False):
        named = API.model_copy(update={"name": caller}) if isinstance(caller, str) else caller
        return Rollout(self.service.ingress, asked, named, time.monotonic(), live)

    def client(self, **options):
        """The SDK. Only a data port takes a socket."""
        made = AsyncClient("http://127.0.0.1:9", api_key="", **options)
        app = httpx.ASGITransport(app_of(self.service))
        made._transport._http = httpx.AsyncClient(transport=app, base_url="http://here")
        return made

    async def run(self, asked, caller="api"):
        return await decoded(RolloutResult, result_data(*await self.open(asked, caller).result()))

    async def stream(self, asked):
        async with aclosing(self.open(asked).events()) as events:
            async for event in events:
                if isinstance(event, GroupProgress):
                    yield RolloutEvent(group=await decoded(Group, group_data(event)))
                elif isinstance(event, RolloutStart):
                    yield RolloutEvent(start=event)
                else:
                    yield RolloutEvent(
                        metadata=event.metadata if isinstance(event, Switched) else None
                    )


class Cluster:
    """Also stands between the others and the registry, so that it can be restarted under them."""

    def __init__(self, tasks, settings, record):
        self.settings, self.registry = settings, Registry(settings)
        self.groups, self.jobs, self.marks = {}, [], {0: 0}
        self.record, self.delivered = record, 0
        self.misroute, self.backend, self.make_backend = {}, None, ScriptedBackend
        self.served = defaultdict(set)
        """By version, the samples that it has given tokens."""
        self._tasks, self._names = tasks, itertools.count()
        self._service = Service(settings, self, self)

    def __getattr__(self, name):
        return getattr(self.registry, name)

    def restart_registry(self):
        for chore in self.registry._chores:
            chore.cancel()
        self.registry = Registry(self.settings)

    def add_ingress(self):
        service = Service(self.settings, self, self)
        if self.backend is None:
            service.ingress.tokenizer._tokenizer = object()
        self._tasks.append(asyncio.create_task(service.keep_up()))
        return Door(service)

    def add_replica(self, **options):
        name, record = f"replica-{next(self._names)}", self.record
        opening = asyncio.ensure_future(Source.open(self, name, "127.0.0.1"))

        async def fetch(version):
            return await (await opening).fetch(version)

        async def reader(version):
            return await (await opening).reader(version)

        backend = self.backend or self.make_backend(fetch, record=record, **options)
        groups = self.groups[name] = (
            FullWeightRunner(backend, name, reader, lambda: None)
            if self.settings.full_weights
            else GroupRunner(backend, name)
        )

        async def obey():
            desired = DesiredState()
            while name in self.groups:
                groups.obey(desired := await self.poll_desired_state(desired))

        async def report():
            status = ReplicaStatus(id=name, state="ready", node="here", pid=0)
            while name in self.groups and not backend.dead:
                groups.describe(status)
                await self.report(status, None, groups.weight_state, (await opening).port)
                await asyncio.sleep(0.005)
            await self.retire(name, [])
            self.replace_replica(name)

        self._tasks.append(asyncio.create_task(obey()))
        if self.settings.full_weights:
            self._tasks.append(asyncio.create_task(report()))
        return name

    async def fetch(self, version):
        return await (await Source.open(self, "", "127.0.0.1")).fetch(version)

    def replace_replica(self, name):
        if self.groups.pop(name, None):
            self.add_replica()

    async def call(self, name, /, **fields):
        """As an admin would make it."""
        return await self._service.answer(parse(calls.BY_NAME[name], fields), ADMIN)

    async def push(self, data, **fields):
        return await self.call("Push", weights=data, **{"policy": "p", "config": CONFIG} | fields)

    async def put_part(self, upload_id, index, data):
        await self.call("PutPart", upload_id=upload_id, index=index, data=data)

    async def publish(self, mark, policy="p"):
        full = self.settings.full_weights
        data, config = (full_file(mark), FULL_WEIGHTS) if full else (weights(mark), CONFIG)
        published = await self.push(data, policy=policy, config=config)
        self.marks[published.version] = mark
        return published.version

    async def push_model(self, model, policy="p"):
        payload = open_weights(model, None, None)
        data = b"".join(payload.parts(2**30))
        return (await self.push(data, policy=policy, config=payload.config)).version

    def drawn(self):
        return sum(groups.generated_tokens for groups in self.groups.values())

    def replicas(self):
        return list(self.groups)

    async def parse(self, job):
        return next(iter(self.groups.values())).backend.parse(job)

    async def describe_format(self, *asked):
        return next(iter(self.groups.values())).backend.describe_format(*asked)

    async def recall(self, replica, job_ids):
        if replica in self.groups:
            self.groups[replica].recall(job_ids)

    async def generate(self, replica, job):
        self.jobs.append(copy.deepcopy(job))
        if (groups := self.groups.get(replica := self.misroute.get(replica, replica))) is None:
            raise ReplicaLostError("gone")
        try:
            async with aclosing(groups.generate(job)) as replies:
                async for batch in replies:
                    if replica not in self.groups:
                        raise ReplicaLostError("killed")
                    self.delivered += sum(len(chunk.columns) for chunk in batch.chunks)
                    self.served[job.terms.flow.version] |= {
                        (job.prompt.token_ids[0], chunk.index)
                        for chunk in batch.chunks
                        if chunk.columns
                    }
                    yield batch
        finally:
            if groups.backend.dead:
                self.replace_replica(replica)


@asynccontextmanager
async def cluster(store, replicas=1, recorded=True, card=None, record=None, **settings):
    """`card` has changes to the model's limits."""
    tasks, record = [], record or (FULL if settings.get("full_weights") else SCRIPTED)
    record = record.model_copy(update={"card": record.card.model_copy(update=card)})
    made = Cluster(
        tasks, Settings(model="tiny", store=str(store), **{"auth": False} | settings), record
    )
    if recorded:
        await made.record_model(made.record)
    for _ in range(replicas):
        made.add_replica()
    try:
        yield made, made.add_ingress()
    finally:
        for task in [*tasks, *made.registry._chores]:
            task.cancel()
