"""`rollserve eval`."""

import asyncio
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from rollserve.cli.commands import DEFAULTS, Common, json_object
from rollserve.cli.output import Flag
from rollserve.client.asynchronous import AsyncClient
from rollserve.evaluation.run import Outcome, Result, Task, evaluate

_RETRY_SECONDS = 120.0


def run_eval(
    source: Path,
    output: Path,
    /,
    *,
    policy: str | None = None,
    column: str | None = None,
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
        strict: Exit with 1 if any row failed. Without it, only if all did.
        score: Give the logprobs of each row's continuation, and generate nothing.
        n: Samples for each prompt.
        max_tokens: The most tokens in a sample. Default: the room left in the context.
        temperature: 0 is greedy.
        seed: Makes the samples repeatable.
        sampling: Further sampling fields, as a JSON object.
        concurrency: The most samples in flight.
    """
    options = {"n": n, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    task = Task(
        source,
        output,
        policy,
        score,
        options | json_object(sampling, "--sampling"),
        concurrency,
        column,
    )
    errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=errors, disable=not errors.is_terminal) as bar:
        shown = bar.add_task("Evaluating", total=None)

        def report(done: int, total: int, results: list[Result]) -> None:
            bar.update(shown, completed=done, total=total)
            for result in results:
                if "error" in result:
                    errors.print(f"{source}:{result['line']}: {result['error']['message']}")

        async def run() -> Outcome:
            async with AsyncClient(common.url, retry_seconds=_RETRY_SECONDS) as client:
                return await evaluate(client, task, report)

        outcome = asyncio.run(run())
    summary = f"{output} has {outcome.rows} rows, from {outcome.policy or 'the base model'}"
    common.show(asdict(outcome), f"{summary}; {outcome.failed} of them failed")
    if outcome.failed == outcome.rows or (strict and outcome.failed):
        sys.exit(1)
