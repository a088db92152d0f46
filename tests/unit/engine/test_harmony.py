import pytest

from rollserve.engine.harmony import read_message

THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (THOUGHT + "<|channel|>final<|message|>4\n<|return|>", "Hm.", "4\n"),
        (THOUGHT + "<|channel|>final<|message|>cut", "Hm.", "cut"),
        (THOUGHT + "<|channel|>fin", "Hm.", None),
        ("no channel", None, "no channel"),
    ],
)
def test_channels_become_reasoning_and_content(text, reasoning, content):
    message = read_message(text, takes_calls=True)
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.add<|channel|>commentary json",
        "<|channel|>commentary to=functions.add <|constrain|>json",
    ],
)
def test_a_message_with_a_recipient_is_a_call(header):
    message = read_message(THOUGHT + header + '<|message|>{"a": 1}<|call|>', takes_calls=True)
    assert [each["function"] for each in message["tool_calls"]] == [
        {"name": "add", "arguments": '{"a": 1}'}
    ]
