"""Policies, their versions, and the rule for keeping them."""

import re
import uuid
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field, StrictInt

from rollserve.core import limits
from rollserve.core.schema import Input, Metadata, Output, bounded_json
from rollserve.errors import BadRequestError, quote

_NAME = re.compile(r"(?!.*\.\.)[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_REFERENCE = re.compile(r"([^@]*)(?:@([0-9]{1,9}))?")
_IDENTIFIER = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")

ExpectedVersion = Annotated[StrictInt, Field(ge=0, lt=2**31)] | None
IdempotencyKey = Annotated[
    str, Field(min_length=1, max_length=256, default_factory=lambda: uuid.uuid4().hex)
]


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def check_name(name: str) -> str:
    if not is_name(name):
        raise BadRequestError(
            f"{quote(name)} is not a policy name: use 1 to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit and without '..'"
        )
    return name


def check_identifier(identifier: str) -> str:
    if not _IDENTIFIER.fullmatch(identifier):
        raise BadRequestError(
            f"{quote(identifier)} is not a valid id: use 1 to 128 letters, digits, '.', '_', ':' "
            "and '-', starting with a letter or digit"
        )
    return identifier


def check_rollout_name(name: str) -> str:
    """A request id, after which an admin may put a slash and the name of a key."""
    request_id, slash, owner = name.partition("/")
    check_identifier(request_id)
    if slash and not is_name(owner):
        raise BadRequestError(f"{quote(owner)} is not the name of a key")
    return name


def split_reference(reference: str) -> tuple[str, int | None]:
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise BadRequestError(f"{quote(reference)} is neither a policy name nor name@version")
    return check_name(match[1]), int(match[2]) if match[2] else None


def check_reference(reference: str) -> str:
    split_reference(reference)
    return reference


class VersionId(NamedTuple):
    policy: str
    version: int

    def __str__(self) -> str:
        return f"{self.policy}@{self.version}"

    def supersedes(self, other: "VersionId") -> bool:
        return self.policy == other.policy and self.version > other.version


BASE = VersionId("", 0)
FULL_WEIGHTS = {"full_weights": True}
"""The config of a push that is no adapter."""

DRAFT = "draft."
"""Among full weights, this begins the names of the draft model's tensors."""


class NewVersion(Input):
    """Everything about a push but its weights."""

    policy: Annotated[str, AfterValidator(check_name)]
    config: Annotated[dict[str, Any], bounded_json(limits.CONFIG_BYTES)]
    """PEFT's adapter_config.json, or {"full_weights": true}."""
    metadata: Metadata = Field(default_factory=dict)
    expected_version: ExpectedVersion = None
    """Publish only if this is the policy's newest version. 0 means that it has none."""
    idempotency_key: IdempotencyKey
    """Pushes with one key publish once."""


class Upload(Output):
    upload_id: str
    part_size: int
    turn: int | None = None
    """For the SDK, if a delta will do: which parts must come whole."""
    data_host: str | None = None
    """For the SDK, with the next two: a faster way for the parts. Absent means the URL's host."""
    data_port: int | None = None
    data_token: str | None = None


class UploadInfo(Output):
    upload_id: str
    policy: str
    size: int
    received: int
    """Bytes."""
    idle_seconds: float


class UploadList(Output):
    uploads: list[UploadInfo] = []


class Published(Output):
    policy: str
    version: int
    digest: str
    warnings: list[str] | None = None
    """Signs that the adapter is not what was meant."""


class VersionInfo(Output):
    version: int
    digest: str
    size: int
    created_at: float
    """Seconds since the epoch."""
    metadata: dict[str, Any]
    rollback_of: int | None = None
    """The earlier version that this one repeats."""
    sent_bytes: int | None = None
    """What its push had to send, which for a delta is less than its size."""


class VersionDetail(VersionInfo):
    config: dict[str, Any]
    parts: int
    """How many parts its weights are read in."""
    files: dict[str, str] = {}
    """For full weights, the base model's config files by name."""


class WeightsPart(Output):
    data: bytes


class PolicyInfo(Output):
    name: str
    version: int
    """The newest version."""
    versions: list[VersionInfo] = []
    """The versions that still have their weights, oldest first."""


class PolicyList(Output):
    policies: list[PolicyInfo] = []
