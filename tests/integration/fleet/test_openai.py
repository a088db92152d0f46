"""The official OpenAI package, and vLLM's extensions through it."""

import json
import re
from itertools import accumulate

import openai
import pytest
from pydantic import BaseModel

from tests.support.models import CONTEXT, TOLERANCE, VOCAB, assert_matches, logits_for, with_adapter
from tests.support.stops import plain_tokens

CHAT = [{"role": "user", "content": "The quick"}]
IDS = {"return_token_ids": True, "ignore_eos": True}
SUM = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "parameters": SUM | {"additionalProperties": False}},
    }
]


@pytest.fixture
def api(service):
    with service.openai() as opened:
        yield opened


@pytest.fixture
def model(model_folder):
    return model_folder.name


@pytest.fixture
def terse(tokenizer):
    """A random model would write white space for good, wherever a grammar allows it."""
    return {str(token): -100 for token in range(VOCAB) if tokenizer.decode([token]).isspace()}


def test_model_is_the_base_model_a_policy_or_a_version(api, client, base, model, name):
    trained = [with_adapter(base, seed) for seed in (1, 2)]
    for each in trained:
        client.push(name, each)
    for asked, reference, version in (
        (model, base, 0),
        (name, trained[1], 2),
        (f"{name}@1", trained[0], 1),
    ):
        reply = api.completions.create(
            model=asked, prompt=[[5, 6], [7]], n=2, max_tokens=4, logprobs=0, extra_body=IDS
        )
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            asked,
            3,
            16,
        )
        for choice in reply.choices:
            assert_matches(
                reference, choice.prompt_token_ids, choice.token_ids, choice.logprobs.token_logprobs
            )
            assert choice.versions == [{"version": version, "start": 0, "end": 4}]
        chat = api.chat.completions.create(
            model=asked, messages=CHAT, max_completion_tokens=4, logprobs=True, extra_body=IDS
        )
        logprobs = [entry.logprob for entry in chat.choices[0].logprobs.content]
        assert_matches(reference, chat.prompt_token_ids, chat.choices[0].token_ids, logprobs)
    listed = api.models.list().data
    assert (listed[0].id, listed[0].max_model_len) == (model, CONTEXT)
    assert api.models.retrieve(name) in listed
    for unknown in ("nobody", "org/other", f"{name}@3"):
        with pytest.raises(openai.NotFoundError):
            api.completions.create(model=unknown, prompt="a")
    with pytest.raises(Exception, match="is the base model's name"):
        client.push(model, trained[0])


@pytest.mark.parametrize("stop", [None, ["he ", "xy"]])
def test_a_stream_adds_up_to_the_whole_reply(api, model, tokenizer, stop):
    common = {"model": model, "n": 2, "seed": 3, "max_tokens": 100, "stop": stop, "extra_body": IDS}
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    asked = common | {"prompt": "naïve", "logprobs": 2}
    whole, (*chunks, last) = (
        api.completions.create(**asked),
        api.completions.create(**asked, **usage),
    )
    assert last.usage == whole.usage
    assert len(chunks) > 2
    for choice in whole.choices:
        parts = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [each for part in parts for each in part.logprobs.tokens] == choice.logprobs.tokens
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]

    asked = common | {"messages": CHAT, "logprobs": True, "top_logprobs": 2}
    whole, chunks = (
        api.chat.completions.create(**asked),
        list(api.chat.completions.create(**asked, stream=True)),
    )
    assert (chunks[0].choices[0].delta.role, chunks[0].prompt_token_ids) == (
        "assistant",
        whole.prompt_token_ids,
    )
    for choice in whole.choices:
        parts = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        entries = [entry for part in parts for entry in part.logprobs.content]
        assert [(each.token, len(each.top_logprobs)) for each in entries] == [
            (tokenizer.decode([token]), 2) for token in choice.token_ids
        ]


