"""Agents in episodes, through the real routes and SDK, on an engine that answers by a script."""

import asyncio
import copy
import json
import random
import re

import numpy as np
import pytest

import rollserve
from rollserve.core import limits
from rollserve.ingress import episodes, rollout
from rollserve.registry import leases, objects
from tests.support import dialects
from tests.support.dialects import DIALECTS, chat, events, poster
from tests.support.in_process import until
from tests.support.scripted import FULL
from tests.support.talking import (
    assert_rows_exact,
    call_text,
    connect,
    qwen_tokenizer,
    talking,
    trained_texts,
)

HELLO = [{"role": "user", "content": "Hello"}]
RETRY = {"x-stainless-retry-count": "1"}


def say(prompt, number):
    call = "\n\n" + call_text("look", note="naïve", n=number) if number % 3 else ""
    length = 300 if "LONG" in prompt else 1
    return f"{'Hm. ' * length}\n</think>\n\nAnswer {number}.{call}"


def number_in(text):
    return int(re.search(r"Answer (\d+)", text)[1])


def reply_to(said, text):
    calls = said.get("tool_calls")
    result = calls and {"role": "tool", "tool_call_id": calls[0]["id"], "content": text}
    return result or {"role": "user", "content": text}


def echoed(said, chance):
    """As agents send a message back."""
    said = copy.deepcopy(said)
    if chance.random() < 0.5:
        del said["reasoning"]
    said["content"] = chance.choice([str, str.strip, "{}\n".format])(said["content"])
    for call in said["tool_calls"]:
        arguments, how = json.loads(call["function"]["arguments"]), chance.randrange(3)
        if how == 0:  # It repairs the call.
            arguments["limit"] = 10
        elif how == 1:
            call["id"] = "its-own"
        call["function"]["arguments"] = json.dumps(dict(reversed(arguments.items())), indent=1)
    return said


@pytest.mark.parametrize("seed", range(6))
async def test_no_turn_is_lost_doubled_or_unseen(tmp_path, monkeypatch, seed):
    chance, dialect = random.Random(seed), DIALECTS[seed % 3]
    monkeypatch.setattr(episodes, "_PAGE_BYTES", 4000)
    if seed % 2:
        monkeypatch.setattr(objects, "reach", lambda *_: None)
    async with talking(tmp_path, say) as (fleet, door):
        await fleet.publish(1)
        doors = [connect(door), connect(fleet.add_ingress())]
        episode = await doors[0][0].episode(policy="p", on_update="switch", group="g")
        chats, seen, continued = [], {}, set()
        for step in range(40):
            how = (
                chance.choice(["go on"] * 4 + ["edit", "again", "new", "fault"]) if chats else "new"
            )
            messages = copy.deepcopy(chance.choice(chats)) if chats else []
            if how == "fault":
                fleet.restart_registry()
                doors[chance.randrange(2)] = connect(fleet.add_ingress())
                await fleet.publish(step + 2)
            if how == "new":
                messages = [
                    {"role": "system", "content": "Be brief."},
                    {"role": "user", "content": f"Task {step}"},
                ]
            elif how == "again":
                messages.pop()
            else:
                messages.append(reply_to(messages[-1], f"Result {step}"))
            if how == "edit":
                chance.choice(messages[:-1])["content"] = f"Edited {step}"
            asked, stream = poster(chance.choice(doors)[1], episode.key), chance.random() < 0.5
            said = await dialect(asked, messages, stream)
            if chance.random() < 0.3:  # That answer was lost on its way.
                retried = poster(chance.choice(doors)[1], episode.key, **RETRY)
                said = await dialect(retried, messages, stream)
            known = [at for at in range(len(messages)) if seen_as(messages[: at + 1]) in seen]
            continued.update(seen[seen_as(messages[: at + 1])][0] for at in known[-1:])
            chats.append([*messages, echoed(said, chance)])
            seen[seen_as(chats[-1])] = number_in(said["content"]), messages
        await episode.close(reward=0.5)
    rows = episode.trajectories
    assert sorted(map(number_in, trained_texts(rows))) == sorted(n for n, _ in seen.values())
    assert len(rows) == len(seen) - len(continued)
    assert_rows_exact(rows, fleet.marks)
    prompts, decode = {}, qwen_tokenizer().decode
    for row in rows:
        starts = [
            at for at in range(1, len(row.loss_mask)) if row.loss_mask[at - 1 : at + 1] == [0, 1]
        ]
        prompts |= {
            number_in(decode(row.token_ids[at:][:40])): decode(row.token_ids[:at]) for at in starts
        }
    for number, messages in seen.values():
        before = prompts[number]
        assert re.findall(r"(?:Task|Result|Edited|Answer) \d+", before) == re.findall(
            r"(?:Task|Result|Edited|Answer) \d+", " ".join(each["content"] for each in messages)
        )
    batch = rollserve.pack([*rows, rollserve.Trajectory([1], [0], [0.0], [None])])
    assert batch.episode_index.tolist() == [0] * len(rows) + [1]
    assert batch.group_index.tolist() == [0] * len(rows) + [len(rows)]
    np.testing.assert_equal(batch.rewards, [0.5] * len(rows) + [np.nan])


