"""Exact rollouts and LoRA pushes for reinforcement learning.

The names exported here are the whole public Python interface. Every submodule is private, but for
`rollserve.integrations.trl`.
"""

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.conversation import AsyncConversation, Conversation
from rollserve.client.drift import Drift, drift
from rollserve.client.episode import AsyncEpisode, Episode
from rollserve.client.packing import Packed, pack
from rollserve.client.pool import RolloutPool
from rollserve.client.rollout import Groups
from rollserve.client.synchronous import Client
from rollserve.client.trajectory import Trajectory
from rollserve.core.episodes import EpisodeInfo, Turn
from rollserve.core.holds import Pin, Reservation
from rollserve.core.policies import PolicyInfo, UploadInfo, VersionInfo
from rollserve.core.results import Group, Sample, Score, Timing, TopLogprobs, VersionSpan
from rollserve.core.status import ReplicaStatus, RolloutInfo, Status
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    ContextLengthError,
    ExpiredError,
    ForbiddenError,
    NotFoundError,
    OverloadedError,
    RollserveError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)

__version__ = "0.3.0"
__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "AsyncEpisode",
    "BadRequestError",
    "Client",
    "ConflictError",
    "ContextLengthError",
    "Conversation",
    "Drift",
    "Episode",
    "EpisodeInfo",
    "ExpiredError",
    "ForbiddenError",
    "Group",
    "Groups",
    "NotFoundError",
    "OverloadedError",
    "Packed",
    "Pin",
    "PolicyInfo",
    "ReplicaStatus",
    "Reservation",
    "RolloutInfo",
    "RolloutPool",
    "RollserveError",
    "Sample",
    "Score",
    "Status",
    "Timing",
    "TooLargeError",
    "TopLogprobs",
    "Trajectory",
    "Turn",
    "UnauthorizedError",
    "UnavailableError",
    "UploadInfo",
    "VersionInfo",
    "VersionSpan",
    "drift",
    "pack",
]
