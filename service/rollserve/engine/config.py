"""Settings, turned into vLLM's configuration."""

import copy
import dataclasses
import difflib
import logging
import os
import secrets
from pathlib import Path
from typing import Any, get_args

import torch
from vllm import envs
from vllm.config import StructuredOutputsConfig, VllmConfig
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models.interfaces import SupportsMultiModal, supports_lora
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from rollserve.core import limits
from rollserve.engine import compat, families, grammars, preload
from rollserve.errors import StartError
from rollserve.settings import Settings

_CPU_KV_CACHE_BYTES = 2 * 2**30
_STOCK_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_OUR_WORKER = "rollserve.engine.worker.runner.Worker"

_log = logging.getLogger(__name__)


def engine_arguments(settings: Settings, folder: Path, on_cpu: bool) -> dict[str, Any]:
    ranks = settings.tensor_parallel_size
    arguments: dict[str, Any] = {
        "model": str(folder),
        "served_model_name": settings.model_name,
        "trust_remote_code": settings.trust_remote_code,
        "runner": "generate",
        "dtype": settings.dtype,
        "max_model_len": -1 if settings.max_model_len == "auto" else settings.max_model_len,
        "tensor_parallel_size": ranks,
        # Left to itself inside an actor, vLLM would start its workers as Ray actors.
        "distributed_executor_backend": "mp" if ranks > 1 else "uni",
        "async_scheduling": None if settings.async_scheduling else False,
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": limits.SCORED_TOP_LOGPROBS,
        "generation_config": "vllm",
        "seed": secrets.randbits(31),
        "worker_extension_cls": "rollserve.engine.worker.extension.WorkerExtension",
        "speculative_config": copy.deepcopy(settings.speculative_config),
        "enable_lora": settings.max_loras > 0 and not settings.full_weights,
        "max_loras": max(1, settings.max_loras),
        "max_lora_rank": min(
            rank for rank in get_args(MaxLoRARanks) if rank >= max(settings.max_lora_rank, ranks)
        ),
    }
    if settings.reasoning_parser:  # A grammar then starts only after the reasoning.
        arguments["reasoning_parser"] = settings.reasoning_parser
    if on_cpu:
        arguments |= {
            "dtype": "float32" if settings.dtype == "auto" else settings.dtype,
            "enforce_eager": True,
            "async_scheduling": False,
            "kv_cache_memory_bytes": _CPU_KV_CACHE_BYTES,
            # A seeded request whose prefill is split kills the CPU engine.
            "enable_chunked_prefill": False,
            # The CPU back end has no other LoRA kernel for several ranks.
            "fully_sharded_loras": ranks > 1,
        }
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for key in settings.engine_args.keys() - set(known):
        hint = "".join(
            f"; did you mean {near}?" for near in difflib.get_close_matches(key, known, 1)
        )
        raise StartError(f"engine_args: vLLM {compat.NAME} has no argument {key!r}{hint}")
    if images := families.max_images(settings, folder):
        arguments |= {
            "limit_mm_per_prompt": {"image": images, "video": 0, "audio": 0},
            "mm_processor_cache_gb": 0,  # It would mirror one in the core that an abort upsets.
            "skip_mm_profiling": on_cpu,
        }
    elif "language_model_only" in known:
        arguments["language_model_only"] = True
    if (folder / "tokenizer.json").exists():  # As in the ingress, whatever else the folder has.
        arguments["tokenizer_mode"] = "hf"
    arguments |= settings.engine_args
    if isinstance(nested := arguments.get("structured_outputs_config"), dict):
        arguments["structured_outputs_config"] = StructuredOutputsConfig(**nested)
    return arguments


