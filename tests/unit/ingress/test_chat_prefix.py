"""Chats under every template that TRL and vLLM ship. A template's marks are special tokens."""

import copy
import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from rollserve.core.requests import Prompt
from rollserve.errors import BadRequestError
from rollserve.ingress.tokenizer import Tokenizer
from rollserve.settings import Settings
from tests.support.adapters import CARD

TEMPLATES = {
    path.stem: path.read_text()
    for package in ("trl", "vllm")
    for path in Path(find_spec(package).origin).parent.rglob("*.jinja")
    if path.stem != "template_kimi_audio"  # It shows no text at all.
}
MARK = re.compile(r"<[|\uff5c][^<>\s\"']*>|<\w+\|>|</s>|<end_of_\w+>|\[/?[A-Z_]+\]|</assistant>")
# What each family's generation_config.json ends a sample with.
ENDS = re.compile(
    r"</s>|<end_of_|<turn\|>|<\|tool_response>|</assistant>|end.of.sentence|END_OF_TURN"
    r"|<\|(im_end|eot_id|eom_id|eot|endoftext|return|call|observation)\|>"
)
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}
]
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "add", "arguments": '{"a": "ARGUMENT"}'},
}
QUESTION, ANSWER = (
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": "ANSWER"},
)
NEXT = {"role": "user", "content": "NEXT"}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "add", "content": "OUTCOME"}


class Chat:
    def __init__(self, tokenizer, template, ends=ENDS):
        self.tokenizer = tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
        tokenizer.add_tokens(
            marks := sorted({"</s>", *MARK.findall(template)}), special_tokens=True
        )
        tokenizer.chat_template = template
        eos = tokenizer.convert_tokens_to_ids([each for each in marks if ends.search(each)])
        self._card = CARD.model_copy(
            update={"eos_token_ids": eos, "max_model_len": 10_000, "vocab_size": len(tokenizer)}
        )
        self._ingress = Tokenizer(Settings(model="m"))
        self._ingress._tokenizer = tokenizer

    async def ids(self, messages, **fields):
        prompt = Prompt(messages=messages, **fields)
        return (await self._ingress.tokenize(prompt, self._card)).token_ids.tolist()

    async def text(self, messages, after=None, **fields):
        """With `after`, only what follows that text, which stands for the earlier turns."""
        prefix = [] if after is None else self.tokenizer.encode(after)
        ids = await self.ids(messages, required_prefix_token_ids=prefix or None, **fields)
        assert ids[: len(prefix)] == prefix
        return self.tokenizer.decode(ids[len(prefix) :])


def chat_of(tokenizer, name):
    own = {"glm": r"<\|user\|>", "phi": r"<\|end\|>", "ink": r"<\|content_model_end"}.get(name[:3])
    return Chat(tokenizer, TEMPLATES[name], re.compile(f"{ENDS.pattern}|{own}"))


def test_the_templates_are_there():
    assert {"gemma4", "gptoss", "llava_next", "template_chatml"} <= TEMPLATES.keys()


@pytest.mark.parametrize("name", sorted(TEMPLATES))
async def test_a_later_turn_is_the_templates_own_text_after_the_exact_ids(tokenizer, name):
    chat = chat_of(tokenizer, name)
    assert (await chat.text([QUESTION])).count("QUESTION") == 1
    called = {"role": "assistant", "content": "ANSWER", "tool_calls": [CALL]}
    for turn, new, tools in ((ANSWER, NEXT, None), (called, RESULT, TOOLS)):
        messages = [QUESTION, turn, new]
        try:
            whole = await chat.text(
                [QUESTION, turn | {"content": "" if tools else "ANSWER"}, new], tools=tools
            )
        except BadRequestError:
            assert tools, "only a tool's result may have no place"
            with pytest.raises(BadRequestError):
                await chat.text(messages, "seen", tools=tools)
            continue
        cut = await chat.text(messages, "seen", tools=tools)
        assert cut.count(new["content"]) == 1
        assert whole.endswith(cut)
        assert not re.search("QUESTION|ANSWER|ARGUMENT|'type': 'text'", cut)
        if not tools:
            assert whole.rpartition("ANSWER")[2].strip() == cut.strip()
        if first := MARK.match(cut):  # A sample that has ended its turn is not given a second end.
            assert first[0] + await chat.text(messages, "seen" + first[0], tools=tools) == cut


@pytest.mark.parametrize(
    ("name", "ending", "called", "start"),
    [
        ("gptoss", "<|return|>", False, "<|start|>user<|message|>NEXT<|end|>"),
        ("gptoss", "<|call|>", True, "<|start|>functions.add to=assistant"),
        (
            "gemma4",
            "<|tool_response>",
            True,
            'response:add{value:<|"|>OUTCOME<|"|>}<tool_response|>',
        ),
        ("gemma4", "", True, "<|tool_response>response:add"),
        ("glm4moe", "<|observation|>", True, "\n<tool_response>\nOUTCOME"),
        ("glm4moe", "</s>", False, "<|user|>\nNEXT"),
        ("llama3_1", "</s>", False, "<|start_header_id|>user"),
        ("qwen3", "", True, "<|im_end|>\n<|im_start|>user\n<tool_response>\nOUTCOME"),
    ],
)
async def test_a_turn_has_one_ending(tokenizer, name, ending, called, start):
    rest = [ANSWER | {"tool_calls": [CALL]}, RESULT] if called else [ANSWER, NEXT]
    tail = await chat_of(tokenizer, name).text([QUESTION, *rest], "seen" + ending, tools=TOOLS)
    assert tail[: len(start)] == start