def test_a_reply_that_a_deadline_cuts_off_does_not_pass_for_whole(api, client, model):
    def ending(**own):
        own |= {"timeout_seconds": 1, "ignore_eos": True}
        (choice,) = api.chat.completions.create(model=model, messages=CHAT, extra_body=own).choices
        return choice.finish_reason, choice.stop_reason

    client.pause("keep")
    try:
        assert ending() == ("length", "deadline")
        assert ending(return_tokens_as_token_ids=True) == ("abort", "deadline")
    finally:
        client.resume()


def test_echo_scores_the_prompt(api, base, model):
    prompt = [5, 9, 77, 300]
    as_ids = {"return_tokens_as_token_ids": True}
    (choice,) = api.completions.create(
        model=model, prompt=prompt, echo=True, max_tokens=0, logprobs=1, extra_body=as_ids
    ).choices
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in prompt]
    assert choice.logprobs.token_logprobs[0] is None
    assert_matches(base, prompt[:1], prompt[1:], choice.logprobs.token_logprobs[1:])
    best = logits_for(base, prompt[:1], prompt[1:]).log_softmax(-1).max(-1)
    for top, logprob, token in zip(choice.logprobs.top_logprobs[1:], *best, strict=True):
        assert top[f"token_id:{token}"] == pytest.approx(logprob.item(), abs=TOLERANCE)
    assert [int(next(iter(each))) for each in choice.prompt_logprobs[1:]] == prompt[1:]


def test_response_format_is_followed(api, model, terse):
    class Answer(BaseModel):
        yes: bool

    common = {"model": model, "messages": CHAT, "logit_bias": terse, "max_tokens": 60}
    assert isinstance(
        api.chat.completions.parse(response_format=Answer, **common).choices[0].message.parsed,
        Answer,
    )
    reply = api.chat.completions.create(response_format={"type": "json_object"}, **common)
    assert reply.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls(api, model, terse, stream):
    def ask(**options):
        options |= {"model": model, "messages": CHAT, "tools": TOOLS, "logit_bias": terse}
        if not stream:
            return api.chat.completions.create(**options).choices[0]
        with api.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    said = 'Well.<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'
    spoken = {"structured_outputs": {"choice": [said]}}
    parsed, plain = ask(extra_body=spoken), ask(extra_body=spoken, tool_choice="none")
    assert (parsed.message.content, plain.message.content) == ("Well.", said)
    assert not plain.message.tool_calls
    required = ask(tool_choice="required", parallel_tool_calls=False)
    named = ask(tool_choice={"type": "function", "function": {"name": "add"}})
    for choice, reason in ((parsed, "tool_calls"), (required, "tool_calls"), (named, "stop")):
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("add", reason)
        assert json.loads(call.function.arguments) in ({"a": 1}, {"a": 2})


def test_messages_that_carry_their_ids_are_never_retokenized(api, http, model, tokenizer):
    messages, seen = list(CHAT), []
    # Single letters, which the tokenizer would merge, and the tag at which the template cuts.
    odd = tokenizer.convert_tokens_to_ids(["t", "h", "e", "</think>"])
    for turn in range(3):
        own = IDS | {"allowed_token_ids": odd}
        reply = api.chat.completions.create(
            model=model, messages=messages, max_tokens=20, extra_body=own
        )
        assert reply.prompt_token_ids[: len(seen)] == seen
        if seen:
            added = tokenizer.decode(reply.prompt_token_ids[len(seen) :])
            assert added == f"<|end|>\n<|start|>user\n{turn}<|end|>\n<|start|>assistant\n"
            bare = [{key: each[key] for key in ("role", "content")} for each in messages]
            body = {"messages": bare, "required_prefix_token_ids": seen}
            assert http.post("/tokenize", json=body).json()["tokens"] == reply.prompt_token_ids
            assert (
                http.post("/tokenize", json={"messages": bare}).json()["tokens"][: len(seen)]
                != seen
            )
        seen = reply.prompt_token_ids + reply.choices[0].token_ids
        messages += [
            reply.choices[0].message.model_dump(),
            {"role": "user", "content": str(turn + 1)},
        ]


