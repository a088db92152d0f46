"""A group's tokens so far, kept by the ingress so that any replica can go on from them."""

import time
from array import array
from dataclasses import dataclass, field
from typing import Any

from rollserve.core.columns import Columns
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob, Spent, Terms
from rollserve.core.requests import Sampling
from rollserve.core.results import VersionSpan
from rollserve.core.seeds import derive_seed
from rollserve.errors import RollserveError
from rollserve.ingress.routing import Load


@dataclass(slots=True)
class SampleProgress:
    columns: Columns = field(default_factory=Columns)
    versions: list[VersionSpan] = field(default_factory=list)
    finish: Finish | None = None
    prompt_experts: "array[int] | None" = None
    text: str | None = None
    message: dict[str, Any] | None = None


@dataclass(eq=False, slots=True)
class GroupProgress:
    """Once its samples have finished, or it has an `error`, it is the group's result."""

    index: int
    n: int
    sampling: Sampling
    seed_index: int
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    id: str | int | None = None
    prompt: ModelInput = field(default_factory=ModelInput)
    max_tokens: int = 0
    cached_tokens: int = 0
    routing_shape: tuple[int, int] | None = None
    continuation_start: int | None = None
    samples: list[SampleProgress] = field(default_factory=list)
    """Empty until it is first sent, so that a waiting group costs only its prompt."""
    prompt_scores: Columns | None = None
    error: RollserveError | None = None
    replica: str | None = None
    attempts: tuple[Spent, ...] = ()
    """As the replica of each of its jobs has last reported."""
    started_at: float = 0.0
    seconds: float = 0.0
    """These two are set as it ends."""

    @property
    def load(self) -> Load:
        if not self.samples:
            return Load(self.n, self.n * self.max_tokens)
        lengths = [len(sample.columns) for sample in self.samples if sample.finish is None]
        return Load(len(lengths), len(lengths) * self.max_tokens - sum(lengths))

    @property
    def nbytes(self) -> int:
        scores = self.prompt_scores.nbytes if self.prompt_scores else 0
        experts = sum(2 * len(sample.prompt_experts or ()) for sample in self.samples)
        return scores + experts + sum(sample.columns.nbytes for sample in self.samples)

    @property
    def must_restart(self) -> bool:
        """Whether the next job throws tokens away."""
        begun = (sample.columns for sample in self.samples if sample.finish is None)
        return not self.sampling.can_continue and any(begun)

    def next_job(self, terms: Terms) -> GroupJob:
        """The work that is left. Samples that cannot continue are started again."""
        if not self.samples:
            self.samples = [SampleProgress() for _ in range(self.n)]
        elif self.must_restart:
            self.samples = [each if each.finish else SampleProgress() for each in self.samples]
        unscored = self.sampling.prompt_logprobs is not None and self.prompt_scores is None
        jobs = [
            SampleJob(index, sample.columns.token_ids[:], self._seed(index), unscored and not index)
            for index, sample in enumerate(self.samples)
            if sample.finish is None
        ]
        self.attempts += (Spent(),)
        return GroupJob(
            terms, self.prompt, self.sampling, self.max_tokens, jobs, self.chat_template_kwargs
        )

    def add(self, chunk: Chunk, version: int) -> None:
        sample = self.samples[chunk.index]
        start = len(sample.columns)
        if not (start or chunk.index):
            self.cached_tokens = chunk.cached_tokens
        if not start:
            sample.prompt_experts = chunk.prompt_experts
        sample.columns.extend(chunk.columns)
        if sample.versions and sample.versions[-1].version == version:
            sample.versions[-1].end = len(sample.columns)
        elif chunk.columns:
            span = VersionSpan(version=version, start=start, end=len(sample.columns))
            sample.versions.append(span)
        if isinstance(chunk.ending, Finish):
            sample.finish = chunk.ending
        if chunk.prompt_scores is not None:
            self.prompt_scores = chunk.prompt_scores

    def note_spent(self, replica: str, spent: Spent) -> None:
        self.replica, self.attempts = replica, (*self.attempts[:-1], spent)

    def stop_clock(self, received_at: float) -> None:
        self.seconds = time.monotonic() - received_at
        self.started_at = time.time() - self.seconds

    def timing(self) -> dict[str, Any]:
        """In the shape of `Timing`."""
        loading, prefill, decode, preemptions = map(sum, zip(Spent(), *self.attempts, strict=True))
        return {
            "started_at": self.started_at,
            "queued": max(0.0, self.seconds - loading - prefill - decode),
            "loading": loading,
            "prefill": prefill,
            "decode": decode,
            "cached_tokens": self.cached_tokens,
            "preemptions": preemptions,
        } | ({"replica": self.replica} if self.replica else {})

    def abort(self, cause: str) -> None:
        """Ends the samples that have not finished."""
        self.samples = self.samples or [SampleProgress()] * self.n
        for sample in self.samples:
            sample.finish = sample.finish or Finish("abort", cause)

    def _seed(self, index: int) -> int | None:
        if self.sampling.seed is None:
            return None
        return derive_seed(self.sampling.seed, self.seed_index, index)
