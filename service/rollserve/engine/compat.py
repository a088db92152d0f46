"""All that differs between the releases of vLLM. Each note names the one that ends a difference."""

import inspect
import os
import pkgutil
import re
from types import SimpleNamespace
from typing import Any

import vllm
from vllm.platforms import current_platform

from rollserve.core.inputs import ModelInput
from rollserve.core.limits import DRAFTS
from rollserve.errors import StartError
from rollserve.settings import Settings

NAME: str = vllm.__version__
_RELEASE = tuple(map(int, re.findall("[0-9]+", NAME)[:2]))
_OLDEST = (0, 13)

# Quiet steps stand in for vLLM's own bookkeeping, which may gain a duty without any name changing.
# A release joins once its scheduler has been read and test_chunking.py passes on it.
TAKES_QUIET_STEPS = _RELEASE in {(0, 20), (0, 32)}
# They replace methods of vLLM's model runner. A release joins once `make test-gpu` passes on it.
TAKES_OUR_KERNELS = _RELEASE == (0, 20)
COUNTS_TOKENS_IN_FLIGHT = _RELEASE >= (0, 32)
# Its CPU kernels for that are missing until 0.20, and still lose the temperature in 0.32.
CPU_SPECULATES = False

_TUNED_PATH_NEEDS = {
    "vllm.lora.lora_model:LoRAModel.from_lora_tensors": "device dtype weights_mapper",
    "vllm.lora.model_manager:LoRAModelManager": "activate_adapter add_adapter device lora_config",
    "vllm.lora.peft_helper:PEFTHelper": "from_local_dir",
    "vllm.utils.platform_utils": "is_pin_memory_available",
    "vllm.v1.core.sched.async_scheduler": "AsyncScheduler",
    "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens",
    "vllm.v1.core.sched.request_queue": "PriorityRequestQueue",
    "vllm.v1.core.sched.scheduler:Scheduler": "add_request block_size connector finish_requests "
    "kv_cache_config kv_cache_manager make_stats max_model_len running update_from_output waiting",
    "vllm.v1.engine:EngineCoreOutput": "events finished new_logprobs new_token_ids",
    "vllm.v1.engine:EngineCoreOutputs": "finished_requests outputs scheduler_stats",
    "vllm.v1.kv_cache_interface": "FullAttentionSpec",
    "vllm.v1.outputs:LogprobsLists": "cu_num_generated_tokens logprob_token_ids logprobs",
    "vllm.v1.outputs:ModelRunnerOutput": "logprobs prompt_logprobs_dict req_id_to_index",
    "vllm.v1.spec_decode.metrics": "SpecDecodingStats",
    "vllm.v1.request:Request": "append_output_token_ids client_index is_finished max_tokens "
    "num_computed_tokens num_output_placeholders use_structured_output",
}


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


# What vLLM raises for a caller's mistake. By 0.32, most of that is no ValueError.
REFUSALS = (ValueError, _find("vllm.exceptions:VLLMClientError") or ValueError)


def check_settings(settings: Settings) -> None:
    if settings.speculative_config and current_platform.is_cpu() and not CPU_SPECULATES:
        raise StartError(f"speculative_config needs a GPU: on a CPU, vLLM {NAME} gets it wrong")
    for option, wanted, since in (
        ("rollserve", True, _OLDEST),
        ("max_model_len=auto", settings.max_model_len == "auto", (0, 14)),
        # Earlier releases cannot reload a layer that they have quantized or repacked.
        ("full_weights", settings.full_weights, (0, 17)),
        # Earlier releases ignore some sampling fields when they speculate, or are unchecked.
        ("speculative_config", settings.speculative_config, (0, 20)),
    ):
        if wanted and since > _RELEASE:
            raise StartError(f"{option} needs vLLM {since[0]}.{since[1]} or later, not {NAME}")


def tuned_path_lacks() -> str | None:
    """The first thing that the tuned path relies on and this vLLM does not have."""
    for place, names in _TUNED_PATH_NEEDS.items():
        if (owner := _find(place)) is None:
            return place
        for name in names.split():
            if not _has(owner, name):
                return f"{place}.{name}"
    return None


