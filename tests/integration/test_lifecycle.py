"""Starting, failing to start, stopping and starting again."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from peft import get_peft_model_state_dict
from transformers import GPT2Config, GPT2LMHeadModel

import rollserve
from rollserve.core import limits
from tests.support import wheel
from tests.support.models import CONTEXT, VOCAB, assert_exact, save_model, with_adapter
from tests.support.ports import free_port
from tests.support.service import COMMAND, START_SECONDS, Service, wait_for

REPEATABLE = [
    {"max_tokens": 70, "logprobs": 5, "prompt_logprobs": 2, "ignore_eos": True},
    {"max_tokens": 200, "stop": ["s", "e"], "min_tokens": 37, "detokenize": True},
    {"max_tokens": 40, "temperature": 0.7, "top_k": 3, "logprobs": 8, "presence_penalty": 0.5},
    {"max_tokens": 40, "structured_outputs": {"regex": "[a-z]{50}"}},
]


def leftovers():
    """Other tests may run meanwhile, so what a living process has mapped does not count."""
    shared = {path: path.lstat().st_ino for path in Path("/dev/shm").iterdir() if path.exists()}
    used = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            lines = maps.read_text().splitlines()
            used |= {int(line.split()[4]) for line in lines if " /dev/shm/" in line}
    unused = {path for path, inode in shared.items() if inode not in used and path.exists()}
    return {*unused, *Path("/tmp").glob("rollserve-????????")}


def draw_repeatable(client):
    return [
        client.rollout([[5, 9, 77]], policy="kept", seed=seed, **options)[0]
        for seed, options in enumerate(REPEATABLE)
    ]


@pytest.mark.long
def test_a_store_outlives_a_kill_and_gives_identical_results_off_the_tuned_path(
    base, model_folder, tmp_path
):
    """The first run is of the package, installed from git as the README says."""
    overrides = wheel.ROOT / "requirements/cpu-overrides.txt"
    requirement = f"rollserve[server,cpu] @ {wheel.git_url(tmp_path / 'clone')}"
    installed = wheel.install(tmp_path / "venv", requirement, "--override", overrides)
    store, before = tmp_path / "store", leftovers()
    sizes = ["--max-lora-rank", 200, "--max-loras", 2]
    model = with_adapter(base, seed=1, r=160, use_rslora=True, lora_alpha=3)
    other = with_adapter(base, seed=2, r=160, use_rslora=True, lora_alpha=3)
    tensors = {key: tensor.double() for key, tensor in get_peft_model_state_dict(model).items()}

    with Service(
        model_folder, store, *sizes, host="::", command=installed / "rollserve"
    ) as service:
        assert "0 of 1 replicas ready: loading and compiling" in service.wait_until_ready().output()
        urls = [f"127.0.0.1:{service.port}", f"grpc://{service.grpc_address}"]
        sent, config = [], model.peft_config["default"]
        for version, url in enumerate(urls, 1):
            with rollserve.Client(url) as client:
                pushed = client.push(
                    "kept", tensors, config, progress=lambda *now: sent.append(now)
                )
                assert (pushed, len(sent)) == (version, 2 * version)
                assert sent[-1][0] == sent[-1][1] > limits.PART_BYTES
                assert_exact(model, client.rollout([[5, 6]], policy="kept", max_tokens=4), version)
        with service.client() as client:
            assert client.status().tuned
            tuned, policies = draw_repeatable(client), client.policies()
            client.push("cut", model)
        kill = threading.Timer(0.01, service.kill)  # Just as it is asked to commit.
        with service.client() as client, suppress(rollserve.UnavailableError):
            client.push(
                "cut", other.double(), progress=lambda done, size: done < size or kill.start()
            )
        kill.join()

    flags = ["--no-tuned", "--max-model-len", "auto", "--no-async-scheduling", "--no-auth"]
    with Service(model_folder, store, *sizes, *flags, host="[::1]") as service:
        with service.wait_until_ready().client(api_key="any") as client:
            assert (client.status().tuned, client.status().limits.max_model_len) == (False, CONTEXT)
            cut, *others = client.policies()
            assert others == policies
            groups = client.rollout([[5, 6]], policy="cut", max_tokens=4)
            assert_exact([model, other][cut.version - 1], groups, cut.version)
            assert draw_repeatable(client) == tuned
            assert client.push("kept", model) == 3
        assert f"http://[::1]:{service.port}\n" in service.output()
        assert f"grpc://[::1]:{service.grpc_port}\n" in service.output()
        assert service.stop(signal.SIGINT) == 0
        assert service.processes() == []
    assert leftovers() <= before

    save_model(tmp_path / "twin", seed=1)
    with Service(tmp_path / "twin", store) as service:
        refusal = service.failure().splitlines()[-1]
    assert f"belongs to the model {model_folder}" in refusal
    assert f"this is {tmp_path / 'twin'}" in refusal


@pytest.mark.long
def test_a_model_without_lora_is_served_as_it_is(tokenizer, base, tmp_path):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCAB, n_embd=128, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "gpt2")
    before = leftovers()
    with Service(tmp_path / "gpt2", tmp_path / "store") as service:
        with service.wait_until_ready().client() as client:
            assert_exact(model, client.rollout(["The quick"], n=2, max_tokens=5), 0)
            with pytest.raises(rollserve.BadRequestError, match="takes no adapters"):
                client.push("a", with_adapter(base, seed=1))
        # Even if it gets no chance to clean up, nothing runs on and no file stays.
        service.stop(signal.SIGKILL)
        wait_for(lambda: not service.processes())
    assert leftovers() <= before


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_it_starts_on_a_busy_machine(base, model_folder, tmp_path):
    with ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        service = stack.enter_context(Service(model_folder, tmp_path / "store"))
        with service.wait_until_ready().client() as client:
            assert_exact(base, client.rollout([[5]], max_tokens=2), 0)


@pytest.mark.long
def test_stopping_during_the_start_leaves_nothing(base, model_folder, tmp_path):
    with Service(model_folder, tmp_path / "store") as service:
        wait_for(lambda: any("EngineCore" in each.info["name"] for each in service.processes()))
        assert service.stop() == 0
        assert service.processes() == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine_args", "named"),
    [
        ({"max_num_seq": 4}, "no argument 'max_num_seq'; did you mean max_num_seqs?"),
        ({"kv_cache_memory_bytes": 2**50}, "less than requested memory for kv"),
    ],
)
def test_an_engine_that_cannot_start_says_why(base, model_folder, tmp_path, engine_args, named):
    with Service(
        model_folder, tmp_path / "store", "--engine-args", json.dumps(engine_args)
    ) as service:
        assert named in service.failure()


def test_a_missing_model_is_named(tmp_path):
    with Service("nobody/nothing", tmp_path / "store") as service:
        assert "nobody/nothing is not a folder" in service.failure()


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = ["--model", tmp_path, "--port", str(free_port()), "--grpc-port", str(port)]
        done = subprocess.run([COMMAND, "serve", *flags], capture_output=True, text=True)
    assert done.returncode == 1
    assert f":{port}: Address already in use" in done.stderr


@pytest.mark.long
def test_a_hung_engine_is_ended_and_its_samples_go_on(base, model_folder, tmp_path):
    flags = ["--hang-timeout-seconds", 24, "--max-loras", 0]
    with (
        Service(model_folder, tmp_path / "store", *flags, altered="slowable") as service,
        ThreadPoolExecutor(1) as pool,
    ):
        client = service.wait_until_ready().client()
        engine = [each for each in service.processes() if "VLLM::" in each.info["name"]]
        with service.slowed():
            running = pool.submit(client.rollout, [[5]], n=8, max_tokens=1000, ignore_eos=True)
            wait_for(service.generated)
            engine[0].suspend()
        assert_exact(base, running.result(START_SECONDS), 0)
        assert "replica lost" in service.log()
        assert not set(engine) & set(service.processes())
        client.close()
