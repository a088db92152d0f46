"""The rendered chart on a local Ray: one real replica of two ranks, which parses reasoning."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import rollserve
from tests.support.chart import EXAMPLES
from tests.support.models import assert_exact, with_adapter
from tests.support.ray_cluster import RayCluster
from tests.support.service import START_SECONDS, openai_client, wait_for

PROMPTS = [[5, 9, 77], list(range(3, 200))]


@pytest.fixture(scope="module")
def cluster(base, model_folder):
    values = EXAMPLES["one-gpu"] | {"model": str(model_folder), "tensorParallelSize": 2}
    with RayCluster(**values, maxLoras=1, reasoningParser="deepseek_r1") as made:
        made.add_node("head")
        made.submit()
        # As in an upgrade without spare GPUs, it takes traffic before it has a worker.
        made.wait_until_running()
        with made.client() as client, ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(
                client.rollout, [[5, 6]], max_tokens=2, timeout_seconds=START_SECONDS
            )
            made.add_node("gpu")
            assert_exact(base, waiting.result(), 0)
            assert client.status().scale.min_replicas == 1
        yield made


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_the_base_model_and_three_pushes_match_peft_on_two_ranks(cluster, base, name, protocol):
    (replica,) = cluster.pids("replica")
    # Not by name: a process keeps the name "python" once its first variable has been set anew.
    assert max(len(each.children()) for each in psutil.Process(replica).children()) == 2
    assert (cluster.node_of(replica), cluster.node_of(*cluster.pids("ingress"))) == (1, 0)
    options = {"n": 2, "max_tokens": 36, "ignore_eos": True}
    with cluster.client(protocol) as client:
        assert_exact(base, client.rollout(PROMPTS, **options), 0)
        # The ranks split an adapter's rank between them, evenly or not.
        for version, rank in enumerate([32, 3, 20], start=1):
            model = with_adapter(base, seed=version, r=rank)
            client.push(name, model)
            assert_exact(model, client.rollout(PROMPTS, policy=name, **options), version)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_given_apart(cluster, model_folder, tokenizer, stream):
    end, letter = tokenizer.convert_tokens_to_ids(["</think>", "a"])
    # The bias draws the letter first, until its penalty has grown past that.
    own = {"allowed_token_ids": [end, letter], "return_token_ids": True, "logit_bias": {letter: 20}}
    with openai_client(cluster.url, cluster.keys["api-key"]) as client:
        reply = client.chat.completions.create(
            model=model_folder.name,
            messages=[{"role": "user", "content": "Think."}],
            max_tokens=40,
            temperature=0,
            frequency_penalty=2,
            stream=stream,
            extra_body=own,
        )
        choices = [each.choices[0] for each in (reply if stream else [reply])]
    messages = [each.delta if stream else each.message for each in choices]
    ids = [token for each in choices for token in each.token_ids or []]
    reasoning, _, content = tokenizer.decode(ids).partition("</think>")
    assert reasoning
    assert content
    for field, text in (("reasoning", reasoning), ("content", content)):
        assert "".join(getattr(each, field, None) or "" for each in messages) == text


def test_the_admin_key_rotates_without_a_restart(cluster):
    def answers(client):
        with suppress(rollserve.UnauthorizedError):
            return client.status()

    ingress = cluster.pids("ingress")
    with cluster.client() as old:
        cluster.keys["admin-key"] = "rotated"
        (cluster.folder / "admin-key").write_text("rotated")
        with cluster.client() as new:
            wait_for(lambda: answers(new))
        assert not answers(old)
    assert cluster.pids("ingress") == ingress
