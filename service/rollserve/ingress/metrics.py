"""What an ingress counts."""

import collections
import time
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from rollserve.core.results import FinishReason
from rollserve.ingress.progress import GroupProgress

Owner = tuple[str, str]
"""A policy, which is empty for the base model, and a key's name."""

# Every report to the registry holds every series.
_OWNERS = 64
_OTHERS = ("(other)", "(other)")
_IDLE_SECONDS = 900
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class RolloutMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._rollouts = Counter(
            "rollserve_rollouts", "Ended rollouts, by outcome.", ["outcome"], registry=registry
        )
        self._continuations = Counter(
            "rollserve_continuations", "Groups sent out again.", ["cause"], registry=registry
        )
        self._seconds = Histogram(
            "rollserve_rollout_seconds", "A rollout's time.", buckets=_SECONDS, registry=registry
        )
        self._first_token = Histogram(
            "rollserve_first_token_seconds",
            "From a rollout's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._active_at: dict[Owner, float] = {}
        """The least recent first."""
        by_owner: dict[str, Any] = {"labelnames": ["policy", "caller"], "registry": registry}
        self._prompt_tokens = Counter("rollserve_prompt_tokens", "Tokens of prompts.", **by_owner)
        self._lengths = Histogram(
            "rollserve_sample_tokens",
            "A sample's length.",
            buckets=[4**n for n in range(2, 9)],
            **by_owner,
        )
        self._waits = Histogram(
            "rollserve_wait_seconds",
            "A group's wait for a replica.",
            buckets=(0.1, 1, 10, 60, 600),
            **by_owner,
        )
        self._samples = Counter(
            "rollserve_samples",
            "Ended samples.",
            ["policy", "caller", "finish_reason"],
            registry=registry,
        )
        # A series that appears with its first count shows no increase, and no alert fires.
        for outcome in ("finished", "internal", "overloaded", "unavailable"):
            self._rollouts.labels(outcome)
        for cause in ("lost", "restart", "update", "kept", "drained", "moved", "balanced"):
            self._continuations.labels(cause)

    def note_ended(self, outcome: str, seconds: float) -> None:
        self._rollouts.labels(outcome).inc()
        if outcome == "finished":
            self._seconds.observe(seconds)

    def note_continued(self, cause: str) -> None:
        self._continuations.labels(cause).inc()

    def note_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def note_waited(self, owner: Owner, seconds: float) -> None:
        self._waits.labels(*self._labels(owner)).observe(seconds)

    def note_group(self, owner: Owner, group: GroupProgress) -> None:
        self._prompt_tokens.labels(*(labels := self._labels(owner))).inc(len(group.prompt))
        lengths = self._lengths.labels(*labels)
        for sample in group.samples:
            lengths.observe(len(sample.columns))
        for reason, count in collections.Counter(
            each.finish.reason for each in group.samples if each.finish
        ).items():
            self._samples.labels(*labels, reason).inc(count)

    def _labels(self, owner: Owner) -> Owner:
        now = time.monotonic()
        if self._active_at.pop(owner, None) is None and len(self._active_at) >= _OWNERS:
            idlest, active_at = next(iter(self._active_at.items()))
            if now - active_at < _IDLE_SECONDS:
                return _OTHERS
            del self._active_at[idlest]
            for metric in (self._prompt_tokens, self._lengths, self._waits):
                metric.remove(*idlest)
            for reason in get_args(FinishReason):
                self._samples.remove(*idlest, reason)
        self._active_at[owner] = now
        return owner
