"""Evaluation files, as people save them."""

import asyncio
import json
import math
import tracemalloc
from collections import Counter
from contextlib import suppress
from datetime import date

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from rollserve.client.rollout import Groups
from rollserve.core.requests import Prompt
from rollserve.core.results import Group, Sample
from rollserve.core.schema import parse
from rollserve.errors import BadRequestError, ConflictError, ExpiredError
from rollserve.evaluation.rows import Row, read_rows
from rollserve.evaluation.run import Task, evaluate
from tests.support.in_process import cluster, until

CLEAN = [("a", {"text": "2+2, or; 3?"}), ("b", {"text": 'café "x"\nend'})]
CSV = 'id,prompt\na,"2+2, or; 3?"\nb,"café ""x""\nend"\n'
JSONL = "".join(
    json.dumps({"id": key, "prompt": each["text"]}, ensure_ascii=False) + "\n"
    for key, each in CLEAN
)


def read(tmp_path, name, data, column=None):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_rows(tmp_path / name, column))


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"\n \n{text}\n\n",
        lambda text: text.rstrip(),
        lambda text: text.replace(",p", ", p").replace(',"', ', "'),
        lambda text: text.replace("prompt", "Prompt").replace("id", "ID"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, change):
    data = change(CSV if name == "in.csv" else JSONL)
    for saved_as in (name, "in.txt"):
        assert [(row.id, row.prompt) for row in read(tmp_path, saved_as, data)] == CLEAN


