"""Fetches from the worker what vLLM's outputs have no place for: masks, routing and the like."""

import asyncio
import uuid
from array import array
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from rollserve.core.jobs import Chunk
from rollserve.core.requests import Sampling
from rollserve.core.tasks import SharedCalls
from rollserve.engine import compat
from rollserve.engine.translate import EXTRAS
from rollserve.errors import BadRequestError


class Extras:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self._asked: dict[str, tuple[int, list[int], bool]] = {}
        self._answers: dict[str, asyncio.Future[Any]] = {}
        self._ask = SharedCalls(self._call)

    def request(self, sampling: Sampling) -> dict[str, Any] | None:
        """What goes to the worker with a sample, if it asks for anything."""
        if (
            not (asked := [name for name in EXTRAS if getattr(sampling, name)])
            or sampling.only_scores
        ):
            return None
        if self._llm.vllm_config.speculative_config or not compat.TAKES_OUR_KERNELS:
            raise BadRequestError(f"{asked[0]} needs vLLM 0.20, without speculative_config")
        return {"key": uuid.uuid4().hex} | {name: name in asked for name in EXTRAS}

    async def add(self, chunk: Chunk, key: str, position: int) -> None:
        """`position` is that of the chunk's first token. One call serves all chunks that wait."""
        self._asked[key] = position, chunk.columns.token_ids.tolist(), chunk.ending is not None
        self._answers[key] = answer = asyncio.get_running_loop().create_future()
        await self._ask("")
        if isinstance(found := answer.result(), str):
            raise BadRequestError(found)
        if (before := found.pop("prompt_experts", None)) is not None:
            chunk.prompt_experts = array("h", before)
        for name, data in found.items():
            getattr(chunk.columns, name).frombytes(data)

    async def _call(self, _: str) -> None:
        asked, answers, self._asked, self._answers = self._asked, self._answers, {}, {}
        found, *_others = await self._llm.collective_rpc("rollserve_extras", args=(asked,))
        for key, answer in answers.items():
            answer.set_result(found[key])
