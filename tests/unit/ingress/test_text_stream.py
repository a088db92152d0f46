from hypothesis import given
from hypothesis import strategies as st

from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Finish
from rollserve.core.requests import Sampling
from rollserve.core.text import sample_text
from rollserve.ingress.text_stream import TextStream


def streamed(tokenizer, prompt, tokens, size, sampling):
    stream = TextStream(tokenizer, ModelInput.of(prompt), sampling)
    return "".join(stream.add(tokens[at : at + size]) for at in range(0, len(tokens), size))


@given(
    st.text("ab é日😀", max_size=30),
    st.integers(1, 5),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=2),
)
def test_all_is_given_but_what_a_stop_string_could_cut(tokenizer, text, size, stops):
    prompt, tokens = tokenizer.encode("😀"), tokenizer.encode(text)
    given_out = streamed(tokenizer.backend_tokenizer, prompt, tokens, size, Sampling(stop=stops))
    assert given_out == text[: max(0, len(text) - max(map(len, stops), default=1) + 1)]


@given(*[st.lists(st.integers(0, 447), min_size=1, max_size=20)] * 2, st.integers(1, 5))
def test_text_of_any_tokens_is_never_taken_back(tokenizer, prompt, tokens, size):
    sampling = Sampling(skip_special_tokens=False)
    whole = sample_text(tokenizer.decode, prompt, tokens, Finish("length"), sampling)
    assert whole.startswith(streamed(tokenizer.backend_tokenizer, prompt, tokens, size, sampling))


def test_another_kind_of_tokenizer_leaves_the_text_to_the_ending():
    assert streamed(None, [1], [2, 3], 1, Sampling()) == ""