def _has(owner: Any, name: str) -> bool:
    """As an attribute, a field, a parameter, or something that the constructor sets."""
    if inspect.isroutine(owner):
        return name in inspect.signature(owner).parameters
    constructor = getattr(inspect.unwrap(owner.__init__), "__code__", None)
    return hasattr(owner, name) or name in getattr(constructor, "co_names", ())


def limit_cpu_cache(arguments: dict[str, Any]) -> None:
    if _RELEASE < (0, 20):  # Until 0.20, a CPU ignores the argument and takes half of the memory.
        gibibytes = max(1, arguments["kv_cache_memory_bytes"] // 2**30)
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", str(gibibytes))


def keep_loaded_biases() -> None:
    """Where vLLM quantizes a layer as it loads, it makes all of the layer's tensors anew.

    Until 0.32 that includes a bias which it has already loaded, and which then holds anything.
    """
    meta = _find("vllm.model_executor.model_loader.reload.meta")
    if meta is not None and _RELEASE < (0, 32):
        make = meta.materialize_meta_tensor
        meta.materialize_meta_tensor = lambda tensor: make(tensor) if tensor.is_meta else tensor


def start_without_expert_adapters() -> None:
    """vLLM refuses all LoRA on a mixture of experts that does not say how to adapt its experts.

    They are left out anyway, so any answer will do.
    """
    lora = _find("vllm.lora.utils")
    if find := getattr(lora, "get_moe_expert_mapping", None):
        lora.get_moe_expert_mapping = lambda model: find(model) or [("", "unused", 0, "")]


def count_drafts(llm: Any) -> None:
    """vLLM has metrics for them, which it keeps only with a `speculative_config`."""
    for each in llm.logger_manager.stat_loggers if llm.logger_manager else []:
        if off := getattr(each, "spec_decoding_prom", None):
            config, names = SimpleNamespace(num_speculative_tokens=DRAFTS), ["model_name", "engine"]
            each.spec_decoding_prom = type(off)(config, names, each.per_engine_labelvalues)


def engine_prompt(given: ModelInput, cache_salt: str | None) -> dict[str, Any]:
    prompt: dict[str, Any] = {"prompt_token_ids": given.token_ids.tolist()}
    if _RELEASE >= (0, 17):  # This spares it being rendered.
        prompt["type"] = "token"
    return prompt if cache_salt is None else prompt | {"cache_salt": cache_salt}


def sampling_params(**fields: Any) -> Any:
    if _RELEASE >= (0, 14):
        fields["skip_clone"] = True
    # Some releases before 0.20 lack it.
    if _RELEASE < (0, 20) and fields.pop("thinking_token_budget") is not None:
        raise ValueError(f"thinking_token_budget needs vLLM 0.20 or later, not {NAME}")
    return vllm.SamplingParams(**fields)


def for_reasoning_parser(variables: dict[str, Any]) -> dict[str, Any]:
    """Arguments of `generate`. Until 0.20, a grammar's parser knows nothing of the request."""
    arguments = {"reasoning_parser_kwargs": {"chat_template_kwargs": variables}}
    return arguments if _RELEASE >= (0, 20) else {}


def name_mapper(model: Any) -> Any:
    """From transformers' names for modules to vLLM's, or None if they are the same."""
    mapper: Any = getattr(model, "hf_to_vllm_mapper", None)
    # By 0.32, the model's own also fuses q_proj into qkv_proj.
    return mapper.get_rename_mapper() if hasattr(mapper, "get_rename_mapper") else mapper


def value_head_size(layer: Any) -> int:
    return int(getattr(layer, "v_head_size", layer.head_size))  # They are one until 0.14.


def draft_model(runner: Any) -> Any:
    if hasattr(runner, "get_draft_model"):
        return runner.get_draft_model()
    return runner.drafter.model  # In 0.20.


def chat_request(**fields: Any) -> Any:
    kind = _find("vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest")
    kind = kind or _find("vllm.entrypoints.openai.protocol:ChatCompletionRequest")  # Until 0.15.
    return kind(**fields)


def tool_parser(kind: Any, tokenizer: Any, request: Any) -> Any:
    if "tools" in inspect.signature(kind).parameters:
        return kind(tokenizer, request.tools)
    return kind(tokenizer)  # Until 0.19.
