"""The official clients of three APIs, and an agent framework, on a service that parses."""

import json

import agents
import anthropic
import openai
import pytest

from tests.support.models import EOS, assert_matches
from tests.support.service import Service, openai_client, wait_for

pytestmark = pytest.mark.long

KEY = "the-key-of-a-team"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
USER = [{"role": "user", "content": "Add."}]
THOUGHT, WORDS = "The quick brown fox jumps over the lazy dog. " * 6, "Pack my box. " * 12
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def saying(text):
    return {"structured_outputs": {"choice": [text]}, "return_token_ids": True, "seed": 1}


SCRIPT = saying(f"<think>{THOUGHT}</think>{WORDS}{CALL}")


@pytest.fixture(scope="module")
def service(base, model_folder, tmp_path_factory):
    keys = tmp_path_factory.mktemp("agents") / "keys.yaml"
    keys.write_text(f"keys:\n  - name: team\n    key: {KEY}\n")
    flags = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", "--keys-file", keys]
    # A grammar then scripts the reasoning too.
    flags += [
        "--engine-args",
        json.dumps({"structured_outputs_config": {"enable_in_reasoning": True}}),
    ]
    with Service(
        model_folder, keys.with_name("store"), *flags, "--served-model-name", "m"
    ) as started:
        yield started.wait_until_ready()


@pytest.fixture
def api(service):
    with openai_client(service.url, KEY) as opened:
        yield opened


@pytest.fixture
def claude(service):
    with anthropic.Anthropic(
        base_url=service.url, api_key=KEY, max_retries=0, timeout=120
    ) as opened:
        yield opened


def test_a_chat_streams_its_reasoning_content_and_calls(api):
    asked = {"model": "m", "messages": USER, "extra_body": SCRIPT}
    asked["tools"] = [{"type": "function", "function": FUNCTION}]
    whole = api.chat.completions.create(**asked).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in api.chat.completions.create(**asked, stream=True)]
    for field, text in (("reasoning", THOUGHT), ("content", WORDS)):
        parts = [part for delta in deltas if (part := getattr(delta, field, None))]
        assert ("".join(parts), getattr(whole, field), len(parts) > 2) == (text, text, True)
    (call,) = deltas[-1].tool_calls
    assert call.function.model_dump() == whole.tool_calls[0].function.model_dump()


def test_responses_stream_as_they_come_whole_and_keep_turns_exact(api, base):
    asked = {"model": "m", "input": USER, "tools": [{"type": "function"} | FUNCTION]}
    whole = api.responses.create(**asked, extra_body=SCRIPT)
    with api.responses.stream(**asked, extra_body=SCRIPT) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind, text in (("reasoning_text", THOUGHT), ("output_text", WORDS)):
        assert (
            "".join(each.delta for each in events if each.type == f"response.{kind}.delta") == text
        )
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == (THOUGHT, WORDS)
        assert (call.name, call.arguments, response.status) == ("add", '{"a": 1}', "completed")
    result = {"type": "function_call_output", "call_id": whole.output[-1].call_id, "output": "2"}
    asked["input"] = [*USER, *whole.output, result]
    after = api.responses.create(
        **asked, max_output_tokens=5, extra_body={"return_token_ids": True}
    )
    first, second = whole.output[-1], after.output[-1]
    seen = first.prompt_token_ids + first.generation_token_ids
    assert second.prompt_token_ids[: len(seen)] == seen
    assert_matches(
        base, second.prompt_token_ids, second.generation_token_ids, second.generation_log_probs
    )
    assert 0 < after.usage.input_tokens_details.cached_tokens < after.usage.input_tokens


def test_messages_stream_as_they_come_whole_and_keep_turns_exact(claude, base, tokenizer):
    asked = {"model": "m", "messages": USER, "system": "Be brief."}
    asked["tools"] = [{"name": "add", "input_schema": SCHEMA}]
    whole = claude.messages.create(**asked, max_tokens=900, extra_body=SCRIPT)
    with claude.messages.stream(**asked, max_tokens=900, extra_body=SCRIPT) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, words, call = message.content
        assert (thought.thinking, words.text, call.input) == (THOUGHT, WORDS, {"a": 1})
        assert message.stop_reason == "tool_use"
    first = whole.content[-1]
    assert claude.messages.count_tokens(**asked).input_tokens == len(first.prompt_token_ids)
    result = {"type": "tool_result", "tool_use_id": first.id, "content": "2"}
    asked["messages"] = [
        *USER,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": [result]},
    ]
    second = claude.messages.create(
        **asked, max_tokens=5, extra_body={"return_token_ids": True}
    ).content[-1]
    tail = tokenizer.encode("\n<|start|>tool\n2<|end|>\n<|start|>assistant\n")
    assert second.prompt_token_ids == first.prompt_token_ids + first.generation_token_ids + tail
    assert_matches(
        base, second.prompt_token_ids, second.generation_token_ids, second.generation_log_probs
    )


def test_each_dialect_has_its_own_errors(api, claude):
    with pytest.raises(openai.BadRequestError, match="previous_response_id needs stored state"):
        api.responses.create(model="m", input="a", previous_response_id="b")
    with pytest.raises(openai.NotFoundError, match="stored state"):
        api.responses.retrieve("b")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        claude.messages.create(
            model="m", max_tokens=1, messages=[{"role": "user", "content": "~" * 2000}]
        )
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.count_tokens(model="m", messages=USER)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_calls_its_tool(service, streamed):
    settings = agents.ModelSettings(extra_body=saying(f"</think>{CALL}"))

    @agents.function_tool
    def add(a: int) -> int:
        """Adds one."""
        settings.extra_body.update(saying("</think>It is 2."))
        return a + 1

    async with openai.AsyncOpenAI(base_url=f"{service.url}/v1", api_key=KEY) as client:
        model = agents.OpenAIResponsesModel("m", client)
        agent = agents.Agent(
            "adder", instructions="Add.", tools=[add], model=model, model_settings=settings
        )
        config = agents.RunConfig(tracing_disabled=True)
        if streamed:
            result = agents.Runner.run_streamed(agent, "1+1?", run_config=config)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "1+1?", run_config=config)
    assert result.final_output == "It is 2."
    assert [item.output for item in result.new_items if item.type == "tool_call_output_item"] == [2]


def test_metrics_name_the_key_until_it_is_revoked(service, api):
    api.completions.create(model="m", prompt=[5], max_tokens=1, logit_bias={EOS: 100})
    with service.http() as http:
        series = 'rollserve_samples_total{caller="team",finish_reason="stop",model="m",policy=""}'
        wait_for(lambda: series in http.get("/metrics").text)
    service.store.with_name("keys.yaml").write_text("keys: []")

    def refused():
        try:
            api.models.list()
        except openai.AuthenticationError:
            return True

    wait_for(refused, 60)
