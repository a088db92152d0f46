"""What an ingress counts."""

from prometheus_client import CollectorRegistry, Counter, Histogram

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
        # A series that appears with its first count shows no increase, and no alert fires.
        for outcome in ("finished", "internal", "overloaded", "unavailable"):
            self._rollouts.labels(outcome)
        for cause in ("lost", "restart", "update", "kept", "drained", "moved"):
            self._continuations.labels(cause)

    def note_ended(self, outcome: str, seconds: float) -> None:
        self._rollouts.labels(outcome).inc()
        if outcome == "finished":
            self._seconds.observe(seconds)

    def note_continued(self, cause: str) -> None:
        self._continuations.labels(cause).inc()

    def note_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)
