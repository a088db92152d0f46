"""Settings, turned into vLLM's configuration."""

import copy
import dataclasses
import difflib
import logging
import math
import os
import secrets
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
import vllm
from vllm.config import AttentionConfig, StructuredOutputsConfig, VllmConfig
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models.interfaces import supports_lora
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext

from rollserve.core import limits
from rollserve.core.overrides import override
from rollserve.engine import families, grammars, patches, processes
from rollserve.engine.messages import KEY, Options
from rollserve.errors import StartError
from rollserve.proof.probes import Subject
from rollserve.settings import Settings
from rollserve.weights.checkpoint import Checkpoint

RELEASE = "0.32.0"
WORKER = "rollserve.engine.runner.worker.Worker"
SCHEDULER = "rollserve.engine.scheduler.scheduler.Scheduler"

# The self-check's usual long probe, and the longest that transformers computes in good time.
_GPU_PROBE_TOKENS, _CPU_PROBE_TOKENS = (1024, 33_000), (128, 1100)
_CPU_KV_CACHE_BYTES = 2 * 2**30
# A hybrid's KV blocks hold hundreds of tokens. With this, a group shares its prompt up to the last
# multiple of it.
_HYBRID_PREFIX_TOKENS = 16
# The drafter, the attention and the LoRA kernels have run only on these cards.
_HOPPER = 90
_GRAPH_TOKENS = 2048
# A larger step gets a graph too while the host would launch it more slowly than the GPU runs it:
# up to about this many tokens, times the hidden size squared, for each rank.
_GRAPH_WORK = 2**36
_FLASH_HEAD = 256  # The largest that FlashAttention 3 takes.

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
        "worker_cls": WORKER,
        "scheduler_cls": SCHEDULER,
        "gdn_prefill_backend": "triton",  # On a Hopper, vLLM would take FlashInfer's.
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
            # The CPU back end has no other LoRA kernel for several ranks.
            "fully_sharded_loras": ranks > 1,
        }
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for key in settings.engine_args.keys() - set(known):
        hint = "".join(
            f"; did you mean {near}?" for near in difflib.get_close_matches(key, known, 1)
        )
        raise StartError(f"engine_args: vLLM {RELEASE} has no argument {key!r}{hint}")
    if images := families.max_images(settings, folder):
        arguments |= {
            "limit_mm_per_prompt": {"image": images, "video": 0, "audio": 0},
            "mm_processor_cache_gb": 0,  # It would mirror one in the core that an abort upsets.
            "skip_mm_profiling": on_cpu,
        }
    else:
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


def configure(settings: Settings, folder: Path, replica: int) -> VllmConfig:
    if vllm.__version__.partition("+")[0] != RELEASE:
        raise StartError(f"rollserve needs vLLM {RELEASE}, and {vllm.__version__} is installed")
    on_cpu = current_platform.is_cpu()
    if settings.expert_adapters and (on_cpu or settings.engine_args.get("enable_expert_parallel")):
        raise StartError("vLLM adapts experts only on a GPU, and without enable_expert_parallel")
    processes.prepare(settings.engine_args)
    if on_cpu:
        cores = sorted(os.sched_getaffinity(0))
        binding = cpu_binding(cores, replica, settings.most_replicas, settings.tensor_parallel_size)
        processes.prepare_cpu(binding)

    mends = patches.select(families.model_type(folder), on_cpu)
    given = engine_arguments(settings, folder, on_cpu)
    overrides, places = given.get("hf_overrides") or {}, {patches.PATCHES[e].place for e in mends}
    if patches.Place.CONFIG in places or "rope" in repr(overrides):
        given["hf_overrides"] = partial(_mend_config, overrides, mends)
    replays = bool(given.pop("enable_return_routed_experts", False))  # Our runner does that.
    _fit_to_model(arguments := AsyncEngineArgs(**given), settings)
    kernels, bursts = settings.tuned and _has_kernels(), settings.tuned and settings.drafts
    options = Options(
        mends, kernels, bursts, settings.expert_adapters, replays, settings.full_weights
    )
    # This is part of the key of vLLM's cache of compiled models, as it must be.
    arguments.additional_config = arguments.additional_config | {KEY: options._asdict()}
    # The context picks default batch sizes. This one gives those of `vllm serve`.
    config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    _check(config, settings)
    config.scheduler_config.policy = "fcfs"
    config.cache_config.kv_sharing_fast_prefill = kernels and not replays and _has_tail(config)
    if settings.tuned and not (config.speculative_config or "cudagraph" in repr(given)):
        _capture_prefills(config)
    if config.structured_outputs_config.backend == "auto":
        config.structured_outputs_config.backend = grammars.BACKEND
    # Inductor pads a product's columns where that times faster. vLLM's experts then read their
    # router's logits as if they had no gaps, and take the wrong tokens.
    config.compilation_config.inductor_compile_config["shape_padding"] = False
    if config.model_config.dtype == torch.float32:  # Triton would multiply with 10-bit mantissas.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    return config


def _capture_prefills(config: VllmConfig) -> None:
    """vLLM's CUDA graphs end at 512 tokens, and a step with an agent's turn is larger. Launching it
    kernel by kernel takes longer than running it. Fewer graphs in between make up for the new ones.
    """
    compilation, ranks = config.compilation_config, config.parallel_config.tensor_parallel_size
    light = _GRAPH_WORK * ranks // config.model_config.get_hidden_size() ** 2
    most = min(config.scheduler_config.max_num_batched_tokens, max(_GRAPH_TOKENS, light))
    if stock := compilation.cudagraph_capture_sizes:
        kept = {size for size in stock if size <= 128 or size % (16 if size < 256 else 32) == 0}
        larger = [*range(128, 2048, 128), *range(2048, 4096, 512), *range(4096, 8193, 1024)]
        larger = [size for size in larger if size <= most]
        compilation.cudagraph_capture_sizes = sizes = sorted({*kept, stock[-1], *larger})
        compilation.max_cudagraph_capture_size = sizes[-1]