def test_the_token_routes(http, client, base, tokenizer, name):
    found = http.post(
        "/tokenize", json={"prompt": "The quick café", "return_token_strs": True}
    ).json()
    assert (found["tokens"], found["max_model_len"]) == (
        tokenizer.encode("The quick café"),
        CONTEXT,
    )
    assert found["token_strs"] == tokenizer.tokenize("The quick café")
    assert http.post("/detokenize", json={"tokens": found["tokens"]}).json() == {
        "prompt": "The quick café"
    }

    client.push(name, trained := with_adapter(base, seed=1))
    sampling = {"max_tokens": 5, "logprobs": 1, "n": 2, "routed_experts_prompt_start": 1}
    body = {"model": name, "token_ids": [5, 6], "sampling_params": sampling, "cache_salt": "7"}
    reply = http.post("/inference/v1/generate", json=body, headers={"X-Session-ID": "s"}).json()
    assert len(reply["choices"]) == 2
    for choice in reply["choices"]:
        entries, tokens = choice["logprobs"]["content"], choice["token_ids"]
        assert [(each["token"], each["token_id"]) for each in entries] == [
            (f"token_id:{t}", t) for t in tokens
        ]
        assert_matches(trained, [5, 6], tokens, [each["logprob"] for each in entries])


@pytest.mark.parametrize("stream", [False, True])
def test_only_an_overflow_sounds_like_one(api, model, tokenizer, stream):
    def refusal(create, **options):
        with pytest.raises(openai.BadRequestError) as caught:
            create(model=model, stream=stream, **options)
        assert caught.value.body.keys() == {"message", "type", "param", "code"}
        return caught.value.response.text

    long = tokenizer.decode(plain_tokens(tokenizer)[:1]) + " 1" * CONTEXT
    assert "context length" in refusal(api.completions.create, prompt=[[5], [5] * CONTEXT])
    assert "context length" in refusal(
        api.chat.completions.create, messages=[{"role": "user", "content": long}]
    )
    for options in (
        {"max_tokens": -1},
        {"max_tokens": "many"},
        {"max_tokens": 2, "extra_body": {"min_tokens": 3}},
        {"extra_body": {"context length": 1}},
        {"extra_body": {"use_beam_search": True}},
        {"extra_body": {"structured_outputs": {"grammar": "max_tokens ::= ("}}},
    ):
        for create, prompt in (
            (api.completions.create, {"prompt": "a"}),
            (api.chat.completions.create, {"messages": CHAT}),
        ):
            assert not re.search("context length|max_tokens", refusal(create, **prompt, **options))


def test_what_vllm_answers_is_answered(api, model, pool):
    def ask(_):
        options = {"include_usage": True, "continuous_usage_stats": True}
        stream = api.completions.create(
            model=model,
            prompt=[5, 6],
            max_tokens=70,
            logprobs=True,
            temperature=1e-6,
            stream=True,
            stream_options=options,
            extra_body=IDS,
            extra_headers={"X-Request-Id": "one-trace"},
        )
        return list(stream)

    for *chunks, last in pool.map(ask, range(4)):
        lengths = accumulate(len(chunk.choices[0].token_ids) for chunk in chunks)
        assert [chunk.usage.completion_tokens for chunk in [*chunks, last]] == [*lengths, 70]
        assert len(chunks[0].choices[0].logprobs.top_logprobs[0]) >= 1


def test_a_structural_tag_shapes_what_follows_its_trigger(api, tokenizer, model, terse):
    structure = {"begin": "Z=", "schema": SUM, "end": ";"}
    tag = {"type": "structural_tag", "structures": [structure], "triggers": ["Z"]}
    bias = terse | {str(tokenizer.convert_tokens_to_ids("Z")): 100}
    reply = api.chat.completions.create(
        model=model, messages=CHAT, response_format=tag, logit_bias=bias, max_tokens=12
    )
    assert re.match(r'Z=\{"a":[12]\};', reply.choices[0].message.content)
