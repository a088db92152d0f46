"""The calls that stock trainers make, word for word, through a real relay."""

import shutil

import httpx
import pytest

from tests.support.models import CONTEXT, assert_matches, with_adapter
from tests.support.service import relay, wait_for

AREAL = {"top_p": 1.0, "top_k": 100000000, "temperature": 1.0, "stop_token_ids": [], "logprobs": 0}
AREAL |= {"ignore_eos": True, "skip_special_tokens": True, "return_tokens_as_token_ids": True}
AREAL |= {"use_beam_search": False, "stream": False, "prompt": [5, 6]}


@pytest.fixture(scope="module")
def allowed(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def trainer(service, base, allowed):
    with_adapter(base, seed=0).save_pretrained(allowed / "first")
    flags = ["--policy", "relayed", "--pause-seconds", 3, "--adapter", f"run-v0={allowed}/first"]
    with (
        relay(service, allowed, *flags) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        yield http
    with service.client() as client:
        assert not [pin for pin in client.pins() if pin.policy == "relayed"]


@pytest.fixture
def load(trainer, base, allowed):
    def call(name, seed, route="/v1/load_lora_adapter"):
        (model := with_adapter(base, seed)).save_pretrained(folder := allowed / "adapter")
        reply = trainer.post(route, json={"lora_name": name, "lora_path": str(folder)})
        assert reply.status_code == 200, reply.text
        shutil.rmtree(folder)
        return model

    return call


def complete(trainer, name, **options):
    reply = trainer.post(
        "/v1/completions", json=AREAL | {"model": name, "max_tokens": 4} | options
    ).json()
    (choice,) = reply["choices"]
    assert reply["model"] == name
    tokens = [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]
    return tokens, choice["logprobs"]["token_logprobs"], choice["finish_reason"]


def test_trl_runs_twice_with_the_same_names(trainer, load, pool):
    assert trainer.get("/health").status_code == 200
    config = trainer.get("/server_info", params={"config_format": "json"}).json()["vllm_config"]
    assert config["lora_config"] == {"max_lora_rank": 16, "max_loras": 2}
    assert config["parallel_config"] == {"data_parallel_size": 1}
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert "vllm:kv_cache_usage_perc{" in trainer.get("/metrics").text
    for run in (10, 20):
        models = {}
        for version in (1, 2):
            assert trainer.post(
                "/pause", params={"mode": "keep", "clear_cache": "false"}
            ).is_success
            early = pool.submit(complete, trainer, name := f"trl-policy-v{version}")
            models[name] = load(name, run + version)
            assert not early.done()
            assert trainer.post("/resume").is_success
            assert_matches(models[name], [5, 6], *early.result()[:2])
        for name, model in models.items():
            assert_matches(model, [5, 6], *complete(trainer, name)[:2])
    assert {each["max_model_len"] for each in trainer.get("/v1/models").json()["data"]} == {CONTEXT}
    assert trainer.post("/v1/unload_lora_adapter", json={"lora_name": name}).is_success
    assert trainer.post("/v1/completions", json=AREAL | {"model": name}).status_code == 404


def test_prime_rl_reuses_one_name(trainer, load):
    sampling = {"max_tokens": 4, "stop_token_ids": [0], "logprobs": 1, "skip_special_tokens": False}
    for step in range(2):
        model = load("r8-a16", step, route="/load_lora_adapter")
        body = {
            "model": "r8-a16",
            "token_ids": [5] * 300,
            "sampling_params": sampling,
            "cache_salt": "0",
        }
        reply = trainer.post(
            "/inference/v1/generate", json=body, headers={"X-Session-ID": "a"}
        ).json()
        (choice,) = reply["choices"]
        entries = choice["logprobs"]["content"]
        assert [each["token"] for each in entries] == [
            f"token_id:{token}" for token in choice["token_ids"]
        ]
        assert_matches(model, [5] * 300, choice["token_ids"], [each["logprob"] for each in entries])
    chat = {"model": "r8-a16", "messages": [{"role": "user", "content": "a"}], "max_tokens": 3}
    streamed = trainer.post("/v1/chat/completions", json=chat | {"stream": True}).text
    assert ('"model":"r8-a16"' in streamed, streamed.endswith("data: [DONE]\n\n")) == (True, True)


@pytest.mark.usefixtures("slowed")
def test_areal_aborts_and_keeps_a_name_that_retention_would_take(
    service, trainer, load, base, pool
):
    service.wait_until_idle()
    first, before = with_adapter(base, seed=0), service.first_tokens()
    running = pool.submit(complete, trainer, "run-v0", max_tokens=1000)
    wait_for(lambda: service.first_tokens() > before)
    assert trainer.post("/areal_pause_generation").json()["success"]
    tokens, logprobs, reason = running.result()
    assert reason == "abort"
    assert_matches(first, [5, 6], tokens, logprobs)
    model = load("run-v1", 1)
    assert trainer.post("/areal_continue_generation").json()["success"]
    assert_matches(model, [5, 6], *complete(trainer, "run-v1")[:2])
    assert "NCCL" in trainer.post("/areal_init_weights_update_group", json={}).json()["message"]


def test_a_trainer_that_dies_while_paused_holds_nothing_for_good(service, trainer, client):
    assert trainer.post("/pause", params={"mode": "keep"}).is_success
    assert client.rollout([[5]], max_tokens=1)[0].samples
    assert (service.status().pause, trainer.get("/is_paused").json()) == (None, {"is_paused": True})
    assert complete(trainer, "run-v0")[0]


def test_it_reads_only_under_its_folders(trainer, base, allowed, tmp_path):
    with_adapter(base, seed=1).save_pretrained(tmp_path)
    (allowed / "link").symlink_to(tmp_path)
    (allowed / "links").mkdir()
    for file in tmp_path.iterdir():
        (allowed / "links" / file.name).symlink_to(file)
    climbing = f"{allowed}/../{tmp_path.name}"
    for path in (tmp_path, allowed / "link", allowed / "links", climbing, f"{allowed}-other"):
        reply = trainer.post(
            "/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(path)}
        )
        assert reply.status_code == 403, path
    for body in ({"lora_name": "a"}, {"lora_name": "a", "lora_path": f"{allowed}/\0"}, []):
        assert trainer.post("/v1/load_lora_adapter", json=body).status_code == 400


def test_it_passes_on_no_admin_call_and_no_browsers(trainer):
    assert trainer.get("/admin/status").status_code == 404
    for headers in ({"Origin": "http://page.example"}, {"Host": "rebound.example"}):
        assert trainer.get("/v1/models", headers=headers).status_code == 403


def test_a_pause_can_wait_for_running_requests(service, trainer, client, model_folder, pool):
    service.wait_until_idle()
    with service.slowed():
        running = pool.submit(complete, trainer, model_folder.name, max_tokens=300, ignore_eos=True)
        wait_for(client.rollouts)
    assert trainer.post("/pause", params={"wait_for_inflight_requests": "true"}).is_success
    assert trainer.post("/resume").is_success
    assert len(running.result()[0]) == 300
