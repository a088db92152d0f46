"""The store's format, as docs/architecture.md describes it. Released formats must stay readable."""

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollserve.core.model import ModelRecord
from rollserve.core.policies import VersionId
from rollserve.core.schema import M, Output
from rollserve.errors import RollserveError, StartError
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket

FORMAT = 1

_FORMAT_KEY = "format.json"
_MODEL_KEY = "model.json"
_MANIFEST_KEY = re.compile(r"policies/([^/]+)/[0-9]{10}\.json")


class _Format(Output):
    format: int


class Weights(Output):
    key: str
    digest: str
    size: int


class Manifest(Output):
    """One version. Without weights it is a tombstone: the policy was deleted at this number."""

    policy: str
    version: int
    created_at: float
    weights: Weights | None = None
    config: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    idempotency_key: str | None = None

    @property
    def id(self) -> VersionId:
        return VersionId(self.policy, self.version)


def location(settings: Settings) -> str:
    if settings.store is not None:
        return settings.store
    model = Path(settings.model).expanduser()
    name = str(model.resolve()) if model.is_dir() else settings.model
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return str(data / "rollserve" / re.sub(r"[^A-Za-z0-9._-]+", "--", name).strip("-.")[-200:])


class Store:
    """Calls block, so run them in a thread."""

    def __init__(self, where: str) -> None:
        self.bucket = Bucket(where)
        self.bucket.create(_FORMAT_KEY, json.dumps({"format": FORMAT}).encode())
        found = self._read(_Format, _FORMAT_KEY)
        if found is not None and found.format != FORMAT:
            raise StartError(
                f"the store at {where} has format {found.format}, and this release reads format "
                f"{FORMAT}; upgrade rollserve"
            )

    def model(self) -> ModelRecord | None:
        return self._read(ModelRecord, _MODEL_KEY)

    def record_model(self, record: ModelRecord) -> None:
        """The model is fixed by its first record. Its limits follow the settings."""
        data = record.model_dump_json().encode()
        if not self.bucket.create(_MODEL_KEY, data) and (recorded := self.model()) != record:
            record.card.identity.check_matches(recorded.card.identity if recorded else None)
            self.bucket.replace(_MODEL_KEY, data)

    def policy_names(self) -> set[str]:
        matches = map(_MANIFEST_KEY.fullmatch, self.bucket.keys("policies"))
        return {match[1] for match in matches if match}

    def manifests_after(self, policy: str, version: int) -> list[Manifest]:
        """Numbers have no gaps, so the first one missing ends the list."""
        found: list[Manifest] = []
        while manifest := self._read(Manifest, _key(VersionId(policy, version + len(found) + 1))):
            found.append(manifest)
        return found

    def claim(self, manifest: Manifest) -> bool:
        """Gives a version number its one meaning, unless another writer got there first."""
        return self.bucket.create(_key(manifest.id), manifest.model_dump_json().encode())

    def weight_keys(self) -> set[str]:
        return set(self.bucket.keys("weights"))

    @staticmethod
    def new_weights_key() -> str:
        return f"weights/{uuid.uuid4().hex}.safetensors"

    def _read(self, kind: type[M], key: str) -> M | None:
        data = self.bucket.read(key)
        try:
            return None if data is None else kind.model_validate_json(data)
        except ValidationError as error:
            raise RollserveError(f"the store's {key} is corrupt") from error


def _key(version: VersionId) -> str:
    return f"policies/{version.policy}/{version.version:010d}.json"
