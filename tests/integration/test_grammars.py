"""Grammars and reasoning, on one real engine without Ray."""

import asyncio
import json
import random
from collections import Counter
from contextlib import AsyncExitStack, contextmanager

import pytest

from rollserve.errors import BadRequestError
from tests.support.engine import bare_engine
from tests.support.grammars import random_grammar
from tests.support.models import EOS, VOCAB

THINK, THOUGHT = VOCAB - 2, VOCAB - 1
PLAIN = {"thinking": False, "enable_thinking": False}


@contextmanager
def running(folder, parser):
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        starting = bare_engine(folder, max_loras=0, reasoning_parser=parser)
        bare = runner.run(stack.enter_async_context(starting))
        bare.run = runner.run
        try:
            yield bare
        finally:
            runner.run(stack.aclose())


@pytest.fixture(scope="module")
def bare(base, model_folder):
    """Its parser is deepseek_v3's, with thinking on by default."""
    with running(model_folder, "glm45") as started:
        yield started


async def draw(bare, tokenizer, grammar, seed=0):
    """The text of a finished sample. A random model would write white space for good."""
    bias = {token: -20 for token in range(VOCAB) if tokenizer.decode([token]).isspace()}
    bias |= {tokenizer.convert_tokens_to_ids(each): 4 for each in '"]},'} | {EOS: 4}
    options = {"structured_outputs": grammar, "logit_bias": bias, "ignore_eos": False}
    found = await bare.sample([5], seed=seed, max_tokens=60, variables=PLAIN, **options)
    return (
        tokenizer.decode(found.token_ids[:-1].tolist()) if found.finish.reason == "stop" else None
    )


async def fuzz(bare, tokenizer, count):
    chance, outcomes = random.Random(count), Counter()

    async def one(seed, grammar, follows):
        try:
            text = await draw(bare, tokenizer, grammar, seed)
        except BadRequestError:
            return "refused"
        assert text is None or follows(text), (grammar, text)
        return "cut short" if text is None else "valid"

    for start in range(0, count, 50):
        cases = (one(seed, *random_grammar(chance)) for seed in range(start, start + 50))
        outcomes.update(await asyncio.gather(*cases))
    print(dict(outcomes))
    assert not bare.engine.dead
    assert outcomes["valid"] > count / 2 > outcomes["refused"] > 0


def check_grammar_waits_for_reasoning(bare, tokenizer):
    options = {"structured_outputs": {"choice": ["fox"]}, "ignore_eos": False, "max_tokens": 9}
    options["logit_bias"] = {THOUGHT: 100}
    for variables, text in (({"thinking": True}, "</think>fox"), (PLAIN, "fox")):
        found = bare.run(bare.sample([5], variables=variables, **options))
        assert tokenizer.decode(found.token_ids[:-1].tolist()) == text


def test_a_grammar_is_enforced_whatever_ran_before(bare, tokenizer):
    pair = {"type": "array", "items": [{"type": "boolean"}, {"type": "null"}], "minItems": 2}
    assert bare.run(draw(bare, tokenizer, {"json": {"type": "boolean"}})) in ("true", "false")
    text = bare.run(draw(bare, tokenizer, {"json": pair | {"maxItems": 2}}))
    assert json.loads(text) in ([True, None], [False, None])


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": "{oops"}, "not valid JSON"),
        ({"structural_tag": {"format": {}}}, "structures and triggers"),
        ({"regex": "(" * 100_000}, "cannot be enforced"),
        ({"grammar": "start: " + "(" * 100_000 + '"a"' + ")" * 100_000}, "cannot be enforced"),
        ({"grammar": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000}, "cannot be enforced"),
        ({"grammar": "start: start"}, "grammar"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(bare, tokenizer, grammar, named):
    with pytest.raises(BadRequestError, match=named):
        bare.run(draw(bare, tokenizer, grammar))


@pytest.mark.parametrize("text", ["<think>so</think> a", "a <|start|>"])
def test_a_grammar_may_spell_added_tokens(bare, tokenizer, text):
    assert bare.run(draw(bare, tokenizer, {"choice": [text]})) == text


@pytest.mark.parametrize("trigger", ["Z", "<think>", "<|start|>"])
def test_a_structure_follows_its_schema(bare, tokenizer, trigger):
    structure = {"begin": f"{trigger}=", "schema": {"const": [12]}, "end": ";"}
    tag = {"structural_tag": {"structures": [structure], "triggers": [trigger]}}
    bias = {token: -20 for token in range(VOCAB) if tokenizer.decode([token]).isspace()}
    bias[tokenizer.convert_tokens_to_ids(trigger)] = 100
    options = {"structured_outputs": tag, "logit_bias": bias, "ignore_eos": False}
    found = bare.run(bare.sample([5], max_tokens=9, variables=PLAIN, **options))
    text = tokenizer.decode(found.token_ids.tolist())
    assert text.replace(" ", "").startswith(f"{trigger}=[12];")


def test_random_grammars_are_followed_or_refused(bare, tokenizer):
    bare.run(fuzz(bare, tokenizer, 150))


def test_the_request_tells_whether_reasoning_comes_before_the_grammar(bare, tokenizer):
    check_grammar_waits_for_reasoning(bare, tokenizer)


def test_reasoning_is_ended_at_its_budget(bare):
    options = {"thinking_token_budget": 5, "logit_bias": {THINK: -100, THOUGHT: -100}}
    found = bare.run(bare.sample([5, THINK], max_tokens=8, **options))
    assert (found.token_ids.index(THOUGHT), found.logprobs[5]) == (5, 0)


@pytest.mark.long
def test_a_thousand_grammars_on_one_engine(base, model_folder, tokenizer):
    with running(model_folder, "deepseek_v3") as bare:
        check_grammar_waits_for_reasoning(bare, tokenizer)
        bare.run(fuzz(bare, tokenizer, 1000))
