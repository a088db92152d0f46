"""One replica of two ranks, which also listens on IPv6 and parses reasoning."""

import signal

import pytest

from tests.support.models import assert_exact, with_adapter
from tests.support.service import Service

PROMPTS = [[5, 9, 77], list(range(3, 200))]


@pytest.fixture(scope="module")
def service(base, model_folder, tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    flags = ["--tensor-parallel-size", 2, "--max-loras", 1, "--reasoning-parser", "deepseek_r1"]
    with Service(model_folder, store, *flags, host="[::1]") as started:
        yield started.wait_until_ready()


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_the_base_model_and_three_pushes_match_peft(service, base, name, protocol):
    assert sum("Worker" in process.name() for process in service.processes()) == 2
    options = {"n": 2, "max_tokens": 36, "ignore_eos": True}
    with service.client(protocol) as client:
        assert_exact(base, client.rollout(PROMPTS, **options), 0)
        # The ranks split an adapter's rank between them, evenly or not.
        for version, rank in enumerate([32, 3, 20], start=1):
            model = with_adapter(base, seed=version, r=rank)
            client.push(name, model)
            assert_exact(model, client.rollout(PROMPTS, policy=name, **options), version)


def test_ipv6_urls_have_brackets(service):
    assert f"http://[::1]:{service.port}\n" in service.output()
    assert f"grpc://[::1]:{service.grpc_port}\n" in service.output()


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_given_apart(service, tokenizer, stream):
    end, letter = tokenizer.convert_tokens_to_ids(["</think>", "a"])
    # The bias draws the letter first, until its penalty has grown past that.
    own = {"allowed_token_ids": [end, letter], "return_token_ids": True, "logit_bias": {letter: 20}}
    with service.openai() as client:
        reply = client.chat.completions.create(
            model=service.status().model,
            messages=[{"role": "user", "content": "Think."}],
            max_tokens=40,
            temperature=0,
            frequency_penalty=2,
            stream=stream,
            extra_body=own,
        )
        (choice,) = next(iter(reply)).choices if stream else reply.choices
    message = choice.delta if stream else choice.message
    reasoning, _, content = tokenizer.decode(choice.token_ids).partition("</think>")
    assert reasoning
    assert content
    assert (message.reasoning, message.content) == (reasoning, content)


def test_ctrl_c_leaves_no_process(service):
    assert service.stop(signal.SIGINT) == 0
    assert service.processes() == []
