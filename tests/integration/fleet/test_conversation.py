import asyncio
import copy
import json
import pickle
import runpy
from pathlib import Path

import pytest
import torch

import rollserve
from tests.support.models import SECOND_EOS, TOLERANCE, logits_for, pick, with_adapter
from tests.support.service import wait_for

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


def test_a_turn_is_extended_and_resumed_exactly(each_client, base, tokenizer, name):
    each_client.push(name, model := with_adapter(base, seed=1))
    talk = rollserve.Conversation(each_client, policy=name, max_tokens=3, ignore_eos=True)
    talk.reply("Add.")
    talk.extend(" the sum is 12")
    talk.extend([70, 71])
    message = talk.resume()
    found, start = talk.trajectory, talk.trajectory.loss_mask.index(1)
    added = [0] * len(tokenizer.encode(" the sum is 12"))
    assert found.loss_mask[start:] == [1, 1, 1, *added, 1, 1, 1, 0, 0, *[1] * 6]
    assert message["content"] == tokenizer.decode(found.token_ids[start:], skip_special_tokens=True)
    assert talk.messages == [{"role": "user", "content": "Add."}, message]
    talk.reply("More.")
    batch = rollserve.pack([found], return_tensors="pt")
    wanted = pick(logits_for(model, found.token_ids[:1], found.token_ids[1:]), found.token_ids[1:])
    assert (wanted * batch.loss_mask[0, 1:] - batch.logprobs[0, 1:]).abs().max() < TOLERANCE


def test_a_call_that_was_cut_short_is_read_once_it_is_whole(client):
    talk = rollserve.Conversation(client, tools=TOOLS)
    talk.reply("Add.", structured_outputs={"choice": [CALL]}, max_tokens=16)
    said = talk.samples[0].text
    message = talk.resume(structured_outputs={"choice": [CALL.removeprefix(said)]})
    assert message["tool_calls"][0]["function"]["name"] == "add"
    with pytest.raises(rollserve.BadRequestError, match="ended by itself"):
        talk.resume()


def test_episodes_and_forks_differ_under_one_seed_and_copies_do_not(client):
    def go_on(talk):
        talk.reply("Add.")
        return tuple(talk.samples[-1].token_ids)

    options = {"seed": 77, "max_tokens": 8, "ignore_eos": True}
    group = [rollserve.Conversation(client, **options) for _ in range(3)]
    firsts = list(map(go_on, group))
    assert len({*firsts}) == 3
    assert go_on(rollserve.Conversation(client, episode=2, **options)) == firsts[2]
    talk, saved = group[0], json.loads(json.dumps(group[0].state_dict()))
    copies = [copy.copy(talk), copy.deepcopy(talk), pickle.loads(pickle.dumps(talk))]
    copies.append(rollserve.Conversation.from_state_dict(client, saved))
    (repeated,) = set(map(go_on, copies))
    assert talk.state_dict() == saved
    assert len({go_on(talk.fork()), go_on(talk.fork()), repeated}) == 3
    assert go_on(talk) == repeated


def test_edited_history_raises_and_added_messages_count(client, tokenizer):
    talk = rollserve.Conversation(client, max_tokens=2)
    talk.messages.append({"role": "system", "content": "Be brief."})
    talk.reply("Add.")["content"] = "not the history"
    talk.messages.append({"role": "tool", "content": "twelve"})
    talk.reply()
    assert all(each in tokenizer.decode(talk.trajectory.token_ids) for each in ("brief", "twelve"))
    for edit in (list.pop, lambda messages: messages[1].update(content="Subtract.")):
        edit((twin := copy.copy(talk)).messages)
        with pytest.raises(rollserve.BadRequestError, match="edited"):
            twin.reply("More.")


def test_the_sampling_key_alone_holds_the_version(service, client, base, name):
    client.push(name, model := with_adapter(base, seed=1))
    with rollserve.Client(service.url, api_key=client._client._endpoint.api_key) as sampler:
        (talk := rollserve.Conversation(sampler, policy=name, max_tokens=2)).reply("Add.")
        for _ in range(4):
            client.push(name, model)
        wait_for(lambda: [each.version for each in client.policy(name).versions] == [1, 3, 4, 5])
        talk.reply("More.")
    assert set(talk.trajectory.versions) == {None, 1}
