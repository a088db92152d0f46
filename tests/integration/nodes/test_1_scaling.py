"""These run in order, on a cluster that starts with one replica."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.adapters import CONFIG, tensors
from tests.support.scripted import assert_scripted
from tests.support.service import wait_for

ENDLESS = 90_000


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def ready(cluster, client):
    found = [each for each in client.status().replicas if each.state == "ready"]
    found = [each for each in found if psutil.pid_exists(each.pid)]
    assert len({cluster.node_of(each.pid) for each in found}) == len(found)
    return found


def draw(client, marks, groups=6, max_tokens=20):
    drawn = client.rollout([[index] for index in range(groups)], policy="p", max_tokens=max_tokens)
    for group in drawn:
        assert_scripted(group, marks)
        assert len(group.samples[0].token_ids) == max_tokens


def test_load_takes_the_fleet_from_one_to_three_to_none_to_one(cluster, client, pool):
    def count():
        return len(ready(cluster, client))

    wait_for(count)  # On a new store, one starts to describe the model.
    marks = {client.push("p", tensors(5), CONFIG): 5}
    draw(client, marks)
    assert count() == 1
    burst = pool.submit(client.rollout, [[1]] * 10, n=4, max_tokens=ENDLESS, request_id="burst")
    wait_for(lambda: count() == 2)
    assert client.status().scale.wanted_replicas == 2
    before = {each.pid for each in ready(cluster, client)}
    cluster.submit(maxReplicas=3)
    wait_for(lambda: count() == 3)
    assert before < {each.pid for each in ready(cluster, client)}
    client.abort("burst")
    burst.result()

    def all_serve():
        draw(client, marks)
        return all(each.generated_tokens for each in ready(cluster, client))

    wait_for(all_serve)
    three = {each.pid for each in ready(cluster, client)}
    draw(client, marks, groups=24)
    time.sleep(7)  # A training step.
    assert client.status().scale.wanted_replicas == 3
    assert {each.pid for each in ready(cluster, client)} == three

    # One long sample on each replica is too little load to keep two of them.
    slow = pool.submit(draw, client, marks, groups=3, max_tokens=700)
    wait_for(lambda: client.status().scale.wanted_replicas == 1)
    assert not slow.done()
    while count() > 1:
        draw(client, marks, groups=3)
    slow.result()
    assert not [line for line in cluster.log() if line["event"] == "replica lost"]

    wait_for(lambda: not client.status().replicas)
    assert httpx.get(f"{cluster.url}/readyz", trust_env=False).is_success
    draw(client, {client.push("p", tensors(6), CONFIG): 6})
    assert wait_for(count) == 1  # The status may be a second old.


def test_a_reservation_brings_replicas_up_ahead_of_load_and_expires(cluster, client):
    cluster.submit(scaleDownIdleSeconds=1)
    client.reserve(1, reservation_id="first")
    second = client.reserve(1)
    wait_for(lambda: len(ready(cluster, client)) == 2)
    client.reserve(1, seconds=1, reservation_id=second.reservation_id)
    wait_for(lambda: len(ready(cluster, client)) == 1)
    assert [each.reservation_id for each in client.reservations()] == ["first"]


def test_a_pod_that_ends_hands_its_samples_to_a_successor(cluster, client, pool):
    (leaving,) = ready(cluster, client)
    node = cluster.node_of(leaving.pid)
    running = pool.submit(draw, client, {2: 6}, max_tokens=500)
    wait_for(lambda: ready(cluster, client)[0].running_samples)
    cluster.end_pod(node)
    running.result()
    logged = [line["event"] for line in cluster.log()]
    assert ("leaving" in logged, "replica lost" in logged) == (True, False)
    cluster.add_node("gpu")


def test_a_hung_replica_is_replaced_and_its_samples_go_on(cluster, client, pool):
    (hung,) = ready(cluster, client)
    running = pool.submit(draw, client, {2: 6}, max_tokens=150)
    wait_for(lambda: ready(cluster, client)[0].running_samples)
    psutil.Process(hung.pid).send_signal(signal.SIGSTOP)
    running.result()
    assert hung.pid not in [each.pid for each in ready(cluster, client)]
    assert client.unreserve("first")
