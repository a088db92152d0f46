"""An episode: all that an agent asked under one key, as a tree of turns."""

from typing import Any

from rollserve.core.results import Sample, Timing
from rollserve.core.schema import Output

KEY_PREFIX = "rollserve-episode-"
"""An episode's key is this, its id, a hyphen and a secret."""


class EpisodeInfo(Output):
    episode_id: str
    caller: str
    """The name of the key that opened it."""
    policy: str | None = None
    version: int | None = None
    """The one that it stays on. Absent if it follows pushes."""
    group: str | None = None
    metadata: dict[str, Any] = {}
    opened_at: float
    expires_at: float
    closed_at: float | None = None
    reward: float | None = None
    aborted: bool = False
    """It expired, or was closed as unfinished."""


class OpenedEpisode(EpisodeInfo):
    key: str
    """For the agent. The service keeps only its hash."""
    port: int
    """The REST port, for a caller that came over gRPC."""


class Turn(Output):
    """Its prompt is the first `kept` ids of its parent's prompt and sample, then `token_ids`."""

    number: int
    parent: int | None = None
    kept: int = 0
    continues: bool = False
    """It goes on from the whole of its parent, so the two are one row for a trainer."""
    token_ids: list[int] = []
    images: list[str] = []
    """The URLs of its prompt's images. If it continues, only those that are new."""
    sample: Sample
    """If it continues, `routed_experts` begin where its parent's end."""
    trainable: bool = True
    """False if the agent forced a format, so that the logprobs are not the policy's."""
    timing: Timing


class EpisodeDetail(EpisodeInfo):
    turn_count: int
    turns: list[Turn] = []
    """From `first_turn` on, as many as fit in one reply."""


class EpisodeList(Output):
    episodes: list[EpisodeInfo] = []
