"""Gives vLLM a prompt's images as pixels in their places, so that it expands no token again."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve.core.images import decode_image
from rollserve.core.inputs import ModelInput
from rollserve.errors import BadRequestError, quote


class Images:
    def __init__(self, llm: AsyncLLM, token_id: int | None) -> None:
        self._llm = llm
        self._token_id = token_id
        self._thread = ThreadPoolExecutor(1, "images")  # A processor is not for several.
        self._processing: WeakValueDictionary[str, asyncio.Future[Any]] = WeakValueDictionary()

    def process(self, given: ModelInput) -> list[asyncio.Future[Any]]:
        """Samples that run at once share the work, for as long as one of them keeps this."""
        found, loop = [], asyncio.get_running_loop()
        for image in given.images:
            if (work := self._processing.get(image.digest)) is None:
                work = loop.run_in_executor(self._thread, self._process, image.data)
                work.add_done_callback(asyncio.Future.exception)  # Nobody may come to ask.
                self._processing[image.digest] = work
            found.append(work)
        return found

    async def add(
        self, prompt: dict[str, Any], given: ModelInput, processed: Sequence[asyncio.Future[Any]]
    ) -> dict[str, Any]:
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        items, places = [], []
        for image, work in zip(given.images, processed, strict=True):
            made, start = await asyncio.shield(work), image.place.start
            own = torch.tensor(given.token_ids[start : image.place.end]) == self._token_id
            if start + len(own) < image.place.end:
                raise BadRequestError("a sequence to score cannot end with an image's tokens")
            if own.sum() != made["mm_placeholders"]["image"][0].get_num_embeds():
                raise BadRequestError("vLLM and transformers make different tokens of an image")
            places.append(PlaceholderRange(start, len(own), None if own.all() else own))
            items += made["mm_kwargs"]["image"]
        salt = prompt.get("cache_salt", "")  # The encoder has a cache too.
        return prompt | {
            "type": "multimodal",
            "mm_kwargs": MultiModalKwargsItems({"image": items}),
            "mm_hashes": {"image": [image.digest + salt for image in given.images]},
            "mm_placeholders": {"image": places},
        }

    def adjust(self, params: Any) -> None:
        """For a prompt that has images."""
        if not self._llm.vllm_config.speculative_config:
            # A trainer would take a sampled one for part of an image.
            params.logit_bias = (params.logit_bias or {}) | {self._token_id: -math.inf}
        if current_platform.is_cpu() and self._llm.model_config.is_mm_prefix_lm:
            params.skip_reading_prefix_cache = True  # See patches/cpu.py.

    def _process(self, data: bytes) -> Any:
        processor, image = self._llm.renderer.get_mm_processor(), decode_image(data)
        try:
            # vLLM would put a transparent image on white, whatever the model's processor does.
            image = processor.info.get_hf_processor().image_processor.convert_to_rgb(image)
            items = processor.info.parse_mm_data({"image": [image]})
            return processor(processor.dummy_inputs.get_dummy_text({"image": 1}), items)
        except (ValueError, RuntimeError) as error:
            raise BadRequestError(f"the model takes no such image: {quote(str(error))}") from None
