import json
import re

import pytest

from tests.support.models import CONTEXT, EOS, SECOND_EOS
from tests.support.stops import first_stop, plain_tokens

PROMPT = [40, 50, 60]


@pytest.fixture
def free_run(client, tokenizer):
    """Options that always draw the same 45 tokens of plain text, and that sample."""
    options = {
        "seed": 3,
        "max_tokens": 45,
        "allowed_token_ids": plain_tokens(tokenizer),
        "detokenize": True,
    }
    return options, client.rollout([PROMPT], **options)[0].samples[0]


def test_a_stop_string_ends_the_sample_at_every_offset_in_a_chunk(client, tokenizer, free_run):
    options, whole = free_run
    for count in range(1, 21):
        # It ends inside a token, and starts in an earlier one where there is one.
        stop = tokenizer.decode(whole.token_ids[:count])[:-1][-9:]
        (sample,) = client.rollout([PROMPT], stop=["never", stop], logprobs=2, **options)[0].samples
        assert first_stop(tokenizer, whole.token_ids, stop) == count
        assert sample.token_ids == whole.token_ids[:count]
        assert sample.logprobs == pytest.approx(whole.logprobs[:count], abs=1e-5)
        assert len(sample.top_logprobs) == sample.versions[0].end == count
        assert (sample.finish_reason, sample.stop_reason) == ("stop", stop)
        assert sample.text == whole.text.partition(stop)[0]


def test_the_text_can_keep_its_stop_string(each_client, free_run):
    options, whole = free_run
    stop = whole.text[20:30]
    groups = each_client.rollout([PROMPT], stop=stop, include_stop_str_in_output=True, **options)
    assert groups[0].samples[0].text == whole.text[:30]


def test_a_stop_id_is_the_last_token(each_client, free_run):
    options, whole = free_run
    stop = whole.token_ids[35]
    (sample,) = each_client.rollout([PROMPT], stop_token_ids=[stop], **options)[0].samples
    assert sample.token_ids == whole.token_ids[: whole.token_ids.index(stop) + 1]
    assert (sample.finish_reason, sample.stop_reason) == ("stop", stop)


@pytest.mark.parametrize("eos", [EOS, SECOND_EOS])
def test_every_end_of_sequence_id_counts_unless_held_off(each_client, eos):
    def draw(**options):
        return each_client.rollout([PROMPT], logit_bias={eos: 100}, max_tokens=6, **options)[
            0
        ].samples[0]

    assert (draw().token_ids, draw().stop_reason) == ([eos], eos)
    assert draw(min_tokens=3).token_ids.index(eos) == 3
    assert (draw(ignore_eos=True).token_ids, draw(ignore_eos=True).finish_reason) == (
        [eos] * 6,
        "length",
    )


def test_min_tokens_holds_off_a_stop_string(client, tokenizer):
    (letter,) = tokenizer.encode("z")
    groups = client.rollout(
        [PROMPT], allowed_token_ids=[letter], stop="z", min_tokens=10, max_tokens=30
    )
    assert groups[0].samples[0].token_ids == [letter] * 11


@pytest.mark.parametrize("options", [{}, {"max_tokens": 10**6, "min_tokens": 500}])
def test_max_tokens_is_cut_to_the_room_left(client, options):
    (sample,) = client.rollout([[7] * (CONTEXT - 5)], ignore_eos=True, **options)[0].samples
    assert (len(sample.token_ids), sample.finish_reason, sample.stop_reason) == (5, "length", None)


@pytest.mark.parametrize(
    ("grammar", "valid"),
    [
        ({"regex": "[0-9]{3}-[a-c]{2}"}, lambda text: re.fullmatch("[0-9]{3}-[a-c]{2}", text)),
        ({"choice": ["fox", "lazy dog"]}, lambda text: text in ("fox", "lazy dog")),
        ({"grammar": 'root ::= "a" | "bb"'}, lambda text: text in ("a", "bb")),
        ({"json": {"enum": [[1], "x"]}}, lambda text: json.loads(text) in ([1], "x")),
    ],
)
def test_samples_follow_a_grammar(each_client, grammar, valid):
    (group,) = each_client.rollout(["Pick:"], n=3, max_tokens=40, structured_outputs=grammar)
    for sample in group.samples:
        assert sample.finish_reason == "stop"
        assert valid(sample.text)


def test_text_and_chat_prompts_go_through_the_tokenizer(each_client, tokenizer):
    chat = [{"role": "user", "content": "naïve\u2028café"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    rich = {
        "messages": parts,
        "tools": [{"name": "add"}],
        "chat_template_kwargs": {"hint": "So"},
        "n": 3,
    }
    groups = each_client.rollout(["The quick", chat, rich, [5, 6]], max_tokens=5, ignore_eos=True)
    assert [tokenizer.decode(group.prompt_token_ids) for group in groups[:3]] == [
        "The quick",
        "<|start|>user\nnaïve\u2028café<|end|>\n<|start|>assistant\n",
        "[add]<|start|>user\nHi<|end|>\n<|start|>assistant\nSo",
    ]
    assert [len(group.samples) for group in groups] == [1, 1, 3, 1]
    for group in groups[:3]:
        sample = group.samples[0]
        assert sample.text == tokenizer.decode(sample.token_ids, skip_special_tokens=True)
    assert groups[3].samples[0].text is None
