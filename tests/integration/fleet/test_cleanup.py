import asyncio
import json
import socket
import time
from contextlib import ExitStack

import pytest
from peft import get_peft_model_state_dict
from safetensors.torch import save

import rollserve
from rollserve import keys
from tests.support.models import assert_exact, with_adapter
from tests.support.service import wait_for

ENDLESS = {"max_tokens": 1000, "ignore_eos": True}
CONFIG = {"r": 8, "lora_alpha": 16}


@pytest.fixture(autouse=True)
def nothing_is_left_running(service):
    before = [replica.pid for replica in service.status().replicas]
    yield
    after = service.wait_until_idle().replicas
    assert [(replica.pid, replica.state) for replica in after] == [(pid, "ready") for pid in before]
    # Samples that ran on inside vLLM would not be counted, but would keep its workers busy.
    engines = [process for process in service.processes() if "EngineCore" in process.info["name"]]
    assert len(engines) == 2
    workers = [worker for engine in engines for worker in (engine, *engine.children())]
    wait_for(lambda: max(worker.cpu_percent(0.15) for worker in workers) < 30, 20)


def send_raw(service, start, content_type, body, length=None):
    connection = socket.create_connection((service.host, service.port))
    head = f"{start} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {keys.find('admin_key')}\r\n"
    head += f"Content-Type: {content_type}\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_headers_that_no_body_follows_are_answered(service):
    with send_raw(service, "POST /v1/rollouts", "application/json", b"", 2**30) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.usefixtures("slowed")
def test_an_abort_gives_the_caller_its_partial_samples(service, each_client, base, pool):
    before, begun = service.generated(), service.first_tokens()
    running = pool.submit(each_client.rollout, ["The quick"], n=2, request_id="run:1", **ENDLESS)
    wait_for(lambda: service.generated() > before + 20 and service.first_tokens() > begun)
    with pytest.raises(rollserve.ConflictError):
        each_client.rollout([[5]], request_id="run:1")
    assert each_client.abort("run:1")
    groups = running.result()
    assert_exact(base, groups, 0)
    for sample in groups[0].samples:
        assert (sample.finish_reason, sample.stop_reason) == ("abort", "aborted")
        assert 0 < len(sample.token_ids) < 1000
        assert sample.text
    wait_for(lambda: not each_client.abort("run:1"))
    assert not each_client.abort("never-ran")
    assert each_client.rollout([[5]], request_id="run:1", max_tokens=1).request_id == "run:1"


@pytest.mark.usefixtures("slowed")
def test_a_rollout_that_waits_for_a_slot_can_be_aborted(service, client, base, name, pool):
    running = []
    for index in range(2):
        client.push(f"{name}-{index}", with_adapter(base, seed=index))
        options = {"policy": f"{name}-{index}", "request_id": f"holder-{index}"}
        running.append(pool.submit(client.rollout, [[5]] * 16, **options, **ENDLESS))
    wait_for(lambda: sum(replica.running_samples for replica in service.status().replicas) == 32)
    client.push(name, with_adapter(base, seed=3))
    queued = pool.submit(client.rollout, [[5]], policy=name, request_id="queued")
    wait_for(lambda: sum(replica.running_samples for replica in service.status().replicas) == 33)
    assert client.abort("queued")
    (sample,) = queued.result()[0].samples
    assert (sample.token_ids, sample.versions, sample.finish_reason) == ([], [], "abort")
    for index, rollout in enumerate(running):
        assert client.abort(f"holder-{index}")
        assert len(rollout.result()) == 16


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.usefixtures("slowed")
def test_dropped_connections_abort_their_rollouts(service, client, base, name, stream):
    client.push(name, with_adapter(base, seed=1))
    body = {
        "policy": name,
        "n": 2,
        "stream": stream,
        "prompts": [{"token_ids": [5]}],
        "sampling": ENDLESS,
    }
    request = ("POST /v1/rollouts", "application/json", json.dumps(body).encode())
    for _ in range(10):
        send_raw(service, *request).close()
    with ExitStack() as connections:
        for _ in range(50):
            connections.enter_context(send_raw(service, *request))
        wait_for(lambda: sum(each.running_samples for each in service.status().replicas) >= 100)


