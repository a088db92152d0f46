"""One vLLM engine that generates samples on given versions. It knows nothing of Ray."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from functools import partial
from typing import Any, Self

import vllm
from prometheus_client.core import Metric
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve import logs
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob
from rollserve.core.model import ModelCard, ModelRecord
from rollserve.core.pacing import breathe
from rollserve.core.requests import Sampling
from rollserve.core.status import EngineBuild
from rollserve.core.tasks import spawn
from rollserve.core.text import StopScanner
from rollserve.engine import families, metrics
from rollserve.engine.config import configure, describe_subject
from rollserve.engine.grammars import Grammars
from rollserve.engine.images import Images
from rollserve.engine.loader import Fetch, Loader, sample_base
from rollserve.engine.messages import Options
from rollserve.engine.outputs import Outputs, read_chunk
from rollserve.engine.parsers import Parsers, find_parsers
from rollserve.engine.reloader import Reloader, describe_weights
from rollserve.engine.translate import engine_prompt, model_input, sampling_params
from rollserve.errors import BadRequestError, StartError, quote
from rollserve.proof.check import Check
from rollserve.proof.probes import Reference
from rollserve.proof.shelf import Shelf, find_reference
from rollserve.settings import Settings
from rollserve.weights.checkpoint import Checkpoint

_GLANCE_SECONDS = 1.0


class Engine:
    def __init__(
        self,
        llm: AsyncLLM,
        record: ModelRecord,
        build: EngineBuild,
        loader: Loader,
        reloader: Reloader,
        parsers: Parsers,
    ) -> None:
        self.record = record
        self.build = build
        self.parse, self.describe_format = parsers.parse, parsers.describe_format
        self.load, self.unload, self.replace = loader.load, loader.unload, reloader.replace
        self._llm = llm
        self._reloader = reloader
        self._parsers = parsers
        self._outputs = llm.output_processor = Outputs(llm.output_processor)
        self._images = Images(llm, record.card.image_token_id)
        self._grammars = Grammars(llm.vllm_config, llm.tokenizer)

    @classmethod
    async def start(
        cls,
        settings: Settings,
        checkpoint: Checkpoint,
        replica: int,
        fetch: Fetch,
        shelf: Shelf,
        enter: Callable[[str], None],
    ) -> Self:
        """`enter` is told each phase."""
        enter("configuring vLLM")
        parser_classes = await asyncio.to_thread(find_parsers, settings)
        config = await asyncio.to_thread(configure, settings, checkpoint.folder, replica)
        tensors = describe_weights(config, checkpoint.weights) if settings.full_weights else {}
        reference = None
        # vLLM's dummy weights are not the checkpoint's.
        if settings.self_check and config.load_config.load_format != "dummy":
            enter("running the model in transformers")
            subject = describe_subject(config, settings, checkpoint)
            reference = spawn(find_reference(shelf, checkpoint.folder, subject))
            if not current_platform.is_cpu():  # The engine then takes all of the GPU's memory.
                await reference
        enter("loading and compiling the model")
        llm = await asyncio.to_thread(AsyncLLM.from_vllm_config, config)
        enter("checking the engine")
        layers, *_ = await _attach(llm)
        build = await _describe_build(llm, settings)
        record = ModelRecord(card=_card(llm, checkpoint, settings), tensors=tensors, **layers)
        if tensors:
            paths = checkpoint.folder / "config.json", checkpoint.folder / "generation_config.json"
            record.files = {each.name: each.read_text("utf-8") for each in paths if each.exists()}
        if record.modules:
            quantized = bool(getattr(llm.model_config.hf_config, "quantization_config", None))
            record.frozen = await asyncio.to_thread(sample_base, checkpoint.weights, quantized)
        loader = Loader(llm, record, fetch)
        await loader.prepare()
        reloader = Reloader(llm, record, checkpoint.weights, settings.hang_timeout_seconds)
        engine = cls(llm, record, build, loader, reloader, Parsers(parser_classes, llm.tokenizer))
        try:
            if reference is not None:
                await engine._check(await reference, loader)
        except BaseException:
            engine.stop()
            raise
        return engine

    @property
    def dead(self) -> bool:
        return bool(self._llm.errored) or self._reloader.broken

    async def generate(
        self,
        request_id: str,
        job: GroupJob,
        sample: SampleJob,
        loaded: LoRARequest | None,
        rank: int = 0,
    ) -> AsyncGenerator[Chunk]:
        sampling, scanner = job.sampling, self._scanner(job, sample)
        self._check_speculation(sampling)
        prompt = engine_prompt(given := model_input(job, sample), job.terms.cache_salt)
        if pixels := self._images.process(given):
            prompt = await self._images.add(prompt, given, pixels)
        options: dict[str, Any] = {"lora_request": loaded, "priority": rank}
        grammar, drawn = None, []
        if sampling.structured_outputs:
            grammar = await self._grammars.compile(sampling.structured_outputs)
            options["reasoning_parser_kwargs"] = {"chat_template_kwargs": job.chat_template_kwargs}
        try:
            longest, fields = self.record.card.max_model_len, grammar.fields if grammar else None
            params = sampling_params(job, sample, longest, self.build, fields)
            if pixels:
                self._images.adjust(params)
            with self._outputs.inbox(request_id) as inbox:
                outputs = self._llm.generate(prompt, params, request_id, **options)
                async with aclosing(outputs):
                    async for output in outputs:
                        chunk = read_chunk(output, inbox, job, sample)
                        await breathe()
                        if scanner and (stop := scanner.scan(chunk.columns.token_ids.tolist())):
                            kept, text = stop
                            chunk.columns, chunk.ending = chunk.columns[:kept], Finish("stop", text)
                        if grammar:
                            drawn += chunk.columns.token_ids.tolist()
                        if grammar and chunk.ending:
                            reasoner = self._parsers.reasoner(job.chat_template_kwargs)
                            await grammar.check(job.prompt.token_ids, drawn, reasoner)
                        yield chunk
                        if chunk.ending and not output.finished:
                            return
        except (ValueError, VLLMClientError) as error:
            raise BadRequestError(f"vLLM refused the request: {quote(str(error))}") from None

    async def abort(self, request_ids: Collection[str]) -> None:
        await self._llm.abort(request_ids)

    async def ping(self) -> None:
        if not self._reloader.busy:  # That holds the loop, and has a deadline of its own.
            await self._llm.is_sleeping()

    def metrics(self) -> list[Metric]:
        return metrics.collect()

    def stop(self) -> None:
        self._llm.shutdown()

    async def _check(self, found: Reference | str, loader: Loader) -> None:
        reference = None if isinstance(found, str) else found
        if doubt := reference.doubt if reference else found:
            what = "images are" if reference else "the model is"
            self.build.warnings.append(f"{what} unchecked, since transformers failed: {doubt}")
            logs.warn("logprobs may differ", reason=self.build.warnings[-1])
        decodes = not self._llm.vllm_config.speculative_config
        await (check := Check(self.generate, self.record, reference, decodes)).base()
        if self.record.tensors:
            await check.full_weights(self._reloader.probe())
        elif self.record.modules:
            await check.adapters(loader.probe)
        self.build.agreement = check.agreement

    def _check_speculation(self, sampling: Sampling) -> None:
        if self._llm.vllm_config.speculative_config and not sampling.only_scores:
            for name in ("return_sampling_mask", "return_untruncated_logprobs"):
                if getattr(sampling, name):
                    raise BadRequestError(f"{name} needs a service without speculative_config")

    def _scanner(self, job: GroupJob, sample: SampleJob) -> StopScanner | None:
        sampling = job.sampling
        if not sampling.stop:
            return None
        decode = partial(
            self._llm.tokenizer.decode, skip_special_tokens=sampling.skip_special_tokens
        )
        return StopScanner(
            decode, sampling.stop, sampling.min_tokens, job.prompt.token_ids, sample.generated
        )


async def _attach(llm: AsyncLLM) -> Any:
    """If the engine core dies just after its handshake, vLLM never answers a call."""
    call = asyncio.ensure_future(llm.collective_rpc("attach", args=(os.getpid(),)))
    while not (await asyncio.wait([call], timeout=_GLANCE_SECONDS))[0]:
        if llm.errored:
            call.cancel()
            raise StartError("vLLM's engine core died as it started; its log says why")
    return call.result()


async def _describe_build(llm: AsyncLLM, settings: Settings) -> EngineBuild:
    found, *_ = await llm.collective_rpc("describe_build")
    if "drafts" in found["kernels"]:
        metrics.count_drafts(llm)
    return EngineBuild(vllm=vllm.__version__, tuned=settings.tuned, **found)


def _card(llm: AsyncLLM, checkpoint: Checkpoint, settings: Settings) -> ModelCard:
    model, lora = llm.model_config, llm.vllm_config.lora_config
    listed = model.try_get_generation_config().get("eos_token_id")
    eos = {llm.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    routing = model.get_total_num_hidden_layers(), model.get_num_experts_per_tok()
    return ModelCard(
        identity=checkpoint.identity,
        dtype=str(model.dtype).removeprefix("torch."),
        vocab_size=model.get_vocab_size(),
        eos_token_ids=sorted(token for token in eos if token is not None),
        max_model_len=model.max_model_len,
        max_lora_rank=lora.max_lora_rank if lora else 0,
        max_loras=lora.max_loras if lora else 0,
        max_sequences=llm.vllm_config.scheduler_config.max_num_seqs,
        full_weights=settings.full_weights,
        max_images=(images := families.max_images(settings, checkpoint.folder)),
        image_token_id=model.hf_config.image_token_id if images else None,
        routing_shape=routing if Options.of(llm.vllm_config).routing_replay else None,
    )
