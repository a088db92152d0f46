import json
import subprocess

import pytest

from tests.support.models import CONTEXT, assert_matches, with_adapter
from tests.support.service import COMMAND, wait_for


@pytest.fixture
def command(service, tmp_path):
    return [COMMAND, "eval", tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--url", service.url]


def write(tmp_path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    (tmp_path / "in.jsonl").write_text("\n".join(lines))


def results(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]


@pytest.mark.long
def test_a_killed_run_resumes_on_its_version_and_reports_bad_rows(
    client, base, name, command, tmp_path
):
    client.push(name, model := with_adapter(base, seed=1))
    rows = [{"id": index, "prompt": [5 + index]} for index in range(60)]
    rows[3], rows[40], rows[41] = (
        "{oops",
        {"prompt": [5] * CONTEXT},
        {"messages": [{"content": "a"}]},
    )
    write(tmp_path, rows)
    command += ["--policy", name, "-n", "2", "--max-tokens", "3", "--concurrency", "4", "--json"]
    command += ["--no-strict"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: (tmp_path / "out.jsonl").exists() and len(results(tmp_path)) > 4)
        first.kill()
    early = results(tmp_path)
    with (tmp_path / "out.jsonl").open("a") as output:
        output.write('{"line": 99, "sam')
    for _ in range(4):
        client.push(name, with_adapter(base, seed=2))
    wait_for(lambda: [info.version for info in client.policy(name).versions] == [1, 3, 4, 5])

    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) | {"cut_by_length": None} == {
        "cut_by_length": None,
        "rows": 60,
        "failed": 3,
        "resumed": len(early),
        "policy": f"{name}@1",
    }
    assert "in.jsonl:41: the prompt has 1024 tokens" in done.stderr
    found = results(tmp_path)
    assert (found[: len(early)], [each["line"] for each in found]) == (early, list(range(1, 61)))
    for index, result in enumerate(found):
        assert ("error" in result) == (index in (3, 40, 41))
        for sample in result.get("samples", []):
            assert result["id"] == index
            assert_matches(model, [5 + index], sample["token_ids"], sample["logprobs"])
    assert not [pin for pin in client.pins() if pin.policy == name]
    changed = subprocess.run([*command, "--seed", "1"], capture_output=True, text=True)
    assert "was begun with other options" in changed.stderr


def test_continuations_are_scored(base, tokenizer, command, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [
        {"prompt": "The quick", "continuation": " brown fox"},
        {"prompt": [5], "continuation": [6, 7]},
    ]
    write(tmp_path, [*rows, {"messages": chat, "continuation": "dog"}, {"prompt": "no answer"}])
    subprocess.run([*command, "--score", "--no-strict"], check=True)
    *scored, failed = results(tmp_path)
    assert "no continuation" in failed["error"]["message"]
    assert [each["token_ids"] for each in scored] == [
        tokenizer.encode(" brown fox"),
        [6, 7],
        tokenizer.encode("dog"),
    ]
    for each in scored:
        assert_matches(base, each["prompt_token_ids"], each["token_ids"], each["logprobs"])
        assert each["logprob"] == sum(each["logprobs"])


def test_rows_that_a_pause_aborts_are_drawn_again(service, client, command, tmp_path):
    write(tmp_path, [{"question": [5] * 400, "answer": index} for index in range(8)])
    flags = ["--column", "question", "--strict", "--max-tokens", "200"]
    flags += ["--sampling", '{"ignore_eos": true}']
    service.wait_until_idle()
    with subprocess.Popen([*command, *flags]) as run, service.slowed():
        wait_for(lambda: any(each.running_samples for each in client.status().replicas))
        client.pause("abort")
        client.resume()
    found = [(each["answer"], len(each["samples"][0]["token_ids"])) for each in results(tmp_path)]
    assert (run.returncode, found) == (0, [(index, 200) for index in range(8)])


@pytest.mark.parametrize(
    ("rows", "flags"), [(["{oops"], ["--no-strict"]), (["{oops", {"prompt": "a"}], [])]
)
def test_failed_rows_can_fail_the_run(command, tmp_path, rows, flags):
    write(tmp_path, rows)
    assert subprocess.run([*command, "--max-tokens", "1", *flags]).returncode == 1
    assert len(results(tmp_path)) == len(rows)


GRADER = """
import signal

def check(text, row):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # As math_verify does.
    print("grading", text)
    return 1 / row["answer"]
"""


def test_a_run_is_graded_compared_and_reported(service, tokenizer, command, tmp_path):
    def run(*words):
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "rewards.py").write_text(GRADER)
    write(tmp_path, [{"prompt": "Hi", "answer": each} for each in (1, 0, 2)])
    flags = ["--chat", "--grader", "rewards:check", "-n", "2", "--pass-at", "2", "--json"]
    done = run(*command, *flags, "--max-tokens", "3", "--sampling", '{"ignore_eos": true}')
    assert "in.jsonl:2: the grader failed with ZeroDivisionError" in done.stderr
    ended = json.loads(done.stdout)
    assert (ended["mean"]["value"], ended["pass_at"]["2"]["value"]) == (0.75, 0.5)
    assert (done.returncode, ended["failed"], ended["cut_by_length"]) == (1, 1, 1)
    first, failed, _ = results(tmp_path)
    chat = [{"role": "user", "content": "Hi"}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert (first["prompt_token_ids"], len(failed["samples"])) == (asked, 2)
    assert min(first["timing"][stage] for stage in ("queued", "prefill", "decode")) > 0
    assert "Difference  0 " in run(COMMAND, "compare", "out.jsonl", "out.jsonl").stdout
    shown = run(COMMAND, "report", "out.jsonl", "--output", "out.html", "--url", service.url)
    assert (shown.stdout, shown.stderr) == ("out.html has 6 samples\n", "")
