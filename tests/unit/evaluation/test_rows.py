"""Evaluation files, as people save them."""

import asyncio
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.client.rollout import Groups
from rollserve.core.results import Group
from rollserve.errors import BadRequestError, ConflictError
from rollserve.evaluation.rows import read_rows
from rollserve.evaluation.run import Task, evaluate

CLEAN = [("a", {"text": "2+2, or; 3?"}), ("b", {"text": 'café "x"\nend'})]
CSV = 'id,prompt\na,"2+2, or; 3?"\nb,"café ""x""\nend"\n'
JSONL = "".join(
    json.dumps({"id": key, "prompt": each["text"]}, ensure_ascii=False) + "\n"
    for key, each in CLEAN
)


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_rows(tmp_path / name))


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
        ("in.csv", 'x,"a"b', "a quote is misplaced"),
        ("in.csv", "x,", "it has none"),
        ("in.csv", b"x,caf\xe9", "not UTF-8"),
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
        ("in.json", '[{"prompt": "a"}]', "one JSON array"),
        ("in.xlsx", b"PK\3\4", "spreadsheet"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_with_the_cause(tmp_path, name, data, named):
    with pytest.raises(BadRequestError, match=named):
        read(tmp_path, name, data)


@given(
    st.sampled_from(["in.csv", "in.jsonl"]), st.lists(st.sampled_from([*b'",;\n\r\0{}[]:\xff a1']))
)
def test_any_bytes_give_rows_or_a_refusal(tmp_path_factory, name, noise):
    rows = read(tmp_path_factory.getbasetemp(), name, b"prompt,messages\n" + bytes(noise))
    assert all((row.prompt is None) != (row.problem is None) for row in rows)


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
