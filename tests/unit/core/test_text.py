from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from rollserve.core.jobs import Finish
from rollserve.core.requests import Sampling
from rollserve.core.text import StopScanner, sample_text
from tests.support.stops import first_stop

PIECES = st.lists(
    st.sampled_from(["the", " dog", "日", "é", "😀", "\n", "z", "<|end|>"]), min_size=1, max_size=30
)


@given(PIECES, st.data())
def test_chunks_and_continuations_do_not_move_the_stop(tokenizer, pieces, data):
    tokens = [token for piece in pieces for token in tokenizer.encode(piece)]
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    text = decode(tokens) + "q"
    start = data.draw(st.integers(0, len(text) - 1))
    stop = text[start : start + data.draw(st.integers(1, 12))]
    # The prompt ends with the stop string, or with its start. Neither may count.
    prompt = tokenizer.encode("a" + stop[: data.draw(st.integers(0, len(stop)))])
    expected = first_stop(tokenizer, tokens, stop)

    seen, found = 0, None
    while seen < len(tokens) and found is None:
        if seen == 0 or data.draw(st.booleans()):
            scanner = StopScanner(decode, ["never", stop], 0, prompt, tokens[:seen])
        chunk = tokens[seen : seen + data.draw(st.integers(1, 9))]
        found = scanner.scan(chunk)
        seen += found[0] if found else len(chunk)

    assert (seen if found else None) == expected
    if found:
        assert (
            sample_text(decode, prompt, tokens[:seen], Finish("stop", found[1]), Sampling())
            == text.partition(stop)[0]
        )


def test_the_string_that_ends_first_is_the_reason(tokenizer):
    (token,) = tokenizer.encode(" dog")
    assert StopScanner(tokenizer.decode, [" dog", "do"], 0, [5], []).scan([token]) == (1, "do")


@pytest.fixture
def sentencepiece():
    """Drops a leading space, and turns a whole run of bytes to garbage if its end is incomplete."""
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "<0xC3>": 1, "<0xA9>": 2}, []))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer.decode


def test_a_sample_keeps_its_leading_space(sentencepiece):
    assert sample_text(sentencepiece, [0], [0, 0], Finish("length"), Sampling()) == " a a"
    assert StopScanner(sentencepiece, [" a"], 0, [0], []).scan([0, 0]) == (1, " a")


def test_a_later_byte_does_not_hide_a_stop(sentencepiece):
    assert StopScanner(sentencepiece, ["é"], 0, [0], []).scan([0, 1, 2, 1]) == (3, "é")


def test_a_stop_is_found_in_a_token_that_ends_inside_a_character():
    tokenizer = Tokenizer(models.BPE({"a": 0, ".æ": 1, "Ĺ¥": 2}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert tokenizer.decode([1, 2]) == ".日"
    assert StopScanner(tokenizer.decode, ["."], 0, [0], []).scan([1, 2]) == (1, ".")
    assert decoders.DecodeStream().step(tokenizer, 1) is None, "the library would do by now"
