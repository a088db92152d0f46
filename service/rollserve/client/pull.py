"""Brings a version's weights back, as a folder that PEFT or transformers loads."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rollserve.client.payload import Payload, Tensors, in_file
from rollserve.client.watch import Watch
from rollserve.core import calls
from rollserve.core.policies import (
    DRAFT,
    FULL_WEIGHTS,
    VersionDetail,
    VersionInfo,
    split_reference,
)
from rollserve.errors import BadRequestError, RollserveError
from rollserve.weights.lora_keys import peft_key, read_key
from rollserve.weights.parts import Verifier
from rollserve.weights.tensors import unwrapped

Call = Callable[..., Awaitable[Any]]

_PARTS_AT_ONCE = 4


async def pull(call: Call, policy: str, folder: Path) -> VersionInfo:
    (name, number), folder = split_reference(policy), folder.expanduser()  # noqa: ASYNC240
    if number is None:
        number = (await call(calls.GetPolicy, name=name)).version
    found = await call(calls.GetVersion, name=name, version=number)
    try:
        await asyncio.to_thread(folder.mkdir, parents=True, exist_ok=True)
        # What the folder held stays until all is there.
        with TemporaryDirectory(dir=folder, prefix=".pull-") as draft:
            await _download(call, name, found, pushed := Path(draft, "pushed"))
            await asyncio.to_thread(_lay_out, pushed, found, folder)
    except OSError as error:
        raise BadRequestError(f"cannot write to {folder}: {error.strerror}") from None
    return VersionInfo(**dict(found))


async def _download(call: Call, name: str, found: VersionDetail, path: Path) -> None:
    verifier = Verifier(found.digest)
    with path.open("wb") as file:
        for first in range(0, found.parts, _PARTS_AT_ONCE):
            indices = range(found.parts)[first : first + _PARTS_AT_ONCE]
            asked = (
                call(calls.GetWeights, name=name, version=found.version, part=i) for i in indices
            )
            for part in await asyncio.gather(*asked):
                await asyncio.to_thread(file.write, part.data)
                await asyncio.to_thread(verifier.update, part.data)
    if not verifier.matches:
        raise RollserveError(f"the weights of {name}@{found.version} are corrupt")


def _lay_out(pushed: Path, found: VersionDetail, folder: Path) -> None:
    """A push may have wrappers in its names, and less in its config than PEFT wants."""
    tensors, files = in_file(pushed), dict(found.files)
    if found.config == FULL_WEIGHTS:
        drafts = [each for each in tensors if each[0].name.startswith(DRAFT)]
        weights = {"model": _renamed([each for each in tensors if each not in drafts], unwrapped)}
        weights["draft"] = _renamed(drafts, lambda name: unwrapped(name.removeprefix(DRAFT)))
    else:
        weights = {"adapter_model": _renamed(tensors, peft_key)}
        targets = sorted({read_key(spec.name).module for spec, _ in tensors})
        config = {"peft_type": "LORA", "target_modules": targets}
        config |= {name: value for name, value in found.config.items() if value is not None}
        files["adapter_config.json"] = json.dumps(config, indent=2)
    for name, text in files.items():
        (pushed.parent / Path(name).name).write_text(text, encoding="utf-8")
    for name, own in weights.items():
        if own:
            with (pushed.parent / f"{name}.safetensors").open("wb") as file:
                file.writelines(Payload({}, own, Watch()).parts())
    pushed.unlink()
    for path in pushed.parent.iterdir():
        path.replace(folder / path.name)


def _renamed(tensors: Tensors, rename: Callable[[str], str]) -> Tensors:
    return [(replace(spec, name=rename(spec.name)), read) for spec, read in tensors]
