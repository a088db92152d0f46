import copy
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from peft import PeftModel

from rollserve import keys
from tests.support.models import CONTEXT, TOLERANCE, assert_matches, with_adapter
from tests.support.ports import free_port
from tests.support.service import relay, wait_for

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
CHAT = [{"role": "user", "content": "The quick"}]
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
GREEDY = {"temperature": 0, "max_tokens": 12}
COMPARED = [
    ("/v1/completions", {"prompt": "The quick", "logprobs": 2, **GREEDY, **IDS}),
    ("/v1/completions", {"prompt": [[5, 6], [7]], "logprobs": 0, **GREEDY, **IDS}),
    ("/v1/completions", {"prompt": "a dog", "temperature": 0}),
    ("/v1/completions", {"prompt": "a", "logprobs": 0, "allowed_token_ids": [70, 71], **GREEDY}),
    (
        "/v1/completions",
        {"prompt": "a", "stop_token_ids": [70], "allowed_token_ids": [70], **GREEDY},
    ),
    (
        "/v1/completions",
        {
            "prompt": "a dog",
            "echo": True,
            "logprobs": 1,
            **GREEDY,
            "return_tokens_as_token_ids": True,
        },
    ),
    (
        "/v1/chat/completions",
        {"messages": CHAT, "logprobs": True, "top_logprobs": 2, **GREEDY, **IDS},
    ),
    ("/v1/chat/completions", {"messages": CHAT, **GREEDY}),
    ("/inference/v1/generate", {"token_ids": [5, 6], "sampling_params": GREEDY | {"logprobs": 1}}),
    ("/tokenize", {"prompt": "The quick café", "return_token_strs": True}),
    ("/tokenize", {"messages": CHAT}),
    ("/detokenize", {"tokens": [1, 300, 301]}),
]
# docs/integrations.md lists these.
UNLIKE = {"id", "request_id", "created", "system_fingerprint", "rank", "bytes", "decoded_token"}


