"""The largest inputs, and how long each holds an event loop. It needs no GPU.

    python -m benchmarks.stalls [WORD ...]

With words, it runs only the cases whose names have one of them.
"""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cyclopts
import grpc
import httpx
import numpy as np
import psutil
from safetensors.numpy import save

import rollserve
from benchmarks import models
from benchmarks.loops import Loops
from benchmarks.scripted import CONFIG, HARDWARE, VOCAB, Instant, adapter, find_process, serving
from rollserve.core import limits
from rollserve.proto import rollserve_pb2 as pb

_TEXT = "The quick brown fox jumps over 13 lazy dogs, naïvely. "
_ONE = {"token_ids": [1, 2, 3]}


def _ids(prompts: int, tokens: int) -> Any:
    return np.random.default_rng(0).integers(10_000, VOCAB, (prompts, tokens))


@contextmanager
def _growth(process: psutil.Process) -> Iterator[list[int]]:
    """At its end, the list has the most bytes that the process has gained."""
    before, peak, done = process.memory_info().rss, [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], process.memory_info().rss - before)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


class Cases:
    def __init__(self, url: str, grpc_url: str) -> None:
        self._urls = {"REST": url, "gRPC": grpc_url}
        self._http = httpx.Client(base_url=url, timeout=600, trust_env=False)

    def all(self) -> Iterator[tuple[str, Callable[[], object]]]:
        yield "memory of 20 top logprobs, streamed", self._memory
        past = {"prompts": [_ONE] * 512, "n": 16, "sampling": {"max_tokens": 8192, "logprobs": 20}}
        yield "a reply past the limit", partial(self._post, "/v1/rollouts", past, 413)
        for name in self._urls:
            sdk = partial(self._sdk, name)
            texts = [_TEXT * 1200] * 256
            yield f"{name}: 256 texts of 65 kB, 1 s", partial(sdk, texts, timeout_seconds=1)
            allowed = list(range(49_000))
            yield (
                f"{name}: 2,048 prompts, 49,000 allowed ids",
                partial(sdk, [[1]] * 2048, allowed_token_ids=allowed),
            )
            yield f"{name}: aborting 16,384 x 8", partial(self._abort, name)
            yield f"{name}: 512 prompts of 32k tokens", partial(sdk, _ids(512, 32_768))
            yield f"{name}: 5,120 prompts x 16", partial(sdk, _ids(5120, 512), n=16, max_tokens=64)
            tops = {"n": 8, "max_tokens": 8192, "logprobs": 20}
            yield f"{name}: 8 x 8k tokens, top 20", partial(sdk, [[1]], **tops)
            yield f"{name}: n of 1,024, with text", partial(sdk, ["a"], n=1024, max_tokens=2048)
            yield f"{name}: a stalled reader", partial(self._stall, name)
            yield f"{name}: a push of 250 MiB in one piece", partial(self._push, name)
        room = limits.REQUEST_BYTES - 1024
        yield (
            "64 MiB of one prompt",
            partial(self._rollout, [{"token_ids": [1] * (room // 2)}], 400),
        )
        yield (
            "64 MiB of 16,384 prompts",
            lambda: self._rollout([{"token_ids": ids} for ids in _ids(16_384, 670).tolist()]),
        )
        chat = [{"role": "user", "content": "a"}] * 60
        yield "16,384 chats of 60 messages", partial(self._rollout, [{"messages": chat}] * 16_384)
        nested = {"role": "user", "content": "a", "more": [[]] * (room // 3)}
        yield "64 MiB of empty lists", partial(self._rollout, [{"messages": [nested]}], 413)
        yield "the longest text", partial(self._rollout, [{"text": _TEXT * 230_000}], 400)
        whole = {"model": "base", "n": 8, "max_tokens": 8192}
        yield (
            "completions, 8 x 8k, top 20",
            partial(self._post, "/v1/completions", whole | {"prompt": "a", "logprobs": 20}),
        )
        tops = {"messages": chat[:1], "logprobs": True, "top_logprobs": 20}
        yield "a chat, 8 x 8k, top 20", partial(self._post, "/v1/chat/completions", whole | tops)
        yield (
            "a streamed chat, the same",
            partial(self._post, "/v1/chat/completions", whole | tops | {"stream": True}),
        )
        yield (
            "completions, 16,384 prompts",
            partial(self._post, "/v1/completions", {"prompt": [[1]] * 16_384}),
        )
        yield "tokenizing 1 MB", partial(self._post, "/tokenize", {"prompt": _TEXT * 20_000})
        tokens = {"tokens": _ids(1, limits.DETOKENIZED_TOKENS)[0].tolist()}
        yield "detokenizing the most", partial(self._post, "/detokenize", tokens)
        largest = {"prompts": [_ONE], "n": 64, "sampling": {"max_tokens": 98_000, "logprobs": 20}}
        yield "the largest reply, unstreamed", partial(self._post, "/v1/rollouts", largest)
        yield "the largest gRPC message", self._largest_message

    def _sdk(self, name: str, prompts: Any, **options: Any) -> None:
        with rollserve.Client(self._urls[name], retry_seconds=0) as client:
            groups = client.stream(prompts, **{"max_tokens": 1} | options)
            sizes = [len(group.samples) for group in groups]
        if sizes != [options.get("n", 1)] * len(prompts):
            raise RuntimeError("some groups are missing")

    def _post(self, path: str, body: dict[str, Any], status: int = 200) -> None:
        data = json.dumps(body, separators=(",", ":"))
        headers = {"content-type": "application/json"}
        with self._http.stream("POST", path, content=data, headers=headers) as reply:
            if reply.status_code != status:
                raise RuntimeError(reply.read()[:300])
            for _ in reply.iter_raw():
                pass

    def _rollout(self, prompts: list[Any], status: int = 200) -> None:
        body = {"prompts": prompts, "sampling": {"max_tokens": 1}}
        self._post("/v1/rollouts", body, status)

    def _abort(self, name: str) -> None:
        with rollserve.Client(self._urls[name]) as client:
            groups = client.stream([[1]] * 16_384, n=8, max_tokens=256, request_id="large")
            next(groups)
            client.abort("large")
            if sum(1 for _ in groups) != 16_383:
                raise RuntimeError("some groups are missing")

    def _memory(self) -> str:
        with _growth(find_process("rollserve:Ingress")) as peak:
            self._sdk("REST", [[1]] * 8, n=8, max_tokens=8192, logprobs=20)
        return f"the ingress grew by {peak[0] / (64 * 8192):.0f} bytes a token"

    def _push(self, name: str) -> None:
        weights = save(adapter(rank=125))
        if name == "REST":
            files = {"config": json.dumps(CONFIG | {"r": 125}).encode(), "weights": weights}
            self._http.post("/admin/policies/p/versions", files=files).raise_for_status()
        else:
            asked = pb.PushRequest(
                policy="p", config_json=json.dumps(CONFIG | {"r": 125}), weights=weights
            )
            with self._channel() as channel:
                channel.unary_unary("/rollserve.v1.Admin/Push")(asked.SerializeToString())

    def _largest_message(self) -> None:
        asked = pb.RolloutRequest(
            prompts=[_ONE], n=16, sampling={"max_tokens": 98_000, "logprobs": 20}
        )
        with self._channel() as channel:
            channel.unary_unary("/rollserve.v1.Rollouts/Rollout")(asked.SerializeToString())

    def _stall(self, name: str) -> str:
        """It asks for about 20 GB, and reads none of it."""
        body = {"prompts": [_ONE] * 4096, "sampling": {"max_tokens": 8192, "logprobs": 20}}
        with _growth(find_process("ProxyActor")) as peak, self._channel() as channel:
            if name == "gRPC":
                stream = channel.unary_stream("/rollserve.v1.Rollouts/StreamRollout")
                held: Any = stream(pb.RolloutRequest(**body).SerializeToString())
            else:
                data = json.dumps(body | {"stream": True})
                head = "POST /v1/rollouts HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
                held = socket.create_connection(("127.0.0.1", self._http.base_url.port))
                held.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
            with rollserve.Client(self._urls["REST"]) as client:
                for running in (True, False):
                    deadline = time.monotonic() + 300
                    while bool(client.rollouts()) != running:
                        if time.monotonic() > deadline:
                            raise RuntimeError("the reader was not dropped")
                        time.sleep(0.2)
            (held.cancel if name == "gRPC" else held.close)()
        return f"dropped, and the proxy grew by {peak[0] // limits.MIB} MiB"

    def _channel(self) -> grpc.Channel:
        options = [("grpc.max_receive_message_length", -1)]
        return grpc.insecure_channel(self._urls["gRPC"].removeprefix("grpc://"), options)


def main(*words: str, tokenizer: str = models.TOKENIZER) -> None:
    with serving(Instant, replicas=1, tokenizer=tokenizer) as service:
        loops = Loops()
        print(f"{HARDWARE}: seconds, and the longest hold of a loop in ms of CPU time")
        for name, run in Cases(service.url, service.grpc_url).all():
            if words and not any(word in name for word in words):
                continue
            loops.longest_holds()
            began = time.monotonic()
            remark, seconds = run(), time.monotonic() - began
            holds = sorted(loops.longest_holds().items())
            listed = ", ".join(f"{part} {held * 1000:3.0f}" for part, held in holds)
            print(f"{name:44} {seconds:6.1f}  {listed}  {remark or ''}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