def cpu_binding(cores: list[int], replica: int, replicas: int, ranks: int) -> str:
    """Shares this machine's cores among its workers, as VLLM_CPU_OMP_THREADS_BIND wants it."""
    share = max(1, len(cores) // (replicas * ranks))
    starts = ((replica * ranks + rank) * share for rank in range(ranks))
    return "|".join(
        ",".join(str(cores[core % len(cores)]) for core in range(start, start + share))
        for start in starts
    )


class _Arguments(AsyncEngineArgs):
    def create_model_config(self) -> Any:
        """Once it has been applied, a family's mend must go, or vLLM declines to quantize."""
        model = super().create_model_config()
        model.hf_overrides = {} if callable(model.hf_overrides) else model.hf_overrides
        return model


def configure(settings: Settings, folder: Path, replica: int, tuned: bool) -> VllmConfig:
    # A fork after torch has run threads can hang.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if preload.has_begun() and not settings.engine_args.get("numa_bind"):
        envs.VLLM_WORKER_MULTIPROC_METHOD = "forkserver"  # In this process alone.
    on_cpu = current_platform.is_cpu()
    given = engine_arguments(settings, folder, on_cpu) | families.prepare(settings, folder)
    if on_cpu:
        compat.limit_cpu_cache(given)
        cores = sorted(os.sched_getaffinity(0))
        binding = cpu_binding(cores, replica, settings.most_replicas, settings.tensor_parallel_size)
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", binding)
        # The sampler's compiled helpers would need a C++ compiler, and gain little.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

    if settings.expert_adapters and (on_cpu or given.get("enable_expert_parallel")):
        raise StartError("vLLM adapts experts only on a GPU, and without enable_expert_parallel")
    if given.get("enable_return_routed_experts"):
        given["disable_hybrid_kv_cache_manager"] = True  # A window would free the routing's slots.
    arguments = _Arguments(**given)
    if given.get("enable_return_routed_experts") and not (
        arguments.create_model_config().is_moe and compat.TAKES_OUR_KERNELS
    ):
        raise StartError("enable_return_routed_experts needs a mixture of experts, and vLLM 0.20")
    if arguments.enable_lora:
        kind = get_model_cls(model := arguments.create_model_config())
        if not supports_lora(kind):
            _log.warning("vLLM has no LoRA for %s, so only the base is served", settings.model)
            arguments.enable_lora = False
        elif "limit_mm_per_prompt" in given and not model.is_moe:
            # All inherit a stub of this.
            counts = getattr(kind, "get_num_mm_encoder_tokens", None)
            adapts = counts not in (None, SupportsMultiModal.get_num_mm_encoder_tokens)
            arguments.enable_tower_connector_lora = given.get("enable_tower_connector_lora", adapts)
        elif getattr(model, "is_moe", False) and not settings.expert_adapters:
            targets = families.layers_but_experts(folder, compat.name_mapper(kind))
            arguments.lora_target_modules = given.get("lora_target_modules", targets)
    # The context picks default batch sizes. This one gives those of `vllm serve`.
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if settings.expert_adapters and "mxfp4" not in (config.model_config.quantization or "mxfp4"):
        raise StartError(
            "expert_adapters needs a model that is not quantized, or is in MXFP4: vLLM would "
            "give the adapters their inputs without the scales"
        )
    # Inductor pads a product's columns where that times faster. vLLM's experts then read their
    # router's logits as if they had no gaps, and take the wrong tokens.
    config.compilation_config.inductor_compile_config["shape_padding"] = False
    if config.model_config.dtype == torch.float32:  # Triton would multiply with 10-bit mantissas.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    needs_ours = getattr(config.model_config, "is_moe", False) or "limit_mm_per_prompt" in given
    if on_cpu and needs_ours and "worker_cls" not in given:
        config.parallel_config.worker_cls = "rollserve.engine.worker.cpu.Worker"
    if config.structured_outputs_config.backend == "auto":
        config.structured_outputs_config.backend = grammars.BACKEND
    if tuned:
        _choose_worker(config)
        config.scheduler_config.policy = "fcfs"
        name = "AsyncChunking" if config.scheduler_config.async_scheduling else "Chunking"
        config.scheduler_config.scheduler_cls = (
            f"rollserve.engine.scheduler.chunking.{name}Scheduler"
        )
    return config


def _choose_worker(config: VllmConfig) -> None:
    """A worker that the user has named stays."""
    parallel = config.parallel_config
    if (
        parallel.worker_cls == _STOCK_WORKER
        and compat.TAKES_OUR_KERNELS
        and current_platform.is_cuda()
        and current_platform.is_device_capability(90)
        and not (envs.VLLM_USE_V2_MODEL_RUNNER or envs.VLLM_BATCH_INVARIANT)
        and not (parallel.use_ubatching or parallel.decode_context_parallel_size > 1)
    ):
        parallel.worker_cls = _OUR_WORKER
    # vLLM's cache of compiled models does not know that a worker can change the model.
    config.additional_config |= {"worker_cls": parallel.worker_cls}
