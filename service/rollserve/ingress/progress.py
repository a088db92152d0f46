"""A group's tokens so far, kept by the ingress so that any replica can go on from them."""

from array import array
from dataclasses import dataclass, field

from rollserve.core.jobs import Chunk, GroupJob, SampleJob, Terms, Top
from rollserve.core.requests import Sampling
from rollserve.core.results import FinishReason, Group, Sample, TopLogprobs, VersionSpan
from rollserve.core.seeds import derive_seed
from rollserve.ingress.routing import Load


@dataclass
class _Draft:
    """Packed, a token takes 8 bytes instead of 70. An engine's logprobs are float32 anyway."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    top: list[Top] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


class GroupProgress:
    def __init__(
        self, index: int, prompt: list[int], n: int, sampling: Sampling, max_tokens: int
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.continuation_start: int | None = None
        self.sampling = sampling
        self._max_tokens = max_tokens
        self._drafts = [_Draft() for _ in range(n)]
        self._prompt_scores: tuple[list[float], list[Top]] | None = None

    @property
    def finished(self) -> bool:
        return all(draft.finish_reason for draft in self._drafts)

    @property
    def load(self) -> Load:
        drawn = [len(draft.token_ids) for draft in self._drafts if draft.finish_reason is None]
        return Load(len(drawn), len(drawn) * self._max_tokens - sum(drawn))

    @property
    def must_restart(self) -> bool:
        """Whether the next job throws tokens away."""
        begun = (draft.token_ids for draft in self._drafts if draft.finish_reason is None)
        return not self.sampling.can_continue and any(begun)

    def next_job(self, terms: Terms) -> GroupJob:
        """The work that is left. Samples that cannot continue are started again."""
        if self.must_restart:
            self._drafts = [draft if draft.finish_reason else _Draft() for draft in self._drafts]
        unscored = self.sampling.prompt_logprobs is not None and self._prompt_scores is None
        samples = [
            SampleJob(
                index=index,
                drawn=list(draft.token_ids),
                seed=self._seed(index, draft),
                score_prompt=unscored and index == 0,
            )
            for index, draft in enumerate(self._drafts)
            if draft.finish_reason is None
        ]
        return GroupJob(terms, self.prompt, self.sampling, self._max_tokens, samples)

    def add(self, chunk: Chunk, version: int) -> None:
        draft = self._drafts[chunk.index]
        start = len(draft.token_ids)
        draft.token_ids.fromlist(chunk.token_ids)
        draft.logprobs.fromlist(chunk.logprobs)
        draft.top += chunk.top
        draft.finish_reason, draft.stop_reason = chunk.finish_reason, chunk.stop_reason
        if draft.versions and draft.versions[-1].version == version:
            draft.versions[-1].end = len(draft.token_ids)
        elif chunk.token_ids:
            draft.versions.append(
                VersionSpan(version=version, start=start, end=len(draft.token_ids))
            )
        if chunk.prompt_scores is not None:
            self._prompt_scores = chunk.prompt_scores

    def abort(self, cause: str) -> None:
        """Ends the samples that have not finished."""
        for draft in self._drafts:
            if draft.finish_reason is None:
                draft.finish_reason, draft.stop_reason = "abort", cause

    def result(self) -> Group:
        group = Group(
            index=self.index,
            prompt_token_ids=self.prompt,
            continuation_start=self.continuation_start,
        )
        group.samples = [
            Sample(
                token_ids=draft.token_ids.tolist(),
                logprobs=draft.logprobs.tolist(),
                versions=draft.versions,
                finish_reason=draft.finish_reason or "abort",
                stop_reason=draft.stop_reason,
                top_logprobs=_tops(draft.top) if self.sampling.logprobs else None,
            )
            for draft in self._drafts
        ]
        if self._prompt_scores is not None:
            logprobs, top = self._prompt_scores
            group.prompt_logprobs = [None, *logprobs]
            if self.sampling.prompt_logprobs:
                group.prompt_top_logprobs = _tops([([], []), *top])
        return group

    def _seed(self, index: int, draft: _Draft) -> int | None:
        if self.sampling.seed is None:
            return None
        return derive_seed(self.sampling.seed, self.index, index, draft.token_ids.tolist())


def _tops(positions: list[Top]) -> list[TopLogprobs]:
    return [TopLogprobs(token_ids=ids, logprobs=logprobs) for ids, logprobs in positions]
