"""Episodes in the store: a head, and a log whose entries are written once and numbered from 0.

The log ends with an entry that has no turn, so no turn can be added once an episode is closed.
"""

from typing import Any

from pydantic import ConfigDict, ValidationError

from rollserve.core import limits
from rollserve.core.episodes import EpisodeInfo
from rollserve.core.results import FinishReason, Timing, VersionSpan
from rollserve.core.schema import M, Output
from rollserve.errors import CorruptError
from rollserve.store.weights import Objects

OPEN, CLOSED, LOGS = "episodes/open", "episodes/closed", "episodes/turns"


class Head(EpisodeInfo):
    key_digest: str
    sampling: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    switches: bool = False
    keep_reasoning: bool = True
    priority: int = 0

    def info(self) -> dict[str, Any]:
        return self.model_dump(include={*EpisodeInfo.model_fields})


class Echo(Output):
    """What an assistant's message is known by when an agent sends it back."""

    content: str
    reasoning: str
    calls: str
    """These three are digests."""
    call_ids: list[str]
    call_characters: int


class Attempt(Output):
    """What tells a client's retry from a request that is meant to be the same."""

    is_retry: bool = False
    idempotency_key: str | None = None


class StoredTurn(Output):
    """As a `Turn`, with its arrays packed, and with what finds it again."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    asked: str
    """A digest of the tools and the messages before it."""
    echo: Echo
    attempt: Attempt
    parent: int | None
    kept: int
    continues: bool
    trainable: bool
    token_ids: bytes
    images: list[str]
    columns: dict[str, bytes]
    prompt_experts: bytes
    routing_shape: tuple[int, int] | None
    versions: list[VersionSpan]
    finish_reason: FinishReason
    stop_reason: int | str | None
    text: str | None
    message: dict[str, Any] | None
    timing: Timing


class Entry(Output):
    turn: StoredTurn | None = None


def head_key(folder: str, episode_id: str) -> str:
    return f"{folder}/{episode_id}.json"


def entry_key(episode_id: str, number: int) -> str:
    return f"{LOGS}/{episode_id}/{number:06d}.json"


def read(objects: Objects, kind: type[M], key: str) -> tuple[M | None, int]:
    """With its size."""
    if (data := objects.read_range(key, 0, limits.EPISODE_BYTES)) is None:
        return None, 0
    try:
        return kind.model_validate_json(bytes(data)), len(data)
    except ValidationError:
        raise CorruptError(f"the store's {key} is corrupt") from None


def read_head(objects: Objects, episode_id: str) -> Head | None:
    """A close writes the second of these before it removes the first."""
    heads = (read(objects, Head, head_key(folder, episode_id))[0] for folder in (OPEN, CLOSED))
    return next(filter(None, heads), None)
