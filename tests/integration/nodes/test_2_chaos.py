"""Rollouts, episodes and pushes, while replicas, ingresses, the registry and a node are killed.

Meanwhile the store is slow at times, readers stall, and a second caller sends batches that fill the
fleet.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress

import httpx
import psutil
import pytest

import rollserve
from tests.support.adapters import CONFIG, tensors
from tests.support.scripted import assert_scripted, next_token
from tests.support.service import wait_for

POLICIES = ("left", "right")
CALLERS = 24
TURNS, TURN_TOKENS = 4, 12


class Run:
    def __init__(self, cluster, clients, seed):
        self.cluster, self.clients, self.random = cluster, clients, random.Random(seed)
        self.policies = [f"{name}-{os.urandom(4).hex()}" for name in POLICIES]
        self.marks = {policy: {} for policy in self.policies}
        self.drawn, self.others, self.kills = [], [], Counter()
        self.episodes = []

    async def reach(self, rollouts):
        while len(self.drawn) < rollouts:
            await asyncio.sleep(0.02)

    async def push(self, policy, mark):
        version = await self.clients[mark % 2].push(
            policy, tensors(mark), CONFIG, metadata={"mark": mark}
        )
        assert version == len(self.marks[policy]) + 1
        self.marks[policy][version] = mark

    async def keep_pushing(self, policy, marks, rollouts):
        for index, mark in enumerate(marks):
            await self.reach(rollouts * index // len(marks))
            await self.push(policy, mark)

    def plan(self):
        prompts = [[self.random.randrange(90)] for _ in range(self.random.randint(1, 3))]
        options = {"n": self.random.randint(1, 3), "max_tokens": self.random.randint(1, 40)}
        options["on_update"] = self.random.choice(["finish", "finish", "switch"])
        return self.random.choice(self.clients), self.random.choice(self.policies), prompts, options

    async def keep_drawing(self, plans):
        for client, policy, prompts, options in plans:
            acknowledged = max(self.marks[policy])
            groups = await client.rollout(prompts, policy=policy, **options)
            self.drawn.append((policy, acknowledged, prompts, options, groups))

    async def keep_killing(self, victims, rollouts):
        for index, victim in enumerate(victims, 1):
            await self.reach(rollouts * index // (len(victims) + 1))
            part = "replica" if victim == "node" else victim
            while not (pids := self.cluster.pids(part)):
                await asyncio.sleep(0.2)
            with suppress(psutil.NoSuchProcess):
                if victim == "node":
                    node = self.cluster.node_of(self.random.choice(pids))
                    await asyncio.to_thread(self.cluster.kill_node, node)
                    await asyncio.to_thread(self.cluster.add_node, "gpu")
                else:
                    psutil.Process(self.random.choice(pids)).kill()
                self.kills[victim] += 1

    async def keep_slowing_the_store(self, times, rollouts):
        """Rollouts on the other policy must go on meanwhile."""
        mark = self.cluster.folder / "store/slow"
        for index in range(times):
            await self.reach(rollouts * (2 * index + 1) // (2 * times))
            slow, other = self.random.sample(self.policies, 2)
            mark.write_text(slow)
            for _ in range(5):
                await self.clients[0].rollout([[1]], policy=other, max_tokens=40)
            mark.unlink()

    async def keep_stalling(self, times, rollouts):
        """Each reads one group, and the rest only after many other rollouts have ended."""
        for index in range(times):
            policy, prompts = self.policies[index % 2], [[index % 90] * 3000] * 100
            await self.reach(rollouts * index // times)
            groups = self.clients[index % 2].stream(prompts, policy=policy, max_tokens=2)
            read = [await anext(groups)]
            await self.reach(rollouts * (index + 1) // times)
            self.others += [(policy, [*read, *[group async for group in groups]], len(prompts))]

    async def keep_competing(self, times, rollouts):
        key = self.cluster.keys["api-key"]
        async with rollserve.AsyncClient(self.cluster.url, api_key=key, retry_seconds=180) as rival:
            for index in range(times):
                await self.reach(rollouts * index // times)
                policy, prompts = self.policies[index % 2], [[each % 90] for each in range(120)]
                groups = await rival.rollout(prompts, policy=policy, n=16, max_tokens=4)
                self.others.append((policy, groups, len(prompts)))

    async def keep_playing(self, times, rollouts):
        for index in range(times):
            await self.reach(rollouts * index // times)
            policy, messages = self.policies[index % 2], []
            options = {"policy": policy, "max_tokens": TURN_TOKENS, "ignore_eos": True}
            options["on_update"] = self.random.choice(["finish", "switch"])
            async with self.clients[index % 2].episode(**options) as episode:
                for turn in range(TURNS):
                    messages.append({"role": "user", "content": f"Step {turn}"})
                    messages.append(await self.answer(episode.key, messages))
            self.episodes.append((policy, episode.trajectories))

    async def answer(self, key, messages):
        """As an agent that retries would ask."""
        headers = {"Authorization": f"Bearer {key}", "Idempotency-Key": str(len(messages))}
        async with httpx.AsyncClient(headers=headers, timeout=None, trust_env=False) as http:
            while True:
                with suppress(httpx.TransportError):
                    asked = {"model": "any", "messages": messages}
                    reply = await http.post(f"{self.cluster.url}/v1/chat/completions", json=asked)
                    if not reply.is_server_error:
                        assert reply.is_success, reply.text
                        with suppress(ValueError):  # Its ingress died after a heartbeat.
                            return reply.json()["choices"][0]["message"]
                await asyncio.sleep(0.2)

    async def check(self):
        for policy, (row,) in self.episodes:
            assert sum(row.loss_mask) == TURNS * TURN_TOKENS
            for at, version in enumerate(row.versions):
                if version is not None:
                    token = next_token(row.token_ids[:at], self.marks[policy][version])
                    assert (row.token_ids[at], row.logprobs[at]) == (token, -token)
        for policy, groups, count in self.others:
            assert sorted(group.index for group in groups) == list(range(count))
            for group in groups:
                assert_scripted(group, self.marks[policy])
                assert {sample.finish_reason for sample in group.samples} == {"length"}
        for policy, acknowledged, prompts, options, groups in self.drawn:
            assert [group.prompt_token_ids for group in groups] == prompts
            told = {version: metadata["mark"] for version, metadata in groups.metadata.items()}
            assert told.items() <= self.marks[policy].items()
            assert min(told) >= acknowledged
            assert len(told) == 1 or options["on_update"] == "switch"
            for group in groups:
                assert_scripted(group, told)
                lengths = [len(sample.token_ids) for sample in group.samples]
                assert lengths == [options["max_tokens"]] * options["n"]
        for policy, marks in self.marks.items():
            info = await self.clients[0].policy(policy)
            assert info.version == len(marks)
            for kept in info.versions[-8:]:
                pinned = f"{policy}@{kept.version}"
                (group,) = await self.clients[0].rollout([[1]], policy=pinned, max_tokens=4)
                assert_scripted(group, {kept.version: marks[kept.version]})


@pytest.mark.parametrize(
    ("rollouts", "pushes", "rounds"),
    [
        (500, 20, 1),
        pytest.param(25_000, 1000, 8, marks=[pytest.mark.long, pytest.mark.timeout(7200)]),
    ],
)
def test_nothing_is_lost_wrong_or_stale(cluster, client, rollouts, pushes, rounds):
    if len(cluster.pids("ingress")) < 2:
        cluster.add_node("ingress")
        cluster.submit(minReplicas=3, maxReplicas=3, ingressReplicas=2)
        wait_for(
            lambda: len(cluster.pids("replica")) == 3 and len(cluster.pids("ingress")) == 2, 120
        )

    async def run():
        async with AsyncExitStack() as stack:
            opening = (
                cluster.client(each, rollserve.AsyncClient, retry_seconds=180)
                for each in ("rest", "grpc")
            )
            clients = [await stack.enter_async_context(each) for each in opening]
            chaos = Run(cluster, clients, seed=int(os.environ.get("CHAOS_SEED", 0)))
            victims = ["replica", "ingress", "registry", "node"] * rounds
            chaos.random.shuffle(victims)
            plans = iter([chaos.plan() for _ in range(rollouts)])
            async with asyncio.TaskGroup() as tasks:
                for index, policy in enumerate(chaos.policies, 1):
                    first, *marks = range(index, pushes + 1, len(POLICIES))
                    await chaos.push(policy, first)
                    tasks.create_task(chaos.keep_pushing(policy, marks, rollouts))
                tasks.create_task(chaos.keep_killing(victims, rollouts))
                tasks.create_task(chaos.keep_slowing_the_store(rounds, rollouts))
                tasks.create_task(chaos.keep_stalling(2 * rounds, rollouts))
                tasks.create_task(chaos.keep_competing(2 * rounds, rollouts))
                for _ in range(3):
                    tasks.create_task(chaos.keep_playing(rollouts // 100, rollouts))
                for _ in range(CALLERS):
                    tasks.create_task(chaos.keep_drawing(plans))
            await chaos.check()
            assert (len(chaos.drawn), sum(map(len, chaos.marks.values()))) == (rollouts, pushes)
            assert len(chaos.kills) == 4
            print(f"{rollouts} rollouts and {pushes} pushes, with kills: {dict(chaos.kills)}")

    asyncio.run(run())
    wait_for(lambda: not client.rollouts())
    assert any(line["event"] == "replica lost" for line in cluster.log())