@pytest.mark.usefixtures("slowed")
def test_closing_a_stream_aborts_the_rest(service, each_client):
    quick = {"token_ids": [5], "sampling": {"max_tokens": 1}}
    groups = each_client.stream([[6]] * 30 + [quick], n=4, **ENDLESS)
    assert next(groups).index == 30
    assert service.status().running_rollouts == 1
    groups.close()


def test_a_deleted_policy_lets_its_rollouts_finish(service, client, base, name, pool):
    model = with_adapter(base, seed=1)
    client.push(name, model)
    with service.slowed():
        running = pool.submit(
            client.rollout, [[5]] * 4, policy=name, max_tokens=400, ignore_eos=True
        )
        wait_for(lambda: service.status().running_rollouts)
        client.delete_policy(name)
        assert not running.done()
    assert_exact(model, running.result(), 1)


def test_a_cancelled_push_publishes_nothing_or_all(service, client, http, base, name):
    model = with_adapter(base, seed=1)
    weights = save(get_peft_model_state_dict(model))
    path = f"/admin/policies/{name}/versions"
    form = http.build_request(
        "POST", path, files={"config": json.dumps(CONFIG).encode(), "weights": weights}
    )
    request, body = (f"POST {path}", form.headers["content-type"]), form.read()

    with send_raw(service, *request, body[: len(body) // 2], len(body)):
        time.sleep(0.3)
    upload = http.post(
        "/admin/uploads", json={"policy": name, "config": CONFIG, "size": len(weights)}
    )
    at = f"/admin/uploads/{upload.json()['upload_id']}"
    with send_raw(
        service, f"PUT {at}/parts/0", "application/octet-stream", weights[:999], len(weights)
    ):
        time.sleep(0.3)
    assert "part 0 of the upload is missing" in http.post(f"{at}/commit").text
    assert http.delete(at).status_code == 204
    assert name not in [policy.name for policy in client.policies()]

    for delay in range(0, 60, 4):  # From before the checks until after the store.
        with send_raw(service, *request, body):
            time.sleep(delay / 1000)
    client.push(name, model)
    for info in client.policy(name).versions[-2:]:
        assert_exact(
            model,
            client.rollout([[5]] * 4, policy=f"{name}@{info.version}", max_tokens=3),
            info.version,
        )


def test_a_caller_that_leaves_during_a_load_harms_nobody(service, client, base, name):
    trained = [with_adapter(base, seed) for seed in range(3)]
    for index, model in enumerate(trained):
        client.push(f"{name}-{index}", model)

    async def leave_early():
        async with rollserve.AsyncClient(service.url) as leaving:
            # Three policies take turns in two slots, so most of these requests need a load.
            for turn in range(30):
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.01 + turn * 0.004):
                        await leaving.rollout([[5]] * 4, policy=f"{name}-{turn % 3}", **ENDLESS)

    with service.slowed():
        asyncio.run(leave_early())
    for index, model in enumerate(trained):
        assert_exact(model, client.rollout([[5]] * 4, policy=f"{name}-{index}", max_tokens=3), 1)


@pytest.mark.long
def test_memory_disk_and_loaded_adapters_level_off_over_200_pushes(service, client, base, name):
    for policy in client.policies():
        client.delete_policy(policy.name)
    model = with_adapter(base, seed=1, r=16)
    tensors = {key: tensor.double() for key, tensor in get_peft_model_state_dict(model).items()}

    def memory_after(pushes):
        for _ in range(pushes):
            version = client.push(name, tensors, model.peft_config["default"])
            groups = client.rollout([[5]] * 2, policy=name, max_tokens=1)
        assert_exact(model, groups, version)
        wait_for(lambda: len(list((service.store / "weights").iterdir())) == 3)
        return {process: process.memory_info().rss for process in service.processes()}

    early, late = memory_after(20), memory_after(180)
    # A process that kept each adapter, even in float32, would grow by half of what was pushed.
    pushed = 180 * sum(tensor.nbytes for tensor in tensors.values())
    growth = [(each.name(), late[each] - early[each]) for each in early.keys() & late.keys()]
    assert [each for each in growth if each[1] > pushed / 4] == []
    assert sum(late.values()) < 1.1 * sum(early.values())
    assert all(len(replica.loaded_versions) <= 2 for replica in service.status().replicas)
