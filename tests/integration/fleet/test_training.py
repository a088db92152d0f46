"""What a training loop needs of the SDK, and the examples that are such loops."""

import asyncio
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollserve
from tests.support.models import TOLERANCE, assert_exact, with_adapter
from tests.support.service import push_sharded, wait_for

EXAMPLES = Path(__file__).parents[3] / "examples"
LONG = {"max_tokens": 1000, "ignore_eos": True, "n": 8}


@pytest.fixture
def example(service):
    def start(script, *arguments, launcher=()):
        command = [sys.executable, *launcher, EXAMPLES / script, *map(str, arguments)]
        variables = os.environ | {"ROLLSERVE_URL": service.url, "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)

    return start


def finished(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output


def test_the_asynchronous_loop_resumes_after_a_kill(example, client, name):
    assert len((EXAMPLES / "async_grpo.py").read_text().splitlines()) < 100
    with example("async_grpo.py", 1000, name) as first:
        assert first.stdout.readline().startswith("step  1")
        first.kill()
    wait_for(lambda: not client.rollouts())
    done = client.policy(name).versions[-1].metadata["step"]
    output = finished(example("async_grpo.py", done + 2, name))
    assert list(map(int, re.findall(r"step +(\d+)", output))) == [done + 1, done + 2]
    assert float(re.search(r"logprob gap (\S+)", output)[1]) < TOLERANCE


def test_distillation_sees_how_far_the_teacher_is(example, client, base, name):
    client.push(name, with_adapter(base, seed=1, std=0.3))
    found = re.findall(r"divergence (\S+)", finished(example("distill.py", name, 2, f"{name}-s")))
    assert len(found) == 2
    assert min(map(float, found)) > 0.1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_trl_pushes_once_for_each_step(example, client, ranks):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    before = {each.name for each in client.policies()}
    finished(example("trl_grpo.py", 2, launcher=launcher if ranks > 1 else ()))
    (own,) = [each for each in client.policies() if each.name not in before]
    assert [each.metadata for each in own.versions] == [{"step": step} for step in range(3)]
    assert own.versions[0].digest != own.versions[1].digest


@pytest.mark.usefixtures("slowed")
def test_leaving_a_stream_ends_its_rollout(each_client):
    prompts = [{"id": 7, "token_ids": [5], "sampling": {"max_tokens": 1}}, *[[6]] * 8]
    for group in each_client.stream(prompts, **LONG):
        assert group.id == 7
        break

    async def leave():
        async with rollserve.AsyncClient(**each_client.__getstate__()) as client:
            async for _ in client.stream(prompts, **LONG):
                break
            async with asyncio.timeout(60):
                while await client.rollouts():
                    await asyncio.sleep(0.05)

    asyncio.run(leave())


@pytest.mark.usefixtures("slowed")
def test_an_abort_that_races_its_request_wins(each_client, name):
    async def race(turns):
        async with rollserve.AsyncClient(**each_client.__getstate__()) as client:
            running = asyncio.create_task(
                client.rollout([[5]], request_id=f"{name}{turns}", **LONG)
            )
            for _ in range(turns):
                await asyncio.sleep(0)
            assert await client.abort(f"{name}{turns}")
            return await running

    for turns in (0, 1, 5, 20, 100):
        (group,) = asyncio.run(race(turns))
        assert {each.stop_reason for each in group.samples} == {"aborted"}


def test_a_pickled_client_connects_by_itself(each_client):
    with pickle.loads(pickle.dumps(each_client)) as twin:
        assert twin.status().model == each_client.status().model
    assert each_client.rollout([[5]], max_tokens=1)


@pytest.mark.long
def test_two_ranks_push_a_sharded_adapter(service, client, base, model_folder, name):
    push_sharded(service, model_folder, "lora", name)
    for seed in (1, 2):
        groups = client.rollout([[5, 6]], policy=f"{name}@{seed}", max_tokens=4)
        assert_exact(with_adapter(base, seed), groups, seed)
