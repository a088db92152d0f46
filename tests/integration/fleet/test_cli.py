import json
import os
import subprocess

import pytest

from rollserve import Group, keys
from rollserve.cli.commands import Common
from rollserve.cli.verify import verify
from tests.support import wheel
from tests.support.models import assert_exact, with_adapter
from tests.support.ports import free_port
from tests.support.service import COMMAND, wait_for


@pytest.fixture
def model(base):
    return with_adapter(base, seed=1)


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def run(service, tmp_path):
    def run(*arguments, command=COMMAND, fails=False, **variables):
        done = subprocess.run(
            [command, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"ROLLSERVE_URL": service.url, "COLUMNS": "200"} | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == int(fails), done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if fails else done.stdout

    return run


def groups_in(output):
    return [Group(**group) for group in json.loads(output)["groups"]]


def test_commands_print_json_for_scripts(run, model, folder, name):
    pushed = run("push", name, folder, "--metadata", '{"step": 4}', "--json")
    assert json.loads(pushed) == {"policy": name, "version": 1}
    groups = groups_in(
        run("generate", "The", "quick", "--policy", name, "-n", 2, "--max-tokens", 5, "--json")
    )
    assert [len(group.samples) for group in groups] == [2, 2]
    assert_exact(model, groups, 1)
    assert json.loads(run("policies", name, "--json"))["versions"][0]["metadata"] == {"step": 4}
    status = json.loads(run("status", "--json"))
    assert (status["limits"]["max_lora_rank"], status["logprobs_mode"]) == (
        16,
        "processed_logprobs",
    )
    assert [replica["state"] for replica in status["replicas"]] == ["ready", "ready"]
    run("delete", name)
    assert name not in run("policies", "--json")


def test_commands_print_tables_for_people(run, service, folder, name):
    assert (
        run("push", name, folder, "--metadata", '{"note": "[/bold] :smile:"}')
        == f"Published {name}@1\n"
    )
    assert "[/bold] :smile:" in run("policies", name)
    assert name in run("policies", "--url", f"grpc://{service.grpc_address}")
    assert run("status").count(" ready ") == 2
    assert "lazy dog" in run(
        "generate", "Hi", "--chat", "--sampling", '{"structured_outputs": {"choice": ["lazy dog"]}}'
    )


def test_rollouts_are_listed_and_aborted_and_versions_pinned(run, client, folder, name, pool):
    client.push(name, folder)
    client.pause()
    held = pool.submit(client.rollout, [[5]], policy=name, priority=3, request_id="held")
    wait_for(client.rollouts)
    assert run("rollouts").splitlines()[-1].split()[:6] == ["held", "api", name, "1", "3", "1"]
    assert run("abort", "held") == "Aborted held\n"
    assert held.result()[0].samples[0].stop_reason == "aborted"
    client.resume()
    assert "no rollout 'gone'" in run("abort", "gone", fails=True)
    assert json.loads(run("pin", name, "--id", name, "--json"))["version"] == 1
    assert f"{name}@1" in run("pin")
    run("pin", "--remove", "--id", name)
    run("delete", name)
    assert name not in [each.pin_id for each in client.pins()] + [
        each.name for each in client.policies()
    ]


def test_verify_gives_the_gap_and_fails_on_other_weights(
    service, client, base, folder, name, capsys
):
    before = client.policies()
    verify(folder, common=Common(service.url, json=True))
    found = json.loads(capsys.readouterr().out)
    assert (found["passed"], found["tokens"]) == (True, 192)
    assert found["reference"]["largest"] < 1e-3 < 0.1 < found["without_adapter"]["mean"]
    assert [each.name for each in client.policies()] == [each.name for each in before]
    client.push(name, with_adapter(base, seed=99))
    with pytest.raises(SystemExit, match="1"):
        verify(folder, policy=name, common=Common(service.url))
    assert "Failed, at a tolerance of 0.001" in capsys.readouterr().out


def test_a_failure_is_one_plain_line(run, tmp_path):
    assert (
        run("generate", "Hi", "--policy", "nobody", fails=True)
        == "rollserve: there is no policy 'nobody'\n"
    )
    assert "adapter_model.safetensors" in run("push", "a", tmp_path, fails=True)
    assert "cannot reach" in run("status", "--url", f"127.0.0.1:{free_port()}", fails=True)
    assert "admin key" in run("status", fails=True, ROLLSERVE_ADMIN_KEY=keys.find("api_key"))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_base_install_is_light_and_can_push_and_sample(
    run, service, model, folder, name, tmp_path, source
):
    make = wheel.build_wheel if source == "wheel" else wheel.git_url
    installed = wheel.install(tmp_path / "venv", make(tmp_path / source))

    heavy = (
        "from importlib.util import find_spec; print(*filter(find_spec, ['ray', 'vllm', 'torch']))"
    )
    assert run("-c", heavy, command=installed / "python") == "\n"
    for version, url in enumerate([service.url, f"grpc://{service.grpc_address}"], start=1):
        options = {"command": installed / "rollserve", "ROLLSERVE_URL": url}
        run("push", name, folder, **options)
        assert_exact(
            model, groups_in(run("generate", "Hi", "--policy", name, "--json", **options)), version
        )
    assert "server extra" in run(
        "serve", "--model", "any", command=installed / "rollserve", fails=True
    )
