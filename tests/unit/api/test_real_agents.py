"""Requests in the shapes that real agents and the official clients send, in an episode or not."""

from contextlib import asynccontextmanager

import pytest

from tests.support.dialects import DIALECTS, SCHEMA, TOOL, events, poster
from tests.support.talking import call_text, connect, talking

pytestmark = pytest.mark.parametrize("in_episode", [False, True])


@asynccontextmanager
async def asking(tmp_path, in_episode, said="Done."):
    """Gives a function to post with, the prompts that the engine gets, and the episode."""
    prompts = []

    def say(prompt, _):
        prompts.append(prompt)
        return f"Hm.\n</think>\n\n{said}" if prompt.endswith("<think>\n") else said

    async with talking(tmp_path, say) as (_, door):
        client, http = connect(door)
        async with client.episode() as episode:
            post = poster(http, episode.key if in_episode else "")
            yield lambda path, body: post(path, body | {"model": "tiny"}), prompts, episode


@pytest.mark.parametrize("name", ["team__look", "patch"])
async def test_codex(tmp_path, in_episode, name):
    tools = [
        {"type": "namespace", "name": "team", "tools": [{"type": "function"} | TOOL]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar"}},
        {"type": "web_search", "external_web_access": False},
    ]
    items = [
        {"role": role, "content": text}
        for role, text in (("developer", "FIRST"), ("developer", "SECOND"), ("user", "TASK"))
    ]
    items.insert(0, {"type": "additional_tools", "role": "developer", "tools": tools[:1]})
    body = {
        "instructions": "RULES",
        "input": items,
        "tools": tools[1:],
        "stream": True,
        "store": False,
    }
    body |= {"client_metadata": {"a": "b"}, "truncation": "auto", "text": {"verbosity": "low"}}
    arguments = {"input": "*** Begin\nPatch"} if name == "patch" else {"n": 1}
    async with asking(tmp_path, in_episode, call_text(name, **arguments)) as (
        post,
        prompts,
        episode,
    ):
        response = events(await post("/v1/responses", body))[-1]["response"]
        call = response["output"][-1]
        result = {"type": call["type"] + "_output", "call_id": call["call_id"], "output": "RESULT"}
        items += [*response["output"], result, {"role": "developer", "content": "LATE"}]
        await post("/v1/responses", body)
    assert response["ignored_tools"] == ["web_search"]
    wanted = (
        {"type": "custom_tool_call"} | arguments
        if name == "patch"
        else {"name": "look", "namespace": "team"}
    )
    assert call | wanted == call
    assert "RULES\n\nFIRST\n\nSECOND<|im_end|>" in prompts[0]
    assert "web_search" not in prompts[0]
    assert f"<function={name}>" in prompts[1].partition("TASK")[2]
    assert "RESULT\n</tool_response><|im_end|>\n<|im_start|>user\nLATE" in prompts[1]
    assert len(episode.trajectories) == in_episode


async def test_claude_code(tmp_path, in_episode):
    tools = [{"name": "look", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "w"}]
    messages = [{"role": "user", "content": "TASK"}, {"role": "system", "content": "REMINDER"}]
    body = {"messages": messages, "tools": tools, "max_tokens": 32_000, "speed": "fast"}
    body |= {
        "context_management": {"edits": []},
        "inference_geo": "us",
        "thinking": {"type": "adaptive"},
    }
    async with asking(tmp_path, in_episode) as (post, prompts, episode):
        for turn in range(2):
            texts = f"x-anthropic-billing-header: cch={turn};", "RULES"
            system = [{"type": "text", "text": text} for text in texts]
            reply = (await post("/v1/messages?beta=true", body | {"system": system})).json()
            messages += [{"role": "assistant", "content": reply["content"]}, messages[0]]
    assert reply["ignored_tools"] == ["web_search_20250305"]
    assert prompts[1].startswith(prompts[0].removesuffix("<think>\n"))
    assert ("billing" in prompts[0], "REMINDER" in prompts[0]) == (False, True)
    assert len(episode.trajectories) == in_episode


async def test_openais_client(tmp_path, in_episode):
    body = {
        "messages": [{"role": "developer", "content": "RULES"}, {"role": "user", "content": "a"}]
    }
    body |= {"verbosity": "low", "prompt_cache_retention": "24h", "prompt_cache_options": {}}
    body |= {"prediction": {"type": "content", "content": "b"}}
    async with asking(tmp_path, in_episode) as (post, prompts, _):
        await post("/v1/chat/completions", body | ({"of_next_year": 1} if in_episode else {}))
    assert prompts[0].startswith("<|im_start|>system\nRULES<|im_end|>")


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_template_that_has_closed_the_reasoning_streams_content(
    tmp_path, in_episode, dialect
):
    async with asking(tmp_path, in_episode) as (post, _, _):
        quick = {
            "chat_template_kwargs": {"enable_thinking": False},
            "temperature": 1,
            "max_output_tokens": 99,
        }

        def without_thinking(path, body):
            return post(
                path, body | {name: quick[name] for name in quick if name in body or "chat" in name}
            )

        said = await dialect(without_thinking, [{"role": "user", "content": "a"}], True)
    assert (said["reasoning"], said["content"]) == ("", "Done.")
