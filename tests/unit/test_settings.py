import re
import stat
from pathlib import Path

import pytest
from pydantic import ValidationError

import rollserve
from rollserve import keys
from rollserve.cli.main import app
from rollserve.client.endpoint import find_endpoint
from rollserve.core import addresses
from rollserve.engine.config import cpu_binding, engine_arguments
from rollserve.settings import Settings
from rollserve.store.layout import location
from rollserve.weights import checkpoint


def arguments(**settings):
    return engine_arguments(Settings(model="m", **settings), Path("m"), on_cpu=False)


@pytest.mark.parametrize(("asked", "taken"), [(1, 1), (2, 8), (16, 16), (17, 32), (257, 320)])
def test_the_rank_is_rounded_up_to_one_that_vllm_takes(asked, taken):
    assert arguments(max_lora_rank=asked)["max_lora_rank"] == taken


def test_settings_become_engine_arguments():
    given = arguments(max_model_len="auto", async_scheduling=False, engine_args={"max-num-seqs": 4})
    assert (given["max_model_len"], given["async_scheduling"], given["max_num_seqs"]) == (
        -1,
        False,
        4,
    )


def test_every_engine_has_its_own_seed():
    assert len({arguments()["seed"] for _ in range(5)}) == 5


def test_cores_are_shared_among_replicas_and_ranks():
    assert [cpu_binding(list(range(8)), replica, 2, 2) for replica in (0, 1)] == [
        "0,1|2,3",
        "4,5|6,7",
    ]
    assert [cpu_binding([4, 6], replica, 3, 1) for replica in (0, 1, 2)] == ["4", "6", "4"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"engine_args": {"logprobs_mode": "raw_logprobs"}}, "logprobs_mode cannot be set"),
        ({"engine_args": {"max-loras": 1}}, "a setting of its own"),
        ({"port": 9000}, "must differ"),
        ({"api_key": "a", "admin_key": "a"}, "must differ"),
        ({"api_key": "a b"}, "printable ASCII"),
    ],
)
def test_impossible_settings_are_refused(settings, named):
    with pytest.raises(ValidationError, match=named):
        Settings(model="m", **settings)


def test_flags_win_over_variables(monkeypatch):
    for name, value in {
        "MODEL": "m",
        "REPLICAS": "3",
        "TUNED": "false",
        "ENGINE_ARGS": '{"a": [1]}',
    }.items():
        monkeypatch.setenv(f"ROLLSERVE_{name}", value)
    parsed = app.parse_args(["serve", "--replicas", "2", "--host", "[::1]"])[1].kwargs["settings"]
    assert (parsed.model, parsed.replicas, parsed.tuned, parsed.host) == ("m", 2, False, "::1")
    assert parsed.engine_args == {"a": [1]}


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    listed = re.findall(r"^\| `--([a-z-]+)`", manual, re.MULTILINE)
    assert listed == [name.replace("_", "-") for name in Settings.model_fields]


def test_made_keys_are_private_stable_and_stay_on_this_machine():
    key = keys.find_or_make("admin_key")
    assert keys.find_or_make("admin_key") == key != keys.find_or_make("api_key")
    assert stat.S_IMODE((keys.folder() / "admin_key").stat().st_mode) == 0o600
    for url in (None, "localhost:8000", "http://[::1]:8000/", "grpc://[::]:9000"):
        assert find_endpoint(url, None, None).headers(admin=True) == {
            "authorization": f"Bearer {key}"
        }
    assert find_endpoint("http://rollouts.example", None, None).headers(admin=True) == {}


@pytest.mark.parametrize("url", ["ftp://a", "http://", "::1", "http://[::1", "http://a:port"])
def test_a_bad_url_is_named(url):
    with pytest.raises(rollserve.BadRequestError, match="not a service's URL"):
        rollserve.Client(url)


@pytest.mark.parametrize(
    ("host", "loopback"),
    [("::1", True), ("::ffff:127.0.0.1", True), ("::", False), ("192.0.2.1", False)],
)
def test_loopback_is_known_in_both_families(host, loopback):
    assert addresses.is_loopback(host) == loopback


def test_a_model_is_known_by_its_files_and_not_its_path(tmp_path):
    def fingerprint(name, weights):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        (tmp_path / name / "model.safetensors").write_bytes(weights)
        return checkpoint.locate(Settings(model=str(tmp_path / name)), None).identity.fingerprint

    weights = bytes(range(251)) * 100_000
    assert fingerprint("a", weights) == fingerprint("b", weights) != fingerprint("c", weights[::-1])
    # Stores hold this value, so it must never change.
    assert (
        fingerprint("d", weights)
        == "013bb04f492abedacbb84681f7024852a0b77a52ceb40365ee1d6604cc5eb22a"
    )


def test_the_images_default_store_is_in_a_volume(monkeypatch):
    image = (Path(__file__).parents[2] / "Dockerfile").read_text()
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv("HOME", re.search(r"ENV HOME=(\S+)", image)[1])
    assert Path(location(Settings(model="org/m"))).parent == Path(
        re.search("VOLUME (.+)", image)[1]
    )
