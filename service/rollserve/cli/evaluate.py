"""`rollserve eval`."""

import asyncio
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rollserve.cli.commands import DEFAULTS, Common, json_object
from rollserve.cli.output import Flag
from rollserve.client.asynchronous import AsyncClient
from rollserve.errors import BadRequestError
from rollserve.evaluation.grader import Grader
from rollserve.evaluation.run import Outcome, Result, Task, evaluate
from rollserve.evaluation.summary import Summary, summarize

_RETRY_SECONDS = 120.0


def run_eval(
    source: Path,
    output: Path,
    /,
    *,
    policy: str | None = None,
    column: str | None = None,
    chat: Flag = False,
    grader: str | None = None,
    pass_at: str = "",
    score: Flag = False,
    strict: bool = True,
    n: Annotated[int, Parameter(name=["--n", "-n"])] = 1,
    max_tokens: int | None = None,
    temperature: float = 1.0,
    seed: int | None = None,
    sampling: str = "{}",
    concurrency: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 2048,
    common: Common = DEFAULTS,
) -> None:
    """Generate samples for a file of prompts, or score continuations. Run it again to resume.

    Args:
        source: JSONL, CSV or Parquet. Columns other than the prompt go into the output.
        output: JSONL, with one result for each row, in order.
        policy: NAME or NAME@VERSION. The whole run uses one version. Default: the base model.
        column: The prompts' column. Default: prompt, text, messages or token_ids.
        chat: Send each text as a user's message, through the chat template.
        grader: MODULE:FUNCTION. It gets a sample's text and its row, and gives the reward.
        pass_at: The k of pass@k, such as 1,8. A sample passes with a reward of 1 or more.
        strict: Exit with 1 if any row failed. Without it, only if all did.
        score: Give the logprobs of each row's continuation, and generate nothing.
        n: Samples for each prompt.
        max_tokens: The most tokens in a sample. Default: the room left in the context.
        temperature: 0 is greedy.
        seed: Makes the samples repeatable.
        sampling: Further sampling fields, as a JSON object.
        concurrency: The most samples in flight.
    """
    options: Any = {"n": n, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    options |= json_object(sampling, "--sampling")
    if (score and grader) or (pass_at and not grader):
        raise BadRequestError("--pass-at needs --grader, and that does not go with --score")
    ks = _read_ks(pass_at, options["n"])
    errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=errors, disable=not errors.is_terminal)
    with redirect_stdout(sys.stderr), bar:  # What a grader prints must not spoil --json.
        grading = Grader(grader) if grader else None
        task = Task(source, output, policy, score, options, concurrency, column, chat, grading)
        shown = bar.add_task("Evaluating", total=None)

        def report(done: int, total: int, results: list[Result]) -> None:
            bar.update(shown, completed=done, total=total)
            for result in results:
                if "error" in result:
                    errors.print(f"{source}:{result['line']}: {result['error']['message']}")

        async def run() -> Outcome:
            async with AsyncClient(common.url, retry_seconds=_RETRY_SECONDS) as client:
                return await evaluate(client, task, report)

        outcome = grading.serve(run()) if grading else asyncio.run(run())
    found = Summary() if score else summarize(output, ks)
    common.show(asdict(outcome) | found.wire(), _describe(output, outcome, found))
    if outcome.failed == outcome.rows or (strict and outcome.failed):
        sys.exit(1)


def _read_ks(text: str, n: Any) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() and isinstance(n, int) and 0 < int(word) <= n for word in words):
        raise BadRequestError(f"--pass-at takes numbers from 1 to -n, which is {n}")
    return sorted({*map(int, words)})


def _describe(output: Path, outcome: Outcome, found: Summary) -> str:
    source = outcome.policy or "the base model"
    lines = [f"{output} has {outcome.rows} rows, from {source}; {outcome.failed} of them failed"]
    if found.mean is not None:
        lines.append(f"{'Mean reward':<15}{found.mean}")
    lines += (f"{f'pass@{k}':<15}{each}" for k, each in (found.pass_at or {}).items())
    if found.cut_by_length is not None:
        lines.append(f"{'Cut by length':<15}{found.cut_by_length:.1%} of samples")
    return "\n".join(lines)