def seen_as(messages):
    return tuple(each["content"].strip() for each in messages)


async def two_turns(http, episode, dialect=chat, first="Hello"):
    messages = [{"role": "user", "content": first}]
    for _ in range(2):
        said = await dialect(poster(http, episode.key), messages, False)
        messages += [said, reply_to(said, "More")]


async def test_two_tries_that_run_at_once_are_one_turn(tmp_path):
    async with talking(tmp_path, say) as (fleet, door):
        (client, one), (_, other) = connect(door), connect(fleet.add_ingress())
        for headers, count in ((RETRY, 1), ({"idempotency-key": "k"}, 1), ({}, 2)):
            async with client.episode() as episode:
                first = poster(one, episode.key, **{} if headers == RETRY else headers)
                posts = first, poster(other, episode.key, **headers)
                long = [{"role": "user", "content": "LONG"}]
                replies = await asyncio.gather(*(chat(each, long, False) for each in posts))
            assert len({each["content"] for each in replies}) == len(episode.turns) == count


@pytest.mark.parametrize("fault", ["abort", "keep", "push", "replica"])
async def test_a_fault_delays_a_turn_and_never_cuts_it(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(rollout, "HEARTBEAT_SECONDS", 0.01)
    async with talking(tmp_path, say) as (fleet, door):
        client, http = connect(door)
        await fleet.publish(1)
        (groups,) = fleet.groups.values()
        groups.backend.step_seconds = 0.02
        async with client.episode(policy="p", on_update="switch") as episode:
            body = {"messages": [{"role": "user", "content": "LONG"}]}
            running = asyncio.create_task(poster(http, episode.key)("/chat/completions", body))
            await until(lambda: fleet.delivered)
            if fault == "replica":
                fleet.replace_replica(*fleet.replicas())
            elif fault == "push":
                await fleet.publish(2)
                await until(lambda: len(fleet.jobs) > 1)
            else:
                assert (await fleet.call("PauseFleet", mode=fault)).settled
                await fleet.call("ResumeFleet")
            groups.backend.step_seconds = 0
            reply = await running
    assert (reply.text[0], reply.json()["choices"][0]["finish_reason"]) == (" ", "stop")
    assert trained_texts(episode.trajectories) == [say("LONG", 0) + "<|im_end|>"]
    assert len(fleet.jobs[-1].samples[0].generated) > 0
    assert {*episode.trajectories[0].versions} == ({None, 1, 2} if fault == "push" else {None, 1})
    assert_rows_exact(episode.trajectories, fleet.marks)


@pytest.mark.parametrize(
    ("path", "beat"), [("responses", "response.in_progress"), ("messages", "ping")]
)
async def test_a_waiting_stream_has_events(tmp_path, monkeypatch, path, beat):
    monkeypatch.setattr(rollout, "HEARTBEAT_SECONDS", 0.01)
    async with talking(tmp_path, say) as (_, door):
        client, http = connect(door)
        body = {"input": "LONG", "messages": [{"role": "user", "content": "LONG"}], "max_tokens": 1}
        reply = await poster(http, (await client.episode()).key)(
            f"/v1/{path}", body | {"stream": True}
        )
    kinds = [each["type"] for each in events(reply)]
    assert kinds.count(beat) > 1
    assert kinds.count("response.created") + kinds.count("message_start") == 1


async def test_an_open_episode_keeps_its_version_and_a_closed_one_is_freed(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)
    quick = {"keep_versions": 1, "keep_idle_seconds": 0, "keep_episode_seconds": 0}
    async with talking(tmp_path, say, **quick) as (fleet, door):
        client, http = connect(door)

        def count(folder):
            return len(list((tmp_path / folder).iterdir()))

        await fleet.publish(1)
        episode = await client.episode(policy="p")
        fleet.restart_registry()
        for mark in (2, 3):
            await fleet.publish(mark)
        await until(lambda: count("weights") == 2)
        await two_turns(http, episode)
        assert {*(await client.get_episode(episode.id)).trajectories[0].versions} == {None, 1}
        await fleet.episodes.close(rollserve.core.calls.CloseEpisode(episode_id=episode.id))
        await until(lambda: (count("weights"), count("episodes/turns")) == (1, 0))
        assert await client.episodes() == []


async def test_with_full_weights_each_turn_takes_the_newest(tmp_path):
    async with talking(tmp_path, say, record=FULL, full_weights=True) as (fleet, door):
        client, http = connect(door)
        await fleet.publish(1)
        async with client.episode(policy="p") as episode:
            said = await chat(poster(http, episode.key), HELLO, False)
            await fleet.publish(2)
            await chat(poster(http, episode.key), [*HELLO, said, *HELLO], False)
    assert [turn.sample.versions[0].version for turn in episode.turns] == [1, 2]
    assert_rows_exact(episode.trajectories, fleet.marks)


async def test_its_key_opens_nothing_else_and_ends_with_it(tmp_path):
    keys = [{"name": name, "key": name * 8, "policies": ["p"]} for name in ("one", "other")]
    (path := tmp_path / "keys.yaml").write_text(json.dumps({"keys": keys}))
    settings = {"auth": True, "admin_key": "root", "keys_file": str(path)}
    async with talking(tmp_path / "store", say, **settings) as (fleet, door):
        _, http = connect(door)

        async def status(key, route="POST /v1/chat/completions", **body):
            headers = {"authorization": f"Bearer {key}"}
            given = body if "episodes" in route else {"messages": HELLO}
            return await http.request(*route.split(), json=given, headers=headers)

        async def opened(**fields):
            return (await status("one" * 8, "POST /v1/episodes", **fields)).json()

        await fleet.publish(1, "foreign")
        assert (await opened(policy="foreign"))["error"]["code"] == "forbidden"
        closed, deleted, revoked = [await opened() for _ in range(3)]
        own = f"/v1/episodes/{closed['episode_id']}"
        for route in (
            "POST /v1/rollouts",
            "POST /v1/completions",
            "POST /v1/episodes",
            f"GET {own}",
            "GET /admin/status",
            "POST /tokenize",
        ):
            assert (await status(closed["key"], route)).status_code == 403, route
        for route in (f"GET {own}", f"DELETE {own}", f"POST {own}/close"):
            assert (await status("other" * 8, route)).status_code == 404
        assert (await status("other" * 8, "GET /v1/episodes")).json() == {"episodes": []}
        assert closed["key"] not in "".join(
            e.read_text() for e in tmp_path.glob("store/episodes/*/*.json")
        )
        assert [(await status(e["key"])).status_code for e in (closed, deleted, revoked)] == [
            200
        ] * 3
        assert (await status(closed["key"][:-1] + "g")).status_code == 401
        assert (await status((await opened(seconds=1e-3))["key"])).status_code == 410
        await status("one" * 8, f"POST {own}/close")
        await status("root", f"DELETE /v1/episodes/{deleted['episode_id']}")
        assert [(await status(e["key"])).status_code for e in (closed, deleted)] == [410, 401]
        path.write_text(json.dumps({"keys": keys[1:]}))
        while not await door.service.auth.reload() and "one" in door.service.auth._by_name:
            pass
        assert (await status(revoked["key"])).status_code == 401


async def test_a_turn_that_ends_after_the_close_is_not_answered(tmp_path):
    async with talking(tmp_path, say) as (fleet, door):
        (client, _), (_, http) = connect(door), connect(fleet.add_ingress())
        episode = await client.episode()
        await fleet.call("PauseFleet")
        headers = {"authorization": f"Bearer {episode.key}"}
        late = asyncio.create_task(http.post("/responses", json={"input": "a"}, headers=headers))
        await until(lambda: fleet.registry._leases.samples)
        await episode.close()
        await fleet.call("ResumeFleet")
        assert (await late).status_code == 410
        assert (await client.get_episode(episode.id)).turns == []


async def test_a_cut_turn_is_closed_without_loss_and_a_forced_one_is_not_trained(tmp_path):
    async with talking(tmp_path, say) as (_, door):
        client, http = connect(door)
        async with client.episode(max_tokens=12) as episode:
            post = poster(http, episode.key)
            said = await chat(post, HELLO, False)
            body = {"messages": [*HELLO, said, *HELLO], "response_format": {"type": "json_object"}}
            await post(
                "/v1/chat/completions",
                body | {"tools": [{"type": "function", "function": dialects.TOOL}]},
            )
    (row,), tokenizer = episode.trajectories, qwen_tokenizer()
    assert [turn.trainable for turn in episode.turns] == [True, False]
    assert sum(row.loss_mask) == 12
    assert tokenizer.decode(episode.turns[1].token_ids).startswith("<|im_end|>\n<|im_start|>user")


@pytest.mark.parametrize("keep", [True, False])
async def test_the_trainer_chooses_whether_old_reasoning_stays(tmp_path, keep):
    extras = {"return_sampling_mask": True, "return_routed_experts": True}
    async with talking(tmp_path, say) as (fleet, door):
        client, http = connect(door)
        async with client.episode(keep_reasoning=keep, **extras) as episode:
            await two_turns(http, episode)
    texts = [qwen_tokenizer().decode(row.token_ids) for row in episode.trajectories]
    assert [text.count("Hm.") for text in texts] == ([2] if keep else [1, 1])
    assert len(episode.turns[1].token_ids) < 60, "the tools are stored once"
    assert_rows_exact(episode.trajectories, fleet.marks)
    batch = rollserve.pack([episode], return_tensors="pt")
    assert batch.sampling_mask.tolist() == batch.input_ids[batch.loss_mask == 1].tolist()
    assert batch.sampling_mask_sizes.equal(batch.loss_mask)
    routed = batch.attention_mask[:, 1:] == 1
    assert (
        batch.routed_experts[:, :-1, 0, 0][routed].tolist()
        == batch.input_ids[:, :-1][routed].tolist()
    )


async def test_an_episode_has_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "EPISODE_TURNS", 1)
    monkeypatch.setattr(limits, "OPEN_EPISODES", 1)
    async with talking(tmp_path, say) as (_, door):
        client, http = connect(door)
        async with client.episode() as episode:
            with pytest.raises(AssertionError, match="limit of 1 turns"):
                await two_turns(http, episode)
            with pytest.raises(rollserve.OverloadedError, match="1 episodes open"):
                await door.client(retry_seconds=0).episode()
        with pytest.raises(ZeroDivisionError):
            async with client.episode(metadata={"task": 1}):
                raise ZeroDivisionError
        assert [(e.aborted, e.metadata) for e in await client.episodes()] == [
            (False, {}),
            (True, {"task": 1}),
        ]


async def test_a_pool_keeps_groups_of_episodes_in_flight(tmp_path):
    async def play(episode, task):
        await two_turns(http, episode, first=task)
        return len(task)

    async with talking(tmp_path, say) as (fleet, door):
        client, http = connect(door)
        await fleet.publish(1)
        options = {"policy": "p", "n": 3, "in_flight": 2, "max_staleness": 0}
        async with rollserve.RolloutPool(client, ["a", "bb", "ccc"], play=play, **options) as pool:
            first = await pool.take(1, version=1)
            rest = await pool.take(2, version=await fleet.publish(2))
    batch = rollserve.pack(first + rest)
    assert batch.group_index.tolist() == [0] * 3 + [1] * 3 + [2] * 3
    assert sorted(batch.rewards.tolist()) == [1] * 3 + [2] * 3 + [3] * 3
    assert batch.versions.max(1).tolist() == [1] * 3 + [2] * 6
