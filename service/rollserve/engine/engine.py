"""One vLLM engine that draws groups of samples on given versions. It knows nothing of Ray."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Self

from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve.checkpoint import Checkpoint
from rollserve.core.jobs import Chunk, GroupJob, SampleJob
from rollserve.core.model import ModelCard, ModelRecord
from rollserve.core.slots import Slots
from rollserve.core.tasks import spawn
from rollserve.core.text import StopScanner
from rollserve.engine.config import configure
from rollserve.engine.loader import Fetch, Loader
from rollserve.engine.translate import read_chunk, sampling_params
from rollserve.errors import BadRequestError, ReplicaLostError, quote
from rollserve.settings import Settings

# A message to the ingress costs about as much as a hundred tokens do.
_SEND_SECONDS = 0.25


class Engine:
    def __init__(self, llm: AsyncLLM, record: ModelRecord, loader: Loader) -> None:
        self.record = record
        self.slots = Slots(record.card.max_loras, loader.load, loader.unload)
        self.running_samples = 0
        self.generated_tokens = 0
        self._llm = llm

    @classmethod
    async def start(
        cls, settings: Settings, checkpoint: Checkpoint, replica: int, fetch: Fetch
    ) -> Self:
        config = await asyncio.to_thread(configure, settings, checkpoint.folder, replica)
        llm = await asyncio.to_thread(AsyncLLM.from_vllm_config, config, disable_log_stats=True)
        modules, *_ = await llm.collective_rpc("rollserve_attach", args=(os.getpid(),))
        record = ModelRecord(card=_card(llm, checkpoint), modules=modules)
        loader = Loader(llm, record, fetch, settings.tuned)
        await loader.prepare()
        return cls(llm, record, loader)

    @property
    def dead(self) -> bool:
        return bool(self._llm.errored)

    def stop(self) -> None:
        self._llm.shutdown()

    async def generate(self, job: GroupJob) -> AsyncGenerator[list[Chunk]]:
        outbox: list[Chunk] = []
        # A task of its own is cancelled just once, so its clean-up is never cut short.
        drawing = spawn(self._draw_group(job, outbox.append))
        try:
            while outbox or not drawing.done():
                await asyncio.wait([drawing], timeout=_SEND_SECONDS)
                if chunks := outbox.copy():
                    outbox.clear()
                    yield chunks
            drawing.result()
        finally:
            drawing.cancel()

    async def _draw_group(self, job: GroupJob, emit: Callable[[Chunk], None]) -> None:
        prefix = uuid.uuid4().hex
        samples = {f"{prefix}-{sample.index}": sample for sample in job.samples}
        self.running_samples += len(samples)
        try:
            async with self.slots.use(job.version) if job.version else nullcontext() as adapter:
                try:
                    async with asyncio.TaskGroup() as tasks:
                        for request_id, sample in samples.items():
                            tasks.create_task(self._draw(request_id, job, sample, adapter, emit))
                except BaseException:
                    # vLLM misses a request that is cancelled while it is being added, and the
                    # adapter must not be evicted under it.
                    await self._llm.abort(samples)
                    raise
        except Exception as error:
            if self.dead:
                raise ReplicaLostError("the engine died") from None
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        finally:
            self.running_samples -= len(samples)

    async def _draw(
        self,
        request_id: str,
        job: GroupJob,
        sample: SampleJob,
        adapter: LoRARequest | None,
        emit: Callable[[Chunk], None],
    ) -> None:
        scanner = self._scanner(job, sample)
        prompt = {"type": "token", "prompt_token_ids": job.prompt + sample.drawn}
        try:
            params = sampling_params(job, sample, self.record.card.max_model_len)
            outputs = self._llm.generate(prompt, params, request_id, lora_request=adapter)
            async with aclosing(outputs):
                async for output in outputs:
                    chunk = read_chunk(output, job, sample)
                    if scanner is not None and (stop := scanner.scan(chunk.token_ids)):
                        chunk.stop_after(*stop)
                    self.generated_tokens += len(chunk.token_ids)
                    emit(chunk)
                    if chunk.finish_reason and not output.finished:
                        return
        except ValueError as error:
            raise BadRequestError(f"vLLM refused the request: {quote(str(error))}") from None

    def _scanner(self, job: GroupJob, sample: SampleJob) -> StopScanner | None:
        sampling = job.sampling
        if not sampling.stop:
            return None
        decode = partial(
            self._llm.tokenizer.decode, skip_special_tokens=sampling.skip_special_tokens
        )
        return StopScanner(decode, sampling.stop, sampling.min_tokens, job.prompt, sample.drawn)


def _card(llm: AsyncLLM, checkpoint: Checkpoint) -> ModelCard:
    model, lora = llm.model_config, llm.vllm_config.lora_config
    listed = model.try_get_generation_config().get("eos_token_id")
    eos = {llm.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return ModelCard(
        identity=checkpoint.identity,
        dtype=str(model.dtype).removeprefix("torch."),
        vocab_size=model.get_vocab_size(),
        eos_token_ids=sorted(token for token in eos if token is not None),
        max_model_len=model.max_model_len,
        max_lora_rank=lora.max_lora_rank if lora else 0,
        max_loras=lora.max_loras if lora else 0,
    )