@pytest.mark.parametrize("start", ["", "sep=D\n", "DD\n"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_common_delimiter_is_found(tmp_path, start, delimiter):
    text = f'{start}id D PromptDnote\naD"2+2, or; 3?"D\nDD\nbD"café ""x""\nend"Dz\n'
    rows = read(tmp_path, "in.csv", text.replace("D", delimiter))
    assert [(row.id, row.prompt) for row in rows] == CLEAN
    assert [row.line for row in rows] == [2 + bool(start), 4 + bool(start)]


@pytest.mark.parametrize(
    ("name", "bad", "named"),
    [
        ("in.csv", "x,2+2, or 3?", "quote a cell"),
        ("in.csv", "x,", "it has none"),
        ("in.jsonl", "{'prompt': 'a'}", "not valid JSON"),
        ("in.jsonl", '"a"', "not a JSON object"),
        ("in.jsonl", '{"prompt": "a", "messages": []}', "it has prompt and messages"),
    ],
)
def test_a_bad_row_is_named_by_line_and_the_rest_go_on(tmp_path, name, bad, named):
    good = b"y,fine\n" if name == "in.csv" else b'{"prompt": "fine"}\n'
    head = b"id,prompt\n" if name == "in.csv" else b"\n"
    first, second = read(
        tmp_path, name, head + (bad if isinstance(bad, bytes) else bad.encode()) + b"\n" + good
    )
    assert (first.line, named in first.problem, second.line, second.prompt) == (
        2,
        True,
        3,
        {"text": "fine"},
    )


@pytest.mark.parametrize(
    ("name", "data", "named"),
    [
        ("in.csv", "question,answer\na,b\n", "needs a header with one of prompt"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns named prompt"),
        ("in.csv", 'prompt\na\n"b"c\nd', "quote in line 3"),
        ("in.csv", '\nprompt\n"never closed\nb', "quote in line 3"),
        ("in.tsv", 'id\tprompt\n1\t"Hi\n2\tb\n3\ta 5"', "quote in line 2"),
        ("in.json", '[{"prompt": "a"}]', "one JSON array"),
        ("in.xlsx", b"PK\3\4\x14\0\6\0\xe1", "Save it as CSV"),
        ("in.csv", b"prompt\nun caf\xe9\n", "not valid UTF-8 after .*un caf"),
        ("in.csv", "prompt\na\ud800b".encode("utf-16", "surrogatepass"), "not valid UTF-16"),
        ("in.csv", "prompt\nab".encode("utf-16")[:-1], "not valid UTF-16"),
        ("in.parquet", b"PAR1 cut short", "cannot read"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_with_the_cause(tmp_path, name, data, named):
    with pytest.raises(BadRequestError, match=named):
        read(tmp_path, name, data)


@given(
    st.sampled_from(["in.csv", "in.jsonl"]), st.lists(st.sampled_from([*b'",;\n\r\0{}[]:\t a1']))
)
def test_any_bytes_give_rows_or_a_refusal(tmp_path_factory, name, noise):
    with suppress(BadRequestError):
        rows = read(tmp_path_factory.getbasetemp(), name, b"prompt,messages\n" + bytes(noise))
        assert all((row.prompt is None) != (row.problem is None) for row in rows)


def test_any_column_can_hold_the_prompts_and_the_others_are_kept(tmp_path):
    table = {"Question": ["2+2?"], "answer": ["4"], "reward": [math.nan]}
    parquet.write_table(pyarrow.table(table), tmp_path / "in.parquet")
    line = json.dumps({name: values[0] for name, values in table.items()})
    found = [
        *read_rows(tmp_path / "in.parquet", "question"),
        *read(tmp_path, "in.jsonl", line, "question"),
    ]
    assert found == [Row(1, None, {"text": "2+2?"}, None, {"answer": "4", "reward": None})] * 2
    (row,) = read(tmp_path, "in.csv", "Question;text\n2+2?;4", "question")
    assert (row.prompt, row.others) == ({"text": "2+2?"}, {"text": "4"})


def test_parquet_holds_chats_as_verl_writes_them(tmp_path):
    chat, reward = [{"role": "user", "content": "2+2?"}], {"ground_truth": "4"}
    table = {"prompt": [chat], "reward_model": [reward], "day": [date(2020, 1, 2)]}
    parquet.write_table(pyarrow.table(table), tmp_path / "in.parquet")
    (row,) = read_rows(tmp_path / "in.parquet")
    assert (row.prompt, row.others) == (
        {"messages": chat},
        {"reward_model": reward, "day": "2020-01-02"},
    )


def test_parquet_rows_with_different_tools_are_as_in_jsonl(tmp_path):
    def tool(name):
        parameters = {"type": "object", "properties": {name: {"type": "string"}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    rows = [
        {"messages": [{"role": "user", "content": "a"}], "tools": [tool(each)]} for each in "xy"
    ]
    rows[1]["messages"][0]["name"] = "someone"
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    assert [row.prompt for row in read_rows(tmp_path / "in.parquet")] == rows


async def test_a_push_of_full_weights_stops_a_run(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"token_ids": [5]}\n' * 40)
    task = Task(source, output := tmp_path / "out.jsonl", "p", False, {"max_tokens": 50}, 1)
    async with cluster(tmp_path / "store", full_weights=True) as (fleet, door):
        await fleet.publish(1)
        running = asyncio.create_task(evaluate(door.client(), task, lambda *_: None))
        await until(lambda: output.exists() and output.stat().st_size)
        await fleet.publish(2)
        with pytest.raises(ExpiredError, match="p@1"):
            await running
    assert {json.loads(line)["policy"] for line in output.read_text().splitlines()} == {"p@1"}


class Aborting:
    """Aborts a prompt as many times as its text says."""

    def __init__(self):
        self.tries = Counter()

    async def rollout(self, prompts, **_):
        self.tries.update(texts := [each["text"] for each in prompts])
        reasons = ("abort" if self.tries[text] <= int(text) else "stop" for text in texts)
        return Groups(Group(index=0, samples=[Sample(finish_reason=each)]) for each in reasons)


async def test_an_aborted_row_is_drawn_again_or_fails(tmp_path):
    (tmp_path / "in.csv").write_text("prompt,error\n0,a\n2,b\n3,c\n")
    task = Task(tmp_path / "in.csv", tmp_path / "out", None, False, {}, concurrency=32)
    outcome = await evaluate(client := Aborting(), task, lambda *_: None)
    *drawn, failed = map(json.loads, task.output.read_text().splitlines())
    assert [each["samples"][0]["finish_reason"] for each in drawn] == ["stop", "stop"]
    assert (failed["error"]["code"], failed["input_error"], outcome.failed) == ("aborted", "c", 1)
    assert client.tries == {"0": 1, "2": 3, "3": 3}


class Echo:
    async def rollout(self, prompts, **_):
        await asyncio.sleep(0)
        groups = Groups(Group(index=0, prompt_token_ids=[0] * 50) for _ in prompts)
        groups.metadata = {}
        return groups


def run(tmp_path, rows):
    (source := tmp_path / f"{rows}.jsonl").write_text('{"prompt": "a"}\n' * rows)
    task = Task(source, tmp_path / f"{rows}.out", None, False, {}, concurrency=32)
    return asyncio.run(evaluate(Echo(), task, lambda *_: None))


def test_memory_does_not_grow_with_the_file(tmp_path):
    peaks = []
    for rows in (1_000, 10_000, 10_000):  # The last one resumes.
        tracemalloc.start()
        assert run(tmp_path, rows).rows == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(peaks) < 1.5 * peaks[0]


def test_a_file_that_is_not_this_runs_output_is_left_alone(tmp_path):
    (tmp_path / "3.out").write_text("precious")
    with pytest.raises(ConflictError, match="cannot be resumed"):
        run(tmp_path, 3)
    assert (tmp_path / "3.out").read_text() == "precious"


@pytest.mark.parametrize("role", ["User", "user.", " user ", "\uff55ser"])
def test_a_role_that_is_spelled_another_way_is_refused(role):
    with pytest.raises(BadRequestError, match="as 'user'"):
        parse(Prompt, {"messages": [{"role": role, "content": "Hi"}]})
    assert parse(Prompt, {"messages": [{"role": "ipython", "content": "Hi"}]})
