"""Sends a file's rows to the fleet, and writes their results in order.

The run stays on one version. With full weights a push replaces that, and the run then stops.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.rollout import build_batch
from rollserve.core.policies import split_reference
from rollserve.core.results import ErrorInfo, Group
from rollserve.core.seeds import derive_seed
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    ForbiddenError,
    OverloadedError,
    RollserveError,
    UnavailableError,
)
from rollserve.evaluation.grader import Grader
from rollserve.evaluation.journal import Journal, Plan, fingerprint
from rollserve.evaluation.rows import Row, read_rows

Result = dict[str, Any]

_BATCH_SAMPLES = 32
# Finished batches wait for a slow one before them, up to this many times the running ones.
_BACKLOG = 8
# Long enough for a killed run to be resumed the next day.
_PIN_SECONDS = 3 * 24 * 3600.0
_HOLD_CALL_SECONDS = 5.0
# Any other error is the service's, and stops the run so that it can be resumed.
_OWN_FAULTS = ("bad_request", "context_length", "too_large", "internal", "aborted")
_TRIES = 3
_RESULT_FIELDS = {
    "line",
    "policy",
    "token_ids",
    "logprobs",
    "logprob",
    "greedy",
    *Group.model_fields,
} - {"index"}


@dataclass(frozen=True)
class Task:
    source: Path
    output: Path
    policy: str | None
    score: bool
    options: dict[str, Any]
    concurrency: int
    """Samples at once."""
    column: str | None = None
    chat: bool = False
    grader: Grader | None = None


@dataclass(frozen=True)
class Outcome:
    rows: int
    failed: int
    resumed: int
    policy: str | None


async def evaluate(
    client: AsyncClient, task: Task, report: Callable[[int, int, list[Result]], None]
) -> Outcome:
    """`report` gets the rows done, the rows in all, and the newest results."""
    build_batch([[0]], task.options)
    if not (total := sum(1 for _ in read_rows(task.source, task.column))):
        raise BadRequestError(f"{task.source} has no rows")
    with closing(Journal(task.output)) as journal:
        plan = await _plan(client, task, journal.earlier_plan())
        journal.begin(plan)
        resumed, pin_id = journal.rows, f"eval-{derive_seed(str(task.output.resolve()), plan)}"
        report(resumed, total, [])
        if plan.policy is not None and resumed < total:
            # Its running rollouts hold the version too.
            with suppress(ForbiddenError, OverloadedError, TimeoutError, UnavailableError):
                async with asyncio.timeout(_HOLD_CALL_SECONDS):
                    await client.pin(plan.policy, seconds=_PIN_SECONDS, pin_id=pin_id)
        rows = itertools.islice(enumerate(read_rows(task.source, task.column)), resumed, None)
        async with aclosing(_Batches(client, task, plan.policy).in_order(rows)) as batches:
            async for results in batches:
                journal.write(results)
                report(journal.rows, total, results)
        if plan.policy is not None:
            with suppress(RollserveError, TimeoutError):
                async with asyncio.timeout(_HOLD_CALL_SECONDS):
                    await client.unpin(pin_id)
        return Outcome(journal.rows, journal.failed, resumed, plan.policy)


async def _plan(client: AsyncClient, task: Task, earlier: Plan | None) -> Plan:
    options = task.options | {"policy": task.policy, "score": task.score}
    given = {"column": task.column, "chat": task.chat, "grader": task.grader and task.grader.name}
    options |= {name: value for name, value in given.items() if value}
    plan = Plan(input_sha256=fingerprint(task.source), options=options, policy=task.policy)
    if earlier is not None:
        for field, differs in (("input_sha256", "another input"), ("options", "other options")):
            if getattr(earlier, field) != getattr(plan, field):
                raise ConflictError(
                    f"{task.output} was begun with {differs}; remove it or choose another"
                )
        if earlier.policy is not None and "@" not in earlier.policy:
            earlier.policy = await _newest(
                client, earlier.policy
            )  # It was begun without a version.
        return earlier
    if task.policy is not None:
        plan.policy = await _newest(client, task.policy)
    return plan


async def _newest(client: AsyncClient, policy: str) -> str:
    """A rollout finds the version, since the sampling key may ask for one."""
    probe = await client.rollout([[0]], policy=policy, max_tokens=1)
    return f"{split_reference(policy)[0]}@{min(probe.metadata)}"


class _Batches:
    def __init__(self, client: AsyncClient, task: Task, policy: str | None) -> None:
        self._client = client
        self._score, self._chat, self._grader = task.score, task.chat, task.grader
        self._policy = policy
        self._options: dict[str, Any] = task.options | {"policy": policy}
        if task.score:
            self._options |= {"n": 1, "max_tokens": 0, "prompt_logprobs": 1, "detokenize": False}
            self._options["temperature"] = 1
        if task.grader is not None:
            self._options["detokenize"] = True
        n = self._options.get("n", 1)
        self._size = max(1, min(_BATCH_SAMPLES, task.concurrency) // n)
        running = max(1, task.concurrency // (self._size * n))
        self._turns = asyncio.Semaphore(running)
        self._backlog = running * _BACKLOG

    async def in_order(self, rows: Iterator[tuple[int, Row]]) -> AsyncGenerator[list[Result]]:
        begun: deque[asyncio.Task[list[Result]]] = deque()
        try:
            while batch := list(itertools.islice(rows, self._size)):
                begun.append(asyncio.create_task(self._run(batch)))
                if len(begun) >= self._backlog:
                    yield await begun.popleft()
            while begun:
                yield await begun.popleft()
        finally:
            for task in begun:
                task.cancel()
            await asyncio.gather(*begun, return_exceptions=True)

    async def _run(self, batch: list[tuple[int, Row]]) -> list[Result]:
        async with self._turns:
            groups = await self._draw(batch)
        pairs = zip(batch, groups, strict=True)
        return [await self._graded(row, self._result(row, group)) for (_, row), group in pairs]

    async def _graded(self, row: Row, result: Result) -> Result:
        """A row whose grader fails keeps its samples."""
        if self._grader is None or "error" in result:
            return result
        grades = await self._grader.grade([each["text"] for each in result["samples"]], row.record)
        if isinstance(grades, str):
            return result | {"error": ErrorInfo(code="grader", message=grades).wire()}
        for sample, reward in zip(result["samples"], grades, strict=True):
            sample["reward"] = reward
        return result

    async def _draw(self, batch: list[tuple[int, Row]]) -> list[Group]:
        options: Any = self._options
        if options.get("seed") is not None:
            options = options | {"seed": derive_seed(options["seed"], batch[0][0])}
        try:
            return await self._unaborted([self._prompt(row) for _, row in batch], options)
        except RollserveError as error:
            if error.code not in _OWN_FAULTS:
                raise
            if len(batch) == 1:
                return [Group(index=0, error=ErrorInfo.of(error))]
        # One row can spoil the whole request, so find which.
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [group for half in halves for group in await self._draw(half)]

    async def _unaborted(self, prompts: list[dict[str, Any]], options: Any) -> list[Group]:
        """A pause or an admin may abort a row, and what it has by then is no result."""
        groups: dict[int, Group] = {}
        left = list(range(len(prompts)))
        for _ in range(_TRIES):
            again = [prompts[place] | {"seed_index": place} for place in left]
            found = await self._client.rollout(again, **options)
            groups |= zip(left, found, strict=True)
            if not (left := [place for place in left if _abort_cause(groups[place])]):
                break
        for place in left:
            message = f"the row was aborted {_TRIES} times: {_abort_cause(groups[place])}"
            groups[place] = Group(index=0, error=ErrorInfo(code="aborted", message=message))
        return list(groups.values())

    def _prompt(self, row: Row) -> dict[str, Any]:
        if row.prompt is None:
            raise BadRequestError(row.problem)
        if self._score and not row.prompt.get("continuation"):
            raise BadRequestError("the row has no continuation to score")
        prompt = dict(row.prompt)
        if not self._score:
            prompt.pop("continuation", None)
        if self._chat and "text" in prompt:
            prompt["messages"] = [{"role": "user", "content": prompt.pop("text")}]
        return prompt

    def _result(self, row: Row, group: Group) -> Result:
        result: Result = {"line": row.line} | ({} if row.id is None else {"id": row.id})
        for name, value in row.others.items():
            result[f"input_{name}" if name in _RESULT_FIELDS else name] = value
        if group.error is not None:
            if group.error.code not in _OWN_FAULTS:
                raise group.error.exception()
            return result | {"error": group.error.wire()}
        result["policy"] = self._policy
        if not self._score:
            return result | group.model_dump(exclude={"index"}, exclude_none=True)
        start, tokens = group.continuation_start, group.prompt_token_ids
        if not start:
            problem = BadRequestError("the prompt is empty, so the first token has no logprob")
            return self._result(row, Group(index=0, error=ErrorInfo.of(problem)))
        logprobs = [value or 0.0 for value in (group.prompt_logprobs or [])[start:]]
        likeliest = [top.token_ids[0] for top in (group.prompt_top_logprobs or [])[start:]]
        return result | {
            "prompt_token_ids": tokens[:start],
            "token_ids": tokens[start:],
            "logprobs": logprobs,
            "logprob": sum(logprobs),
            "greedy": likeliest == tokens[start:],
        }


def _abort_cause(group: Group) -> str | None:
    aborted = (each for each in group.samples if each.finish_reason == "abort")
    return next((str(each.stop_reason) for each in aborted), None)