def differences(theirs, ours, path=""):
    """Where ours lacks or changes something of theirs. It may have more fields."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs.keys() - UNLIKE:
            yield from differences(theirs[key], ours.get(key, "missing"), f"{path}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for index, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif path.endswith((".text", ".content")) and ours.rstrip("\ufffd") == theirs.rstrip("\ufffd"):
        return  # vLLM drops a character that the sample's end cuts short.
    elif path.endswith(".version") and theirs == "default" and ours.isdigit():
        return  # That is vLLM's label for weights that were given none.
    elif path.endswith(".prompt_tokens_details") and theirs is None:
        return  # vLLM counts cached tokens only with a flag, and never says 0.
    elif ours != (pytest.approx(theirs, abs=TOLERANCE) if isinstance(theirs, float) else theirs):
        yield f"{path}: {theirs!r} against our {ours!r}"


def test_replies_agree_with_vllm_serve(service, base, model_folder, tmp_path):
    (model := with_adapter(base, seed=1)).save_pretrained(tmp_path)
    with service.client() as client:
        client.push("compared", model)
    port = free_port()
    flags = f"""--model {model_folder} --served-model-name {model_folder.name} --host 127.0.0.1
        --port {port} --dtype float32 --enforce-eager --generation-config vllm --enable-lora
        --lora-modules compared={tmp_path} --logprobs-mode processed_logprobs
        --kv-cache-memory-bytes {2**28} --no-enable-chunked-prefill --enable-scale-out""".split()
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    variables |= {"VLLM_CPU_OMP_THREADS_BIND": str(min(os.sched_getaffinity(0)))}
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags]

    def ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return stock.get("/health").is_success

    with (
        subprocess.Popen(command, env=os.environ | variables) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as stock,
        service.http("api_key") as ours,
    ):
        try:
            wait_for(ready, pause=1)
            found = []
            for name in (model_folder.name, "compared"):
                for path, body in COMPARED:
                    replies = (
                        each.post(path, json=body | {"model": name}) for each in (stock, ours)
                    )
                    found += differences(
                        *(each.raise_for_status().json() for each in replies), path
                    )
        finally:
            process.terminate()
    assert not found, "\n".join(found)


@contextmanager
def tap(url):
    """Passes calls on, and notes which adapter each sequence was asked of.

    TRL labels a sample with the version at its group's start, though it may name a later one.
    """
    named = {}

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = http.request(self.command, self.path, content=body)
            if self.path == "/v1/completions" and reply.is_success:
                asked = json.loads(body)
                named[(*asked["prompt"], *reply.json()["choices"][0]["token_ids"])] = asked["model"]
            self.send_response_only(reply.status_code)
            self.send_header("Content-Type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = forward  # noqa: N815

    with (
        httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", named
        server.shutdown()


def test_trl_trains_twice_through_one_relay(service, base, model_folder, tmp_path, run_in):
    with relay(service, tmp_path) as relayed, tap(relayed) as (url, named):
        for seed in (1, 2):
            output = tmp_path / f"run-{seed}"
            assert "steps 6" in run_in(
                "trainers", HERE / "run_trl.py", model_folder, url, output, seed
            )
            samples = [
                json.loads(line) for line in (output / "samples.jsonl").read_text().splitlines()
            ]
            names = [named[tuple(sample["input_ids"])] for sample in samples]
            models = {
                name: PeftModel.from_pretrained(copy.deepcopy(base), output / "kept" / name)
                for name in set(names)
            }
            assert len(models) >= 4
            for name, sample in zip(names, samples, strict=True):
                start, tokens = sample["completion_mask"].index(1), sample["input_ids"]
                drawn = tokens[:start], tokens[start:], sample["old_log_probs"][start:]
                assert_matches(models[name], *drawn)
            with pytest.raises(AssertionError):  # Training has moved the adapter.
                assert_matches(base, *drawn)
    assert all(replica.generated_tokens for replica in service.status().replicas)


def test_lm_eval_gets_the_log_likelihoods_of_its_own_model(
    service, base, model_folder, tmp_path, run_in
):
    with_adapter(base, seed=2).save_pretrained(tmp_path / "adapter")
    with service.client() as client:
        client.push("judged", tmp_path / "adapter")
    rows = [
        {"q": f"The number {n} is", "a": ["quick", "a lazy dog", "café"], "gold": n % 3}
        for n in range(8)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "tiny", "dataset_path": "json", "dataset_kwargs": {"data_files": "rows.jsonl"}}
    task |= {
        "test_split": "train",
        "output_type": "multiple_choice",
        "metric_list": [{"metric": "acc"}],
    }
    task |= {"doc_to_text": "q", "doc_to_choice": "a", "doc_to_target": "gold"}
    (tmp_path / "tiny.yaml").write_text(json.dumps(task))
    models = {
        "hf": f"pretrained={model_folder},peft=adapter,dtype=float32",
        "local-completions": f"model=judged,base_url={service.url}/v1/completions,"
        f"tokenizer={model_folder},max_length={CONTEXT}",
    }
    variables = {
        "OPENAI_API_KEY": keys.find("api_key"),
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": "cache",
    }
    scores = []
    for kind, arguments in models.items():
        flags = [
            "--model",
            kind,
            "--model_args",
            arguments,
            "--tasks",
            "tiny",
            "--include_path",
            ".",
        ]
        flags += ["--device", "cpu", "--batch_size", 4, "--log_samples", "--output_path", kind]
        run_in("trainers", "-m", "lm_eval", *flags, env=os.environ | variables)
        (logged,) = (tmp_path / kind).rglob("samples_*.jsonl")
        answers = [
            each
            for line in logged.read_text().splitlines()
            for each in json.loads(line)["filtered_resps"]
        ]
        scores.append([float(likelihood) for likelihood, _ in answers])
    assert len(scores[0]) == 24
    assert scores[1] == pytest.approx(scores[0], abs=TOLERANCE)


def test_nemo_gym_keeps_its_tokens_and_sees_an_overflow_as_length(
    service, base, model_folder, run_in
):
    output = run_in(
        "gym", HERE / "run_gym.py", service.url, keys.find("api_key"), model_folder.name
    )
    found, seen = json.loads(output.splitlines()[-1]), []
    for turn in found["turns"]:
        prompt, drawn = turn["prompt_token_ids"], turn["generation_token_ids"]
        assert prompt[: len(seen)] == seen
        assert_matches(base, prompt, drawn, turn["generation_log_probs"])
        seen = prompt + drawn
    assert (len(found["turns"]), found["overflow"]) == (3, "length")
