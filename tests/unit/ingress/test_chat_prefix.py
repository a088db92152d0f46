"""The next turn's prompt, under the kinds of template that models have. A token is a character."""

import pytest

from rollserve.errors import BadRequestError
from rollserve.ingress import chat_prefix

END = "$"
MESSAGES = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": "rewritten", "tool_calls": ["add"]},
    {"role": "tool", "content": "4"},
]


def with_calls_after_content(messages):
    return "".join(f"<{m['role']}>{m['content']}{m.get('tool_calls', '')}{END}" for m in messages)


def with_calls_instead_of_content(messages):
    return "".join(f"<{m['role']}>{m.get('tool_calls') or m['content']}{END}" for m in messages)


def needing_the_call(messages):
    if "tool_calls" not in messages[1]:
        raise BadRequestError
    return with_calls_after_content(messages)


def with_a_space_before_the_end(messages):
    return with_calls_instead_of_content(messages).replace(END, f" {END}", 2)


def extend(prefix, render):
    tokens = chat_prefix.extend(
        [*map(ord, prefix)], MESSAGES, 1, render, lambda text: [*map(ord, text)], [ord(END)]
    )
    return "".join(map(chr, tokens))


@pytest.mark.parametrize("prefix", ["seen", f"seen{END}"])
@pytest.mark.parametrize(
    "render",
    [
        with_calls_after_content,
        with_calls_instead_of_content,
        needing_the_call,
        with_a_space_before_the_end,
    ],
)
def test_the_turn_is_ended_once_and_only_what_is_new_follows(render, prefix):
    assert extend(prefix, render) == f"seen{END}<tool>4{END}"


def test_a_template_without_an_end_token_keeps_its_separator():
    assert extend("seen", lambda messages: "\n".join(m["content"] for m in messages)) == "seen\n4"


def test_a_template_that_drops_the_turn_is_refused():
    with pytest.raises(BadRequestError, match="does not show"):
        extend("seen", lambda messages: messages[-1]["content"])
