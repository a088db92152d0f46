"""What a report holds. tests/clients opens one in a browser."""

import base64
import io
import json
import re
import zlib
from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models

from rollserve.evaluation.report import Item, _token_texts, write_report
from rollserve.evaluation.results import SavedGroup
from tests.support.talking import connect, qwen_tokenizer, talking

HOSTILE = "</script><script>alert(1)</script><!-- data -->"


def written(items, title="run"):
    """The page, its table, and each item's tokens."""
    decode = partial(qwen_tokenizer().backend_tokenizer.decode, skip_special_tokens=False)
    write_report(file := io.StringIO(), title, items, decode)
    page = file.getvalue()
    packed = re.findall(r'id="tokens-\d+">(.*?)</script>', page)
    bodies = [json.loads(zlib.decompress(base64.b64decode(each))) for each in packed]
    return page, json.loads(re.search(r'id="data">(.*?)</script>', page)[1]), bodies


def test_text_stays_text():
    ids = qwen_tokenizer().encode(text := f"{HOSTILE} 漢字 🙂")
    spans = [{"version": 2, "start": 0, "end": len(ids)}]
    sample = {"token_ids": ids, "logprobs": [-1] * len(ids), "versions": spans}
    samples, error = [sample | {"finish_reason": "stop"}], {"code": "grader", "message": HOSTILE}
    group = SavedGroup(line=1, id=HOSTILE, prompt_token_ids=ids, samples=samples, error=error)
    page, table, (body,) = written([Item.of_group(group)], HOSTILE)
    assert "<script>alert" not in page
    assert not re.search(r"\b(src|href)=|https?:", page)
    assert table["title"] == table["items"][0]["name"] == table["items"][0]["error"] == HOSTILE
    assert body["prompt"] == "".join(texts := body["samples"][0]["texts"]) == text
    assert len(texts) == len(ids)


def test_a_token_keeps_the_space_that_a_decoder_drops():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "b": 1, "▁": 2}, "b"))
    tokenizer.decoder = decoders.Metaspace()
    assert list(_token_texts(tokenizer.decode)([0, 1, 2, 0])) == [" a", "b", " ", " a"]


async def test_an_episode_shows_its_branches_and_the_time_between_turns(tmp_path):
    async with talking(tmp_path, lambda _, n: f"Hm.\n</think>\n\nNumber {n}.") as (_, door):
        client, http = connect(door)
        async with client.episode(group="task") as episode:
            http.headers["Authorization"] = f"Bearer {episode.key}"

            async def ask(*messages):
                reply = await http.post("/v1/chat/completions", json={"messages": messages})
                return reply.json()["choices"][0]["message"]

            said = await ask(first := {"role": "user", "content": "Go"})
            for word in ("Left", "Right"):
                await ask(first, said, {"role": "user", "content": word})
            episode.reward = 0.5
    _, table, (body,) = written([Item.of_episode(episode)])
    (item,) = table["items"]
    assert [(each["reward"], each["finish"]) for each in item["samples"]] == [(0.5, "stop")] * 2
    left, right = ("".join(each["texts"]) for each in body["samples"])
    assert re.search("Number 0.*Left.*Number 1", left, re.DOTALL)
    assert re.search("Number 0.*Right.*Number 2", right, re.DOTALL)
    root, *later = item["timings"]
    end = sum(root[each] for each in ("started_at", "queued", "loading", "prefill", "decode"))
    for turn in later:
        assert turn["tool"] == pytest.approx(turn["started_at"] - end, abs=1e-4)
        assert turn["tool"] > 0
