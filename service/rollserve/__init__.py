"""Exact rollouts and LoRA pushes for reinforcement learning.

The names exported here are the whole public Python interface. Every submodule is private.
"""

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.conversation import AsyncConversation, Conversation, Trajectory
from rollserve.client.rollout import Groups
from rollserve.client.synchronous import Client
from rollserve.core.holds import Pin, Reservation
from rollserve.core.policies import PolicyInfo, UploadInfo, VersionInfo
from rollserve.core.results import Group, Sample, TopLogprobs, VersionSpan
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

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "BadRequestError",
    "Client",
    "ConflictError",
    "ContextLengthError",
    "Conversation",
    "ExpiredError",
    "ForbiddenError",
    "Group",
    "Groups",
    "NotFoundError",
    "OverloadedError",
    "Pin",
    "PolicyInfo",
    "ReplicaStatus",
    "Reservation",
    "RolloutInfo",
    "RollserveError",
    "Sample",
    "Status",
    "TooLargeError",
    "TopLogprobs",
    "Trajectory",
    "UnauthorizedError",
    "UnavailableError",
    "UploadInfo",
    "VersionInfo",
    "VersionSpan",
]
