import asyncio
import runpy
from pathlib import Path

import pytest
import torch

import rollserve
from tests.support.models import SECOND_EOS, TOLERANCE, logits_for, pick, with_adapter

TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = '<think>so</think> <tool_call>{"name": "add", "arguments": {}}</tool_call>'


@pytest.mark.parametrize("follow", [False, True])
def test_five_turns_extend_each_other_and_match_peft(each_client, base, tokenizer, name, follow):
    models = {each_client.push(name, model := with_adapter(base, seed=0)): model}
    talk = rollserve.Conversation(each_client, policy=name, follow=follow, tools=TOOLS, seed=1)
    said, before = ["Add."], []
    for turn in range(1, 6):
        # A call that ends by itself, with either end token, or is cut short.
        options = {"structured_outputs": {"choice": [CALL]}} if turn % 2 else {"max_tokens": 9}
        message = talk.reply(*said, **options)
        assert bool(message.get("tool_calls")) == bool(turn % 2)
        tokens, drawn = talk.trajectory.token_ids, talk.samples[-1].token_ids
        assert (tokens[: len(before)], tokens[-len(drawn) :]) == (before, drawn)
        if before:
            ended = "" if before[-1] in (0, SECOND_EOS) else "<|end|>"
            added = tokenizer.decode(tokens[len(before) : -len(drawn)])
            assert added == f"{ended}\n<|start|>tool\n{turn - 1}<|end|>\n<|start|>assistant\n"
        said, before = [{"role": "tool", "content": str(turn)}], list(tokens)
        models[turn + 1] = with_adapter(base, seed=turn)
        each_client.push(name, models[turn + 1])
        if not follow:
            each_client.pin(f"{name}@1", pin_id=name)

    found = talk.trajectory
    assert [token for token, mask in zip(tokens, found.loss_mask, strict=True) if mask] == [
        token for sample in talk.samples for token in sample.token_ids
    ]
    assert set(found.versions) == {None, *(range(1, 6) if follow else [1])}
    # Under a grammar, a logprob is that of the masked distribution, so the free turns are compared.
    places = [place for place, mask in enumerate(found.loss_mask) if mask]
    for turn, sample in enumerate(talk.samples, 1):
        own, places = places[: len(sample.token_ids)], places[len(sample.token_ids) :]
        assert [found.logprobs[place] for place in own] == sample.logprobs
        if not turn % 2:
            logits = logits_for(models[found.versions[own[0]]], tokens[: own[0]], sample.token_ids)
            assert (
                pick(logits, sample.token_ids) - torch.tensor(sample.logprobs)
            ).abs().max() < TOLERANCE


def test_a_whole_trajectory_matches_peft_in_one_pass(service, client, base, name):
    async def talk():
        async with rollserve.AsyncClient(service.url) as opened:
            made = rollserve.AsyncConversation(opened, policy=name, tools=TOOLS, max_tokens=8)
            await made.reply("Add.")
            for turn in range(4):
                await made.reply({"role": "tool", "content": str(turn)})
            return made.trajectory

    client.push(name, model := with_adapter(base, seed=1))
    found = asyncio.run(talk())
    reference = pick(
        logits_for(model, found.token_ids[:1], found.token_ids[1:]), found.token_ids[1:]
    )
    mask = torch.tensor(found.loss_mask[1:])
    assert mask.sum() >= 5
    assert (reference * mask - torch.tensor(found.logprobs[1:])).abs().max() < TOLERANCE


def test_the_example_agent_runs_its_tool(client):
    agent = runpy.run_path(str(Path(__file__).parents[3] / "examples/agent.py"))
    call = '<tool_call>{"name": "multiply", "arguments": {"a": 6, "b": 7}}</tool_call>'
    talk = agent["run_episode"](client, "6 times 7?", structured_outputs={"choice": [call]})
    assert [each["content"] for each in talk.messages if each["role"] == "tool"] == ["42"] * 3


def test_each_policy_of_a_conversation_keeps_its_own_version(client, base, name):
    for policy in (name, f"{name}-2", f"{name}-2"):
        client.push(policy, with_adapter(base, seed=1))
    talk = rollserve.Conversation(client, policy=name, max_tokens=1)
    for options in ({"policy": f"{name}-2"}, {}, {"policy": f"{name}-2"}):
        talk.reply("a", **options)
        client.push(f"{name}-2", with_adapter(base, seed=1))
    assert [sample.versions[0].version for sample in talk.samples] == [2, 1, 2]
