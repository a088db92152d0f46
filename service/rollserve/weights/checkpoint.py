"""Finds the base model's files, and tells one model from another."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from rollserve.core.model import ModelIdentity
from rollserve.errors import StartError
from rollserve.settings import Settings
from rollserve.weights.bucket_model import copy_model

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt"]
_WEIGHT_FILES = ["model*.safetensors", "*.safetensors", "pytorch_model*.bin"]
# Stores record the fingerprint, so the way it is computed can never change.
_WINDOWS = 1024
_WINDOW_BYTES = 16 * 1024


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    weights: list[Path]
    identity: ModelIdentity


def locate(settings: Settings, recorded: ModelIdentity | None) -> Checkpoint:
    """The model on this machine, downloaded if need be. It must be the one the store records."""
    folder, revision = locate_config(settings, recorded)
    for pattern in _WEIGHT_FILES:
        if "://" in settings.model:
            copy_model(settings.model, [pattern])
        elif revision is not None:
            _download(settings.model, revision, [pattern])
        if weights := sorted(folder.glob(pattern)):
            break
    fingerprint = _fingerprint([folder / "config.json", *weights])
    identity = ModelIdentity(name=settings.model, revision=revision, fingerprint=fingerprint)
    identity.check_matches(recorded)
    return Checkpoint(folder, weights, identity)


def locate_config(settings: Settings, recorded: ModelIdentity | None) -> tuple[Path, str | None]:
    """A folder with the model's config and tokenizer, and the commit if it came from the hub."""
    in_bucket = "://" in settings.model
    folder = (
        copy_model(settings.model, _SMALL_FILES) if in_bucket else Path(settings.model).expanduser()
    )
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise StartError(
                f"{settings.model} has no config.json, so it is not a Hugging Face model"
            )
        return folder.absolute(), None
    revision = settings.revision
    if revision is None and recorded is not None and recorded.name == settings.model:
        revision = recorded.revision
    try:
        folder = Path(hub.hf_hub_download(settings.model, "config.json", revision=revision)).parent
    except Exception as error:
        raise StartError(
            f"{settings.model} is not a folder, and Hugging Face did not provide it: {error}"
        ) from error
    _download(settings.model, folder.name, _SMALL_FILES)
    return folder, folder.name


def _download(name: str, commit: str, patterns: list[str]) -> None:
    if hub.constants.HF_HUB_OFFLINE:
        return
    try:
        hub.snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*")
    except Exception as error:
        raise StartError(f"could not download {name}: {error}") from error


def _fingerprint(files: list[Path]) -> str:
    """A hash of evenly spread windows: training changes every part of a file, and files are big."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for offset in range(0, size, max(_WINDOW_BYTES, size // _WINDOWS)):
                file.seek(offset)
                digest.update(file.read(_WINDOW_BYTES))
    return digest.hexdigest()
