"""The store's format, as docs/architecture.md describes it. Released formats must stay readable."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from rollserve import logs
from rollserve.core.model import ModelRecord
from rollserve.core.policies import VersionId, is_name
from rollserve.core.schema import M, Output
from rollserve.errors import RollserveError, StartError, UnavailableError
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket

FORMAT = 1

_FORMAT_KEY = "format.json"
_MODEL_KEY = "model.json"
_MANIFEST_KEY = re.compile(r"policies/[^/]+/([0-9]{10})\.json")
_READERS = 32
_MOST_MISSING = 1024


class _Format(Output):
    format: int


class Weights(Output):
    key: str
    digest: str
    size: int
    uploads: dict[str, int] = {}
    """The uploads that hold its parts, oldest first, with their sizes."""
    file_digest: str | None = None
    """If it was pushed as a plain file. Callers are shown this, which they can compute."""
    caller: str | None = None
    """The name of the key that pushed them."""

    @property
    def shown_digest(self) -> str:
        return self.file_digest or self.digest

    @property
    def is_indexed(self) -> bool:
        """Otherwise `key` has the whole file, as in stores of the first releases."""
        return self.key.endswith(".json")


class Index(Output):
    """Of weights in parts. Without any, it stands for the base model."""

    digests: list[str] = []
    depths: list[int] = []
    """How many of the last uploads make up each part. The first of those has it whole."""
    header: str = ""
    """Its digest."""
    deltas: int = 0
    """How many have been pushed since the last whole model."""
    tags: dict[str, str] = {}
    """By upload, a digest of its folder's listing, which changes if any object there does."""


class Manifest(Output):
    """One version. Without weights it is a tombstone: the policy was deleted at this number."""

    policy: str
    version: int
    created_at: float
    weights: Weights | None = None
    config: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    idempotency_key: str | None = None
    rollback_of: int | None = None
    damage: str | None = Field(None, exclude=True)
    """Why the stored one cannot be read. This one then only keeps its number taken."""

    @property
    def id(self) -> VersionId:
        return VersionId(self.policy, self.version)


def location(settings: Settings) -> str:
    if settings.store is not None:
        return settings.store
    model = Path(settings.model).expanduser()
    name = str(model.resolve()) if model.is_dir() else settings.model
    name += "-full" if settings.full_weights else ""
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return str(data / "rollserve" / re.sub(r"[^A-Za-z0-9._-]+", "--", name).strip("-.")[-200:])


def reach(where: str, stamp: float | None) -> Bucket | None:
    """The store, if this process finds there the one whose `Store.stamp` that is."""
    with suppress(UnavailableError):
        if (bucket := Bucket(where)).modified_at(_FORMAT_KEY) == stamp:
            return bucket
    return None


class Store:
    """Calls block, so run them in a thread."""

    def __init__(self, where: str) -> None:
        self.bucket = Bucket(where)
        own = json.dumps({"format": FORMAT}).encode()
        # Reading comes first, so that a store on a full disk still opens.
        if self.read(_Format, _FORMAT_KEY) is None:
            self.bucket.create(_FORMAT_KEY, own)
        found = self.read(_Format, _FORMAT_KEY)
        if found is not None and found.format != FORMAT:
            raise StartError(
                f"the store at {where} has format {found.format}, and this release reads format "
                f"{FORMAT}; upgrade rollserve"
            )
        if self.bucket.folder is None and self.bucket.create(_FORMAT_KEY, own):
            raise StartError(
                f"the server behind {where} ignores conditional writes (If-None-Match), so a "
                "version could be overwritten; upgrade it or use another"
            )

    def stamp(self) -> float | None:
        return self.bucket.modified_at(_FORMAT_KEY)

    def model(self) -> ModelRecord | None:
        return self.read(ModelRecord, _MODEL_KEY)

    def record_model(self, record: ModelRecord) -> None:
        """The model is fixed by its first record. Its limits follow the settings."""
        data = record.model_dump_json().encode()
        if self.model() is None and self.bucket.create(_MODEL_KEY, data):
            return
        if (recorded := self.model()) != record:
            record.card.identity.check_matches(recorded.card.identity if recorded else None)
            if recorded and recorded.card.full_weights != record.card.full_weights:
                kept = "full weights" if recorded.card.full_weights else "adapters"
                raise StartError(f"the store is for {kept}; use another, or change full_weights")
            self.bucket.replace(_MODEL_KEY, data)

    def policy_names(self) -> list[str]:
        return sorted(filter(is_name, self.bucket.folders("policies")))

    def manifests(self, policy: str) -> list[Manifest]:
        """All of them, which takes a listing."""
        found = map(_MANIFEST_KEY.fullmatch, self.bucket.entries(f"policies/{policy}"))
        numbers = sorted(int(each[1]) for each in found if each)
        if numbers and numbers[-1] > len(numbers) + _MOST_MISSING:
            raise RollserveError(f"the store lacks most manifests of the policy {policy!r}")
        wanted = [VersionId(policy, number + 1) for number in range(max(numbers, default=0))]
        with ThreadPoolExecutor(_READERS) as pool:
            read = zip(wanted, pool.map(self._manifest, wanted), strict=True)
            return [manifest or _damaged(version, "missing") for version, manifest in read]

    def manifests_after(self, policy: str, version: int) -> list[Manifest]:
        """The first number that is missing ends the list."""
        found: list[Manifest] = []
        while manifest := self._manifest(VersionId(policy, version + len(found) + 1)):
            found.append(manifest)
        return found

    def claim(self, manifest: Manifest) -> bool:
        """Gives a version number its one meaning, unless another writer got there first."""
        data, is_tombstone = manifest.model_dump_json().encode(), manifest.weights is None
        return self.bucket.create(_key(manifest.id), data, urgent=is_tombstone)

    def read(self, kind: type[M], key: str) -> M | None:
        data = self.bucket.read(key)
        try:
            return None if data is None else kind.model_validate_json(data)
        except ValidationError as error:
            raise RollserveError(f"the store's {key} is corrupt") from error

    def _manifest(self, version: VersionId) -> Manifest | None:
        if (data := self.bucket.read(_key(version))) is None:
            return None
        with suppress(ValidationError):
            if (manifest := Manifest.model_validate_json(data)).id == version:
                return manifest
        return _damaged(version, "corrupt")


def _damaged(version: VersionId, how: str) -> Manifest:
    damage = f"the store's {_key(version)} is {how}"
    logs.warn("a manifest cannot be read", error=damage)
    return Manifest(**version._asdict(), created_at=0, damage=damage)


def _key(version: VersionId) -> str:
    return f"policies/{version.policy}/{version.version:010d}.json"
