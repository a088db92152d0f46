"""A stream says what vLLM's parsers make of the whole text, wherever that is cut."""

import copy
import json
from array import array

import pytest

from rollserve.core.jobs import Finish, ParseJob
from rollserve.core.requests import Sampling
from rollserve.engine.parsers import Parsers, find_parsers
from rollserve.ingress.message_stream import MessageStream, Said
from rollserve.settings import Settings

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
JSON_CALL = '<tool_call>\n{"name": "add", "arguments": {"a":1}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
HARMONY = "<|channel|>analysis<|message|>So it is <|end|><|start|>assistant<|channel|>"
CASES = [
    ("qwen3", "hermes", f"<think>\nSo a < b\n</think>\n\nWell then \n{JSON_CALL}\n{JSON_CALL}"),
    ("qwen3", "qwen3_coder", f"So it is.\n</think>\n\nWell <tool then\n\n{XML_CALL}"),
    (
        None,
        "glm47",
        " Well then <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call> a",
    ),
    ("deepseek_r1", None, "So it is </think> Well </think> then "),
    ("deepseek_v3", "hermes", f"Well then </think> {JSON_CALL} more"),
    (None, "hermes", "Well then <tool_call>{oops</tool_call> more"),
    ("deepseek_r1", "llama3_json", 'So it is</think>{"name": "add", "parameters": {}}'),
    ("openai_gptoss", "openai", HARMONY + "final<|message|>Well then<|return|>"),
    (None, "openai", HARMONY + "commentary to=functions.add<|message|>{}<|call|>"),
]


@pytest.mark.parametrize(("reasoning", "tools", "text"), CASES)
def test_deltas_add_up_to_the_whole_message_and_come_early(tokenizer, reasoning, tools, text):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<|python_tag|>"])
    settings = Settings(model="m", reasoning_parser=reasoning, tool_call_parser=tools)
    parsers = Parsers(find_parsers(settings), tokenizer)
    form = parsers.describe_format(TOOLS, {})
    for end in range(len(text) + 1):
        sample = array("i", tokenizer.encode(text[:end])), Finish("length")
        (message,) = parsers.parse(ParseJob([5], [sample], Sampling(), TOOLS, {}))
        whole = Said(message.get("reasoning") or "", message["content"] or "")
        for pieces in [text[:end], *([text[:cut], text[cut:end]] for cut in range(end))]:
            stream = MessageStream(form)
            early = [stream.add(piece) for piece in pieces]
            said = Said(*map("".join, zip(*early, stream.rest(whole), strict=True)))
            assert said == whole, pieces
    assert "So" not in stream.rest(whole).reasoning
    assert "Well" not in stream.rest(whole).content


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
def test_after_a_template_has_closed_the_reasoning_all_is_content(tokenizer, parser):
    parsers = Parsers(find_parsers(Settings(model="m", reasoning_parser=parser)), tokenizer)
    sample = array("i", tokenizer.encode("Four")), Finish("length")

    def parse(prompt):
        job = ParseJob(tokenizer.encode(prompt), [sample], Sampling(), None, {})
        return [(each.get("reasoning"), each["content"]) for each in parsers.parse(job)]

    assert parse("assistant\n<think>\n\n</think>\n\n") == [(None, "Four")]
    assert parse("assistant\n<think>\n") == [("Four", None)]


def test_qwen3_coders_arguments_get_their_schemas_types(tokenizer):
    place = {"$ref": "#/$defs/Place"}
    properties = {
        "version": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "place": place,
        "other": {"anyOf": [place, {"type": "null"}]},
        "loop": {"$ref": "#/properties/loop"},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"Place": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    given = {"version": "3.10", "place": '{"x": 1}', "other": "{}", "loop": "1"}
    arguments = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in given.items())
    ids = tokenizer.encode(f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>")
    parsers = Parsers(find_parsers(Settings(model="m", tool_call_parser="qwen3_coder")), tokenizer)
    (message,) = parsers.parse(ParseJob([5], [(ids, Finish("length"))], Sampling(), tools, {}))
    found = json.loads(message["tool_calls"][0]["function"]["arguments"])
    assert found == {"version": "3.10", "place": {"x": 1}, "other": {}, "loop": "1"}
