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
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve import logs
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob
from rollserve.core.model import ModelCard, ModelRecord
from rollserve.core.pacing import breathe
from rollserve.core.requests import Sampling
from rollserve.core.status import EngineBuild
from rollserve.core.text import StopScanner
from rollserve.engine import families, metrics
from rollserve.engine.config import configure
from rollserve.engine.grammars import Grammars
from rollserve.engine.images import Images
from rollserve.engine.loader import Fetch, Loader, sample_base
from rollserve.engine.messages import Options
from rollserve.engine.outputs import Outputs, read_chunk
from rollserve.engine.parsers import Parsers, find_parsers
from rollserve.engine.reloader import Reloader, describe_weights
from rollserve.engine.selfcheck import check_full_weights, withdraw_ignored_layers
from rollserve.engine.translate import engine_prompt, model_input, sampling_params
from rollserve.errors import BadRequestError, StartError, quote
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
        enter: Callable[[str], None],
    ) -> Self:
        """`enter` is told each phase."""
        enter("configuring vLLM")
        parser_classes = await asyncio.to_thread(find_parsers, settings)
        config = await asyncio.to_thread(configure, settings, checkpoint.folder, replica)
        tensors = describe_weights(config, checkpoint.weights) if settings.full_weights else {}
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
        # vLLM's dummy weights are so small that no change shows.
        checks = settings.self_check and config.load_config.load_format != "dummy"
        if checks and tensors:
            await check_full_weights(record.card, engine.generate, reloader.probe())
        elif checks and record.modules:
            picture = await engine._images.probe() if record.card.max_images else None
            await withdraw_ignored_layers(record, engine.generate, loader.probe, picture)
        for warning in build.warnings:
            logs.warn("logprobs may differ", reason=warning)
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
    return EngineBuild(
        vllm=vllm.__version__,
        tuned=settings.tuned,
        **found,
        warnings=families.warnings(llm.model_config, settings.expert_adapters),
    )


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
