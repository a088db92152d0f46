"""One vLLM engine that generates samples on given versions. It knows nothing of Ray."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from functools import partial
from typing import Self

from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve import logs
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob
from rollserve.core.model import ModelCard, ModelRecord
from rollserve.core.pacing import breathe
from rollserve.core.status import EngineBuild
from rollserve.core.text import StopScanner
from rollserve.engine import compat, families
from rollserve.engine.config import configure
from rollserve.engine.extras import Extras
from rollserve.engine.grammars import Grammars
from rollserve.engine.images import Images
from rollserve.engine.loader import Fetch, Loader, sample_base
from rollserve.engine.parsers import Parsers, find_parsers
from rollserve.engine.reloader import Reloader, describe_weights
from rollserve.engine.selfcheck import check_full_weights, withdraw_ignored_layers
from rollserve.engine.translate import EXTRAS_ARGUMENT, model_input, read_chunk, sampling_params
from rollserve.errors import BadRequestError, StartError, quote
from rollserve.settings import Settings
from rollserve.weights.checkpoint import Checkpoint

# This one has a series for each set of adapters that ever ran, so it grows with every push.
_ENDLESS_METRICS = {"vllm:lora_requests_info"}
# These take an output for a step, which a chunk is not.
_PER_STEP_METRICS = {"vllm:inter_token_latency_seconds", "vllm:iteration_tokens_total"}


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
        self._extras = Extras(llm)
        self._images = Images(llm, record.card.image_token_id)
        self._grammars = Grammars(llm.vllm_config, llm.tokenizer)
        self._hidden_metrics = _ENDLESS_METRICS | (_PER_STEP_METRICS if build.tuned else set())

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
        compat.check_settings(settings)
        build = await asyncio.to_thread(_choose_path, settings)
        parser_classes = await asyncio.to_thread(find_parsers, settings)
        config = await asyncio.to_thread(
            configure, settings, checkpoint.folder, replica, build.tuned
        )
        tensors = describe_weights(config, checkpoint.weights) if settings.full_weights else {}
        enter("loading and compiling the model")
        llm = await asyncio.to_thread(AsyncLLM.from_vllm_config, config)
        enter("checking the engine")
        layers, *_ = await llm.collective_rpc("rollserve_attach", args=(os.getpid(),))
        drafts = settings.drafts and build.tuned
        build.kernels, *_ = await llm.collective_rpc("rollserve_kernels", args=(drafts,))
        if "drafts" in build.kernels:
            compat.count_drafts(llm)
        build.warnings = families.warnings(llm.model_config, settings.expert_adapters)
        record = ModelRecord(card=_card(llm, checkpoint, settings), tensors=tensors, **layers)
        if getattr(llm.model_config, "enable_return_routed_experts", False):
            shape, *_ = await llm.collective_rpc("rollserve_capture_routing")
            if isinstance(shape, str):
                raise StartError(f"enable_return_routed_experts: {shape}")
            record.card.routing_shape = shape[0], shape[1]
        if tensors:
            paths = checkpoint.folder / "config.json", checkpoint.folder / "generation_config.json"
            record.files = {each.name: each.read_text("utf-8") for each in paths if each.exists()}
        if record.modules and not getattr(llm.model_config.hf_config, "quantization_config", None):
            record.frozen = await asyncio.to_thread(sample_base, checkpoint.weights)
        loader = Loader(llm, record, fetch, build.tuned)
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
        if sampling.thinking_token_budget is not None and self._llm.vllm_config.speculative_config:
            raise BadRequestError("vLLM ignores thinking_token_budget when it speculates")
        prompt = compat.engine_prompt(given := model_input(job, sample), job.terms.cache_salt)
        if pixels := self._images.process(given):
            prompt = await self._images.add(prompt, given, pixels)
        options, drawn = {"lora_request": loaded, "priority": rank * self.build.tuned}, []
        grammar = None
        if sampling.structured_outputs:
            grammar = await self._grammars.compile(sampling.structured_outputs)
            options |= compat.for_reasoning_parser(job.chat_template_kwargs)
        try:
            longest, fields = self.record.card.max_model_len, grammar.fields if grammar else None
            params = sampling_params(job, sample, longest, self.build.kernels, fields)
            if extras := self._extras.request(sampling):
                params.extra_args[EXTRAS_ARGUMENT] = extras
            if pixels:
                self._images.adjust(params)
            position = len(job.prompt) + len(sample.generated)
            outputs = self._llm.generate(prompt, params, request_id, **options)
            async with aclosing(outputs):
                async for output in outputs:
                    await breathe()
                    chunk = read_chunk(output, job, sample)
                    if scanner and (stop := scanner.scan(chunk.columns.token_ids.tolist())):
                        kept, text = stop
                        chunk.columns, chunk.ending = chunk.columns[:kept], Finish("stop", text)
                    if extras and chunk.columns:
                        await self._extras.add(chunk, extras["key"], position)
                        position += len(chunk.columns)
                    if grammar:
                        drawn += chunk.columns.token_ids.tolist()
                        if chunk.ending:
                            reasoner = self._parsers.reasoner(job.chat_template_kwargs)
                            await grammar.check(job.prompt.token_ids, drawn, reasoner)
                    yield chunk
                    if chunk.ending and not output.finished:
                        return
        except compat.REFUSALS as error:
            raise BadRequestError(f"vLLM refused the request: {quote(str(error))}") from None

    async def abort(self, request_ids: Collection[str]) -> None:
        await self._llm.abort(request_ids)

    async def ping(self) -> None:
        if not self._reloader.busy:  # That holds the loop, and has a deadline of its own.
            await self._llm.is_sleeping()

    def metrics(self) -> list[Metric]:
        for family in (families := [*REGISTRY.collect()]):
            if family.name in _ENDLESS_METRICS:
                REGISTRY._names_to_collectors[family.name].clear()  # type: ignore[attr-defined]
        return [
            family
            for family in families
            if family.name.startswith("vllm:") and family.name not in self._hidden_metrics
        ]

    def stop(self) -> None:
        self._llm.shutdown()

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


def _choose_path(settings: Settings) -> EngineBuild:
    lacking = compat.tuned_path_lacks() if settings.tuned else None
    fallback = lacking and f"vLLM {compat.NAME} lacks {lacking}"
    if fallback:
        logs.warn("falling back from the tuned path", reason=fallback)
    return EngineBuild(vllm=compat.NAME, tuned=settings.tuned and not lacking, fallback=fallback)


def _card(llm: AsyncLLM, checkpoint: Checkpoint, settings: Settings) -> ModelCard:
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
        max_sequences=llm.vllm_config.scheduler_config.max_num_seqs,
        full_weights=settings.full_weights,
        max_images=(images := families.max_images(settings, checkpoint.folder)),
        image_token_id=model.hf_config.image_token_id if images else None,
    )
