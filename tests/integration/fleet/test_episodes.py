"""Episodes on real vLLM, with the official clients."""

import json
import subprocess

import anthropic
import httpx
import openai
import pytest

import rollserve
from tests.support.models import assert_row_exact, with_adapter
from tests.support.service import COMMAND

OPTIONS = {"max_tokens": 6, "ignore_eos": True}


def by_chat(episode, messages):
    http = httpx.Client(trust_env=False)
    with openai.OpenAI(base_url=episode.url, api_key=episode.key, http_client=http) as api:
        chunks = api.chat.completions.create(model="a", messages=messages, top_p=0.1, stream=True)
        return "".join(each.choices[0].delta.content or "" for each in chunks)


def by_responses(episode, messages):
    url, http = episode.env["OPENAI_BASE_URL"], httpx.Client(trust_env=False)
    with openai.OpenAI(base_url=url, api_key=episode.key, http_client=http) as api:
        return api.responses.create(model="a", input=messages, temperature=0).output_text


def by_messages(episode, messages):
    with anthropic.Anthropic(base_url=episode.url, api_key=episode.key) as api:
        return api.messages.create(model="a", messages=messages, max_tokens=999).content[0].text


@pytest.mark.parametrize(("on_update", "versions"), [("finish", [1, 1, 1]), ("switch", [1, 2, 3])])
def test_three_dialects_make_one_exact_row_across_pushes(
    each_client, base, name, on_update, versions
):
    models, messages = {1: with_adapter(base, 1)}, []
    each_client.push(name, models[1])
    with each_client.episode(policy=name, on_update=on_update, group="g", **OPTIONS) as episode:
        for turn, ask in enumerate([by_chat, by_responses, by_messages], 2):
            messages.append({"role": "user", "content": "The quick brown fox"})
            messages.append({"role": "assistant", "content": ask(episode, messages)})
            models[turn] = with_adapter(base, turn)
            each_client.push(name, models[turn])
        episode.reward = 1
    (row,) = each_client.get_episode(episode.id).trajectories
    assert [row] == episode.trajectories
    assert [each for each in row.versions if each] == [e for e in versions for _ in range(6)]
    assert_row_exact(models, row)
    assert [(e.episode_id, e.reward, e.group) for e in each_client.episodes(name)] == [
        (episode.id, 1, "g")
    ]
    with pytest.raises(openai.APIStatusError, match="closed"):
        by_chat(episode, messages)
    assert [each_client.delete_episode(episode.id) for _ in range(2)] == [True, False]


def test_the_cli_lists_them_and_the_agent_inherits_no_key(service, client, monkeypatch):
    episode, command = client.episode(group="listed"), [COMMAND, "episodes", "--url", service.url]
    assert "listed" in subprocess.check_output(command, text=True)
    found = json.loads(subprocess.check_output([*command, "--json"]))["episodes"]
    assert episode.id in [each["episode_id"] for each in found]
    monkeypatch.setenv("ROLLSERVE_ADMIN_KEY", "secret")
    assert episode.env["ROLLSERVE_ADMIN_KEY"] == ""
    with pytest.raises(rollserve.BadRequestError, match="still open"):
        rollserve.pack([episode])