def _has_tail(config: VllmConfig) -> bool:
    """Whether a prefill can skip the layers that only read other layers' KV."""
    model, text = config.model_config, config.model_config.hf_text_config
    shares = text.model_type == "gemma4_text" and text.num_kv_shared_layers
    whole = config.speculative_config or model.is_mm_prefix_lm
    return bool(shares and not whole and not vllm.envs.VLLM_USE_BREAKABLE_CUDAGRAPH)


def _has_kernels() -> bool:
    on_hopper = current_platform.is_cuda() and current_platform.is_device_capability(_HOPPER)
    return bool(on_hopper and not vllm.envs.VLLM_BATCH_INVARIANT)


def _fit_to_model(arguments: Any, settings: Settings) -> None:
    model, given = arguments.create_model_config(), settings.engine_args
    if given.get("enable_return_routed_experts") and not model.is_moe:
        raise StartError("enable_return_routed_experts needs a mixture of experts")
    if model.max_model_len > (exact := families.exact_length(model.hf_text_config) or math.inf):
        if isinstance(settings.max_model_len, int):
            raise StartError(
                f"with this model's RoPE, a max_model_len above {exact} gives other logprobs than "
                "transformers does. Lower it, or give both a RoPE that is the same at every length."
            )
        arguments.max_model_len = exact
    if model.is_hybrid:
        arguments.prefix_match_unit = given.get("prefix_match_unit", _HYBRID_PREFIX_TOKENS)
    heads = {
        model.model_arch_config[at].head_size for at in range(model.get_total_num_hidden_layers())
    }
    if len(heads) > 1 and current_platform.is_cuda() and "attention" not in repr(given.keys()):
        arguments.attention_backend = "TRITON_ATTN"  # vLLM would take FlashAttention 4, untested.
        halves = model.dtype != torch.float32 and arguments.kv_cache_dtype == "auto"
        if _has_kernels() and halves and min(heads) <= _FLASH_HEAD and not model.is_mm_prefix_lm:
            windows = {"sliding_window": "FLASH_ATTN"}
            arguments.attention_config = AttentionConfig(backend_per_kind=windows)
    if model.is_mm_prefix_lm and current_platform.is_cpu():  # See patches/cpu.py.
        arguments.enable_chunked_prefill = False
    if not arguments.enable_lora:
        return
    has_stock_gpu_kernels = current_platform.is_cuda() and not (settings.tuned and _has_kernels())
    if not supports_lora(kind := get_model_cls(model)):
        _log.warning("vLLM has no LoRA for %s, so only the base is served", settings.model)
        arguments.enable_lora = False
    elif model.dtype == torch.float32 and has_stock_gpu_kernels:  # Those take only 16 bits.
        raise StartError(
            "on a GPU, adapters in float32 need the tuned path and a Hopper card. Choose another "
            "dtype, or a max_loras of 0."
        )
    elif not arguments.language_model_only:
        # A tower that is compiled, or in CUDA graphs, would keep the adapter it first ran with.
        compiled = "mm_encoder" in repr(given.get("compilation_config"))
        adapts = getattr(kind, "supports_tower_connector_lora", False) and not compiled
        arguments.enable_tower_connector_lora = given.get("enable_tower_connector_lora", adapts)


def _check(config: VllmConfig, settings: Settings) -> None:
    if settings.expert_adapters and "mxfp4" not in (config.model_config.quantization or "mxfp4"):
        raise StartError(
            "expert_adapters needs a model that is not quantized, or is in MXFP4: vLLM would "
            "give the adapters their inputs without the scales"
        )
    if (
        settings.expert_adapters
        and config.model_config.quantization
        and settings.tensor_parallel_size > 1
    ):
        raise StartError(
            "expert_adapters in MXFP4 needs a tensor_parallel_size of 1: vLLM pads each rank's "
            "share of the experts, and would cut their adapters elsewhere"
        )


def _mend_config(overrides: dict[str, Any], mends: list[str], config: Any) -> Any:
    """vLLM takes either the user's values or a function, which it first tries on a dummy."""
    if config.model_type.startswith("dummy_"):
        config.model_type = overrides.get("model_type", config.model_type)
        return config
    override(config, overrides)
    patches.apply(mends, patches.Place.CONFIG, config)
    return config


def describe_subject(config: VllmConfig, settings: Settings, checkpoint: Checkpoint) -> Subject:
    """For the self-check's reference."""
    model, given = config.model_config, settings.engine_args
    usual, longest = _CPU_PROBE_TOKENS if current_platform.is_cpu() else _GPU_PROBE_TOKENS
    sees = families.max_images(settings, checkpoint.folder)
    return Subject(
        fingerprint=checkpoint.identity.fingerprint,
        overrides=given.get("hf_overrides") or {},
        dtype=str(model.dtype).removeprefix("torch."),
        fp8=bool(model.quantization) and "mxfp4" not in model.quantization,
        fp8_cache=config.cache_config.cache_dtype.startswith("fp8"),
        longest=min(longest, model.max_model_len - 1),
        usual=usual,
        adapters=config.lora_config is not None,
        experts=settings.expert_adapters,
        images=(given.get("mm_processor_kwargs") or {}) if sees else None,
        trust_remote_code=settings.trust_remote_code,
    )
