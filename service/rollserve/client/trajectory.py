"""Tokens as a trainer wants them."""

from dataclasses import dataclass, field

from rollserve.core.results import Sample


@dataclass
class Trajectory:
    """A whole conversation as one sequence. The lists have one entry for each token."""

    token_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    """1 where the model generated the token."""
    logprobs: list[float] = field(default_factory=list)
    """0.0 where it did not."""
    versions: list[int | None] = field(default_factory=list)
    """None where it did not."""
    aborted: bool = False
    """Its last sample was cut off, by a pause, a deadline or an abort."""

    def _add(self, given: list[int], sample: Sample) -> None:
        versions = [span.version for span in sample.versions for _ in range(span.start, span.end)]
        self.aborted = sample.finish_reason == "abort"
        self.token_ids += given + sample.token_ids
        self.loss_mask += [0] * len(given) + [1] * len(sample.token_ids)
        self.logprobs += [0.0] * len(given) + sample.logprobs
        self.versions += [None] * len(given) + versions
