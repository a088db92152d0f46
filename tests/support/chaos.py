"""Rollouts, episodes and pushes, while replicas, ingresses, the registry and a node are killed.

Meanwhile the store is slow at times, readers stall, and a greedy key sends more than the queue
takes. The cluster may be for adapters or for full weights.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress

import httpx
import psutil

import rollserve
from tests.support.adapters import CONFIG, tensors
from tests.support.scripted import assert_scripted, full_tensors, next_token
from tests.support.scripted_app import UNCHANGING
from tests.support.service import wait_for

POLICIES = ("left", "right")
CALLERS = 24
VALUES = {"maxLoraRank": 8, "hangTimeoutSeconds": 15, "maxQueuedSamples": 2048}
TURNS, TURN_TOKENS = 4, 12


class Run:
    def __init__(self, cluster, clients, seed):
        self.cluster, self.clients, self.random = cluster, clients, random.Random(seed)
        self.full = bool(cluster.values.get("fullWeights"))
        names = POLICIES[:1] if self.full else POLICIES
        self.policies = [f"{name}-{os.urandom(4).hex()}" for name in names]
        self.marks = {policy: {} for policy in self.policies}
        self.drawn, self.others, self.kills = [], [], Counter()
        self.episodes, self.memory, self.deltas = [], [], 0

    def policy(self, index):
        return self.policies[index % len(self.policies)]

    async def reach(self, rollouts):
        while len(self.drawn) < rollouts:
            await asyncio.sleep(0.02)

    async def push(self, policy, mark):
        client = self.clients[mark // 5 % 2]  # A delta builds on its own client's last push.
        given = (full_tensors(mark) | UNCHANGING,) if self.full else (tensors(mark), CONFIG)
        version = await client.push(policy, *given, metadata={"mark": mark})
        assert version == len(self.marks[policy]) + 1
        self.marks[policy][version] = mark
        if self.full:
            newest = (await client.policy(policy)).versions[-1]
            self.deltas += newest.sent_bytes < newest.size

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
            policy, prompts = self.policy(index), [[index % 90] * 3000] * 100
            await self.reach(rollouts * index // times)
            groups = self.clients[index % 2].stream(prompts, policy=policy, max_tokens=2)
            read = [await anext(groups)]
            await self.reach(rollouts * (index + 1) // times)
            read += [group async for group in groups]
            assert {group.error and group.error.message for group in read} == {None}
            self.others.append((policy, read, len(prompts)))

    async def keep_being_greedy(self, times, rollouts):
        key = self.cluster.keys["api-key"]
        async with rollserve.AsyncClient(self.cluster.url, api_key=key, retry_seconds=180) as rival:
            for index in range(times):
                await self.reach(rollouts * index // times)
                policy, prompts = self.policy(index), [[each % 90] for each in range(70)]
                options = {"policy": policy, "n": 16, "max_tokens": 4}
                both = await asyncio.gather(*(rival.rollout(prompts, **options) for _ in range(2)))
                self.others += [(policy, groups, len(prompts)) for groups in both]

    async def keep_measuring(self, rollouts):
        """After each hundredth of the rollouts, the cluster's memory."""
        for hundredth in range(1, 101):
            await self.reach(rollouts * hundredth // 100)
            self.memory.append(await asyncio.to_thread(self.cluster.memory))

    async def keep_playing(self, times, rollouts):
        for index in range(times):
            await self.reach(rollouts * index // times)
            policy, messages = self.policy(index), []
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
            assert len(told) == 1 or options["on_update"] == "switch" or self.full
            for group in groups:
                assert_scripted(group, told)
                lengths = [len(sample.token_ids) for sample in group.samples]
                assert lengths == [options["max_tokens"]] * options["n"]
        for policy, marks in self.marks.items():
            info = await self.clients[0].policy(policy)
            assert info.version == len(marks)
            for kept in info.versions[-1 if self.full else -8 :]:
                pinned = f"{policy}@{kept.version}"
                (group,) = await self.clients[0].rollout([[1]], policy=pinned, max_tokens=4)
                assert_scripted(group, {kept.version: marks[kept.version]})


def grow(cluster):
    """From a head and three workers to three replicas and two ingresses."""
    cluster.add_node("ingress")
    cluster.submit(minReplicas=3, maxReplicas=3, ingressReplicas=2)
    cluster.wait_until_running()
    wait_for(lambda: (len(cluster.pids("replica")), len(cluster.pids("ingress"))) == (3, 2), 120)


async def run(cluster, rollouts, pushes, rounds, kills_until=1.0):
    """Each round kills one of each kind. The last kill is within that share of the rollouts."""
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
                first, *marks = range(index, pushes + 1, len(chaos.policies))
                await chaos.push(policy, first)
                tasks.create_task(chaos.keep_pushing(policy, marks, rollouts))
            tasks.create_task(chaos.keep_killing(victims, int(kills_until * rollouts)))
            if not chaos.full:  # That has no second policy.
                tasks.create_task(chaos.keep_slowing_the_store(rounds, rollouts))
            tasks.create_task(chaos.keep_stalling(2 * rounds, rollouts))
            tasks.create_task(chaos.keep_being_greedy(2 * rounds, rollouts))
            tasks.create_task(chaos.keep_measuring(rollouts))
            for _ in range(3):
                tasks.create_task(chaos.keep_playing(max(5, rollouts // 200), rollouts))
            for _ in range(CALLERS):
                tasks.create_task(chaos.keep_drawing(plans))
        await chaos.check()
    assert (len(chaos.drawn), sum(map(len, chaos.marks.values()))) == (rollouts, pushes)
    assert len(chaos.kills) == 4
    print(f"{rollouts} rollouts, {len(chaos.episodes)} episodes and {pushes} pushes")
    print(f"kills: {dict(chaos.kills)}; deltas: {chaos.deltas}")
    return chaos
