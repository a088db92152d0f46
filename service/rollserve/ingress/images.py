"""Gets a prompt's images, and gives them their tokens. Only a replica works on their pixels."""

import asyncio
import base64
import hashlib
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import PIL.Image

from rollserve.core import limits
from rollserve.core.images import image_size
from rollserve.core.inputs import Image, ModelInput
from rollserve.core.model import ModelCard
from rollserve.core.pacing import offload
from rollserve.core.results import ImagePlace
from rollserve.errors import BadRequestError, quote
from rollserve.settings import Settings

_FETCH_SECONDS = 30
_SIZES_KEPT = 1024
_certificates = cache(httpx.create_ssl_context)


async def fetch_images(urls: list[str], settings: Settings, card: ModelCard) -> list[bytes]:
    if len(urls) > card.max_images:
        raise BadRequestError(
            f"the prompt has {len(urls)} images, and this service's max_images is {card.max_images}"
        )
    files = []
    for url in urls:
        inline = url.startswith("data:")
        files.append(await (offload(len(url), _decode, url) if inline else _fetch(url, settings)))
        if len(files[-1]) > limits.IMAGE_BYTES:
            raise BadRequestError(f"an image has over {limits.IMAGE_BYTES // limits.MIB} MiB")
    return files


def _decode(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except ValueError:
        raise BadRequestError("an image's data: URL is not base64") from None


async def _fetch(url: str, settings: Settings) -> bytes:
    """A redirect could lead to any host, so none is followed."""
    data = bytearray()
    try:
        if (parsed := httpx.URL(url)).host not in settings.image_hosts:
            raise BadRequestError(
                f"send the image as a data: URL; {quote(parsed.host)} is not among image_hosts"
            )
        trust = await asyncio.to_thread(_certificates)
        http = httpx.AsyncClient(headers={"accept-encoding": "identity"}, verify=trust)
        async with asyncio.timeout(_FETCH_SECONDS), http, http.stream("GET", parsed) as reply:
            async for piece in reply.raise_for_status().aiter_raw():
                data += piece
                if len(data) > limits.IMAGE_BYTES:
                    break
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise BadRequestError(f"cannot fetch {quote(url)}: {type(error).__name__}") from None
    return bytes(data)


@dataclass(frozen=True)
class _Expansion:
    """What the model's processor puts for an image's placeholder. It depends only on the size."""

    size: tuple[int, int]
    token_ids: list[int]
    text: str
    grid: list[int] | None


class ImageTokens:
    """Calls block, so run them in a thread."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._lock = threading.Lock()
        self._expansion = lru_cache(_SIZES_KEPT)(self._expand)

    def of(self, files: list[bytes], card: ModelCard) -> "PromptImages":
        sizes = list(map(image_size, files))
        with self._lock:
            expansions, processor = list(map(self._expansion, sizes)), self._processor
            mark = str(processor.image_token)
            mark_id = processor.tokenizer.convert_tokens_to_ids(mark)
        return PromptImages(files, expansions, mark, mark_id, card.image_token_id or 0)

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        trusted = self._settings.trust_remote_code
        return AutoProcessor.from_pretrained(self._folder, trust_remote_code=trusted)

    def _expand(self, size: tuple[int, int]) -> _Expansion:
        processor, blank = self._processor, PIL.Image.new("RGB", size)
        options = self._settings.engine_args.get("mm_processor_kwargs") or {}
        try:
            made = processor(
                text=[str(processor.image_token)],
                images=[[blank]],
                add_special_tokens=False,
                **options,
            )
        except (ValueError, RuntimeError) as error:
            raise BadRequestError(f"the model takes no such image: {quote(str(error))}") from None
        ids, grid = list(map(int, made["input_ids"][0])), made.get("image_grid_thw")
        text = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return _Expansion(size, ids, text, None if grid is None else list(map(int, grid[0])))


@dataclass(frozen=True)
class PromptImages:
    files: list[bytes]
    expansions: list[_Expansion]
    mark: str
    """The placeholder that a template writes."""
    mark_id: int
    image_token_id: int

    def in_text(self, text: str) -> str:
        """As the processor does it, before tokenizing. A later turn's text has the last images."""
        first, *rest = text.split(self.mark)
        if len(rest) > len(self.files):
            raise self._misfit()
        own = self.expansions[len(self.files) - len(rest) :]
        return first + "".join(each.text + after for each, after in zip(own, rest, strict=True))

    def in_ids(self, ids: list[int]) -> list[int]:
        """They may be expanded already."""
        features = sum(each.token_ids.count(self.image_token_id) for each in self.expansions)
        if ids.count(self.image_token_id) == features or ids.count(self.mark_id) != len(self.files):
            return ids
        own = iter(self.expansions)
        return [
            new for old in ids for new in (next(own).token_ids if old == self.mark_id else [old])
        ]

    def place(self, ids: Sequence[int]) -> ModelInput:
        given, images = np.array(ids, np.int32), []
        free = np.flatnonzero(given == self.image_token_id)
        for data, each in zip(self.files, self.expansions, strict=True):
            own = np.flatnonzero(np.equal(each.token_ids, self.image_token_id))
            wanted, start = each.token_ids[own[0] : own[-1] + 1], int(free[0]) if len(free) else 0
            if given[start : start + len(wanted)].tolist() != wanted:
                raise self._misfit()
            free, (width, height) = free[len(own) :], each.size
            place = ImagePlace(
                start=start, end=start + len(wanted), width=width, height=height, grid_thw=each.grid
            )
            images.append(Image(data, hashlib.sha256(data).hexdigest(), place))
        if len(free):
            raise self._misfit()
        return ModelInput(array("i", ids), tuple(images))

    def _misfit(self) -> BadRequestError:
        return BadRequestError(
            f"the prompt's image tokens do not fit its {len(self.files)} images: each needs one "
            f"{self.mark}, or all the tokens that the model's processor makes of it"
        )
