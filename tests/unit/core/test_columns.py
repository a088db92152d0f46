import math
import pickle

from hypothesis import given
from hypothesis import strategies as st

from rollserve.core.columns import Columns


def columns(tokens, width):
    tops = [token * 10 + place for token in tokens for place in range(width)]
    return Columns.of(token_ids=tokens, logprobs=tokens, top_ids=tops, top_logprobs=tops)


@given(st.lists(st.integers(0, 1000), max_size=20), st.integers(0, 3), st.integers(0, 25))
def test_all_columns_are_cut_joined_and_packed_alike(tokens, width, cut):
    whole = columns(tokens, width)
    head, tail = whole[:cut], pickle.loads(pickle.dumps(whole[cut:]))
    assert (head, tail) == (columns(tokens[:cut], width), columns(tokens[cut:], width))
    head.extend(tail)
    assert (head, head.nbytes) == (whole, 8 * len(tokens) * (1 + width))


def test_fillers_are_not_shown():
    scores = Columns.of(
        token_ids=[4, 5],
        logprobs=[math.nan, -1],
        top_ids=[0, 0, 5, 0],
        top_logprobs=[-math.inf, -math.inf, -1, -math.inf],
    )
    assert (scores.logprob_list(), scores.tops()) == ([None, -1], [([], []), ([5], [-1])])
