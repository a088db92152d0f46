"""Deltas on real vLLM, Ray and sockets, with real kills."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load

import rollserve
from tests.support import full_models
from tests.support.models import assert_exact
from tests.support.service import COMMAND, Service, push_sharded, relay, wait_for

pytestmark = pytest.mark.long

SIZES = {"intermediate_size": 4096}
DYING = (
    "import os, sys, rollserve; "
    "rollserve.Client(sys.argv[1]).push('p', sys.argv[2], progress=lambda *_: os._exit(9))"
)


@torch.no_grad()
def step(model):
    for parameter in model.parameters():
        parameter += 0.01 * torch.randn_like(parameter) * (torch.rand_like(parameter) < 0.02)
    return model


def assert_served(service, client, model, count=1):
    newest = client.policy("p").versions[-1]

    def holders():
        found = client.status().replicas
        return [each.loaded_versions for each in found] == [
            [f"p@{newest.version}"]
        ] * count and found

    wanted = {name: each for name, each in model.state_dict().items() if name != "lm_head.weight"}
    for replica in wait_for(holders):
        for entry in Path(f"/proc/{replica.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if entry.stat().st_size == newest.size:
                    held = load(entry.read_bytes())
        torch.testing.assert_close(held, wanted, rtol=0, atol=0)
        del held
    groups = client.rollout([[5, 6], [7]], policy="p", n=2, max_tokens=3)
    assert_exact(model, groups, newest.version)
    return newest.sent_bytes / newest.size


def test_each_kind_of_trainer_pushes_whole_models(tmp_path):
    base = full_models.save_base(tmp_path / "model", True, **SIZES)
    with (
        Service(tmp_path / "model", tmp_path / "store", "--full-weights") as service,
        service.wait_until_ready().client("grpc") as client,
    ):
        push_sharded(service, tmp_path / "model", "full", "p")
        assert_served(service, client, model := full_models.trained(base, 2))

        talk = rollserve.Conversation(client, policy="p", max_tokens=2)
        talk.reply("Hi")
        for _ in range(2):
            client.push("p", step(model))
        assert assert_served(service, client, model) < 0.3  # One of its five parts comes whole.
        talk.reply("Go on")
        assert {*talk.trajectory.versions} == {None, 2, 4}

        (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n')
        command = [COMMAND, "eval", rows, tmp_path / "out.jsonl", "--policy", "p"]
        subprocess.run([*command, "--max-tokens", "2", "--url", service.url], check=True)
        assert json.loads((tmp_path / "out.jsonl").read_text())["policy"] == "p@4"

        step(model).save_pretrained(tmp_path / "saved")
        with (
            relay(service, tmp_path, "--policy", "p") as url,
            httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
        ):
            http.post("/update_weights", json={"weight_dir": str(tmp_path / "saved")})
            asked = {"model": "model", "prompt": [5], "max_tokens": 1}
            (choice,) = http.post("/v1/completions", json=asked).json()["choices"]
        assert choice["versions"][0]["version"] == 5
        assert_served(service, client, model)


@pytest.mark.timeout(1800)
def test_fifty_deltas_among_kills(either_store, tmp_path):
    model = full_models.save_base(tmp_path / "model", True, **SIZES)
    flags, shares = ["--full-weights", "--replicas", 2, "--no-self-check"], []

    def kill(title):
        (found,) = (each for each in service.processes() if title in " ".join(each.cmdline()))
        found.kill()

    for life in range(2):
        with Service(tmp_path / "model", tmp_path / "store", *flags, url=either_store) as service:
            client = service.wait_until_ready().client(retry_seconds=120)
            if life:
                assert_served(service, client, model, 2)
            for number in range(29):
                faults = {
                    (0, 5): lambda: psutil.Process(service.status().replicas[0].pid).kill(),
                    (1, 5): lambda: kill("RegistryActor"),
                }
                due = iter([faults[life, number]] if (life, number) in faults else [])
                if number == 15:
                    dying = [sys.executable, "-c", DYING, service.url, tmp_path / "model"]
                    assert subprocess.run(dying, env=os.environ).returncode == 9
                client.push("p", step(model), progress=lambda *_, own=due: [each() for each in own])
                newest = client.policy("p").versions[-1]
                shares.append(newest.sent_bytes / newest.size)
                if number % 14 == 0:
                    assert_served(service, client, model, 2)
            client.close()
            service.kill()
    assert sum(share < 0.3 for share in shares) >= 50
