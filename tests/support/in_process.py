"""The real registry, ingress and replica logic on one event loop, around scripted engines."""

import asyncio
import copy
import itertools
from contextlib import aclosing, asynccontextmanager

from rollserve.api.service import Service
from rollserve.client.rollout import build_request
from rollserve.core.messages import DesiredState
from rollserve.core.policies import FULL_WEIGHTS, Push
from rollserve.core.status import ReplicaStatus
from rollserve.errors import ReplicaLostError
from rollserve.registry.registry import Registry
from rollserve.registry.uploads import Part
from rollserve.replica.full_weight_runner import FullWeightRunner
from rollserve.replica.group_runner import GroupRunner
from rollserve.settings import Settings
from tests.support.adapters import CONFIG, weights
from tests.support.scripted import FULL, SCRIPTED, ScriptedBackend


def share(data):
    return Part(bytes(data), bytes(data))


def request(prompts=([1, 2],), **options):
    return build_request(prompts, {"max_tokens": 10} | options)


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


async def start(fleet, ingress, *arguments, **options):
    """A rollout that has drawn some tokens."""
    before = fleet.drawn()
    running = asyncio.create_task(ingress.run(request(*arguments, **options)))
    await until(lambda: fleet.drawn() > before + 30)
    await asyncio.sleep(0.02)
    return running


def samples(result):
    return [sample for group in result.groups for sample in group.samples]


class Cluster:
    """Also stands between the others and the registry, so that it can be restarted under them."""

    def __init__(self, tasks, settings):
        self.settings, self.registry = settings, Registry(settings, share)
        self.groups, self.jobs, self.marks = {}, [], {0: 0}
        self.record = FULL if settings.full_weights else SCRIPTED
        self._tasks, self._names = tasks, itertools.count()

    def __getattr__(self, name):
        return getattr(self.registry, name)

    def restart_registry(self):
        for chore in self.registry._chores:
            chore.cancel()
        self.registry = Registry(self.settings, share)

    def add_ingress(self):
        service = Service(self.settings, self, self)
        service.tokenizer._tokenizer = object()
        self._tasks.append(asyncio.create_task(service.rollouts.follow_registry()))
        return service.rollouts

    def add_replica(self, **options):
        name, record = f"replica-{next(self._names)}", self.record
        backend = ScriptedBackend(lambda version: self.fetch(version), record=record, **options)
        groups = self.groups[name] = (
            FullWeightRunner(backend, name, self._fetch_part, lambda: None)
            if self.settings.full_weights
            else GroupRunner(backend)
        )

        async def obey():
            desired = DesiredState()
            while name in self.groups:
                groups.obey(desired := await self.poll_desired_state(desired))

        async def report():
            status = ReplicaStatus(id=name, state="ready", node="here", pid=0)
            while name in self.groups and not backend.dead:
                groups.describe(status)
                await self.report(status, None, groups.holding)
                await asyncio.sleep(0.005)
            await self.retire(name, [])
            self.replace_replica(name)

        self._tasks.append(asyncio.create_task(obey()))
        if self.settings.full_weights:
            self._tasks.append(asyncio.create_task(report()))
        return name

    async def _fetch_part(self, version, index):
        stored, (data,) = await self.fetch_part(version, index)
        return stored, data

    def replace_replica(self, name):
        if self.groups.pop(name, None):
            self.add_replica()

    async def publish(self, mark, policy="p"):
        config = FULL_WEIGHTS if self.settings.full_weights else CONFIG
        published = await self.push(Push(policy=policy, config=config), weights(mark))
        self.marks[published.version] = mark
        return published.version

    def drawn(self):
        return sum(groups.generated_tokens for groups in self.groups.values())

    def replicas(self):
        return list(self.groups)

    async def generate(self, replica, job):
        self.jobs.append(copy.deepcopy(job))
        groups = self.groups[replica]
        try:
            async with aclosing(groups.generate(job)) as replies:
                async for chunks in replies:
                    if replica not in self.groups:
                        raise ReplicaLostError("killed")
                    yield chunks
        finally:
            if groups.backend.dead:
                self.replace_replica(replica)


@asynccontextmanager
async def cluster(store, replicas=1, recorded=True, **settings):
    tasks = []
    made = Cluster(tasks, Settings(model="tiny", store=str(store), auth=False, **settings))
    if recorded:
        await made.record_model(made.record)
    for _ in range(replicas):
        made.add_replica()
    try:
        yield made, made.add_ingress()
    finally:
        for task in [*tasks, *made.registry._chores]:
            task.cancel()