@pytest.mark.parametrize("after", [None, "seen"])
async def test_tools_that_a_template_would_drop_are_refused(tokenizer, after):
    with pytest.raises(BadRequestError, match="no place for tools"):
        await chat_of(tokenizer, "template_chatml").text(
            [QUESTION, ANSWER, NEXT], after, tools=TOOLS
        )


async def test_a_template_without_an_end_token_keeps_its_separator(tokenizer):
    chat = Chat(tokenizer, "{{ messages | map(attribute='content') | join('\n') }}")
    assert await chat.text([QUESTION, ANSWER, NEXT], "seen") == "\nNEXT"


@pytest.mark.parametrize(
    ("dropped", "after", "named"),
    [
        ("assistant", "seen", "does not show"),
        ("tool", "seen", "role 'tool'"),
        ("tool", None, "role 'tool'"),
    ],
)
async def test_a_template_that_drops_a_message_is_refused(tokenizer, dropped, after, named):
    template = "{% for m in messages if m.role != 'ROLE' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(BadRequestError, match=named):
        await Chat(tokenizer, template.replace("ROLE", dropped)).text(
            [QUESTION, ANSWER, RESULT], after
        )


@pytest.mark.parametrize("kept", ["tekken.json", "chat_template.json"])
async def test_a_template_is_found_wherever_the_model_keeps_it(
    tokenizer, tmp_path, monkeypatch, kept
):
    monkeypatch.setattr("rollserve.ingress.tokenizer._tokenizer_class", lambda: AutoTokenizer)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / kept).write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    if kept == "chat_template.json":
        (tmp_path / "chat_template.jinja").unlink()
    found = await Tokenizer(Settings(model=str(tmp_path))).tokenize(Prompt(messages=[NEXT]), CARD)
    assert (
        tokenizer.decode(found.token_ids.tolist())
        == "<|start|>user\nNEXT<|end|>\n<|start|>assistant\n"
    )


@pytest.mark.parametrize("written", ["", "<|a|>", "<|a|></s>", "</s>"])
@pytest.mark.parametrize("ends", ["</s>", r"</s>|<\|a"])
async def test_a_turn_that_ends_with_two_marks_has_each_at_most_once(tokenizer, written, ends):
    template = "{% for m in messages %}<|role|>{{ m.content }}<|a|></s>{% endfor %}"
    tail = await Chat(tokenizer, template, re.compile(ends)).text(
        [QUESTION, ANSWER, NEXT], "seen" + written
    )
    assert (
        written + tail == ("</s>" if written == "</s>" else "<|a|></s>") + "<|role|>NEXT<|a|></s>"
    )


def edited(place, **fields):
    return lambda messages: [*messages[:place], messages[place] | fields, *messages[place + 1 :]]


EDITS = {
    "system prompt": edited(0, content="Be long."),
    "system prompt cut short": edited(0, content="Be brief."),
    "system prompt dropped": lambda messages: messages[1:],
    "question": edited(3, content="OTHER"),
    "its spaces": edited(3, content="SECOND    PART"),
    "question cut short": edited(3, content="SECOND"),
    "earlier answer": edited(2, content="CORRECTED"),
    "last answer": edited(6, content="CORRECTED"),
    "turn dropped": lambda messages: messages[:3] + messages[5:],
}


@pytest.mark.parametrize("only_last", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4", "glm4moe", "phi3"])
async def test_ids_count_only_for_the_history_that_they_stand_for(tokenizer, name, only_last):
    chat, messages = (
        chat_of(tokenizer, name),
        [{"role": "system", "content": "Be brief. And kind."}],
    )
    ending = (await chat.text([QUESTION, ANSWER, NEXT], "seen")).strip()
    for question in ("FIRST", "SECOND PART", "THIRD"):
        messages.append({"role": "user", "content": question})
        prompt = await chat.ids(messages)
        sample = chat.tokenizer.encode(f"HIDDEN re:{question}{MARK.match(ending)[0]}")
        own = {"prompt_token_ids": prompt, "generation_token_ids": sample}
        messages.append({"role": "assistant", "content": f"re:{question}"} | own)
    if only_last:
        messages = [{name: each[name] for name in ANSWER} for each in messages[:-1]] + messages[-1:]
    assert (await chat.ids([*messages, NEXT]))[: len(prompt + sample)] == prompt + sample
    for edit, change in EDITS.items():
        sent = [*change(messages), NEXT]
        text = chat.tokenizer.decode(await chat.ids(sent))
        assert "HIDDEN re:THIRD" not in text, edit
        assert all(each["content"] in text for each in sent), edit
        assert ("HIDDEN re:FIRST" in text) == (sent[:3] == messages[:3] and not only_last), edit


@pytest.mark.parametrize("name", sorted(TEMPLATES))
async def test_unchanged_history_keeps_its_ids_through_tool_calls(tokenizer, name):
    chat, called = chat_of(tokenizer, name), {"role": "assistant", "tool_calls": [CALL]}
    for turn, new, tools in ((ANSWER, NEXT, None), (called, RESULT, TOOLS)):
        messages, seen = [QUESTION], []
        with suppress(*[BadRequestError] if tools else []):
            for _ in range(4):
                prompt = await chat.ids(messages, tools=tools)
                assert prompt[: len(seen)] == seen
                sample = chat.tokenizer.encode('HIDDEN ANSWER add {"a": "ARGUMENT"}')
                own = {"prompt_token_ids": prompt, "generation_token_ids": sample}
                messages, seen = [*messages, turn | own, new], prompt + sample
