"""vLLM's metrics, as far as they mean what their names say under our scheduler."""

from types import SimpleNamespace
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import Metric

from rollserve.core.limits import DRAFTS

# This one has a series for each set of adapters that ever ran, so it grows with every push.
_ENDLESS = {"vllm:lora_requests_info"}
# These take an output for a step, which a chunk is not.
_PER_STEP = {"vllm:inter_token_latency_seconds", "vllm:iteration_tokens_total"}


def count_drafts(llm: Any) -> None:
    """vLLM has metrics for drafts, which it keeps only with a `speculative_config`."""
    for each in llm.logger_manager.stat_loggers if llm.logger_manager else []:
        if off := getattr(each, "spec_decoding_prom", None):
            config, names = SimpleNamespace(num_speculative_tokens=DRAFTS), ["model_name", "engine"]
            each.spec_decoding_prom = type(off)(config, names, each.per_engine_labelvalues)


def collect() -> list[Metric]:
    for family in (families := [*REGISTRY.collect()]):
        if family.name in _ENDLESS:
            collectors = REGISTRY._names_to_collectors  # noqa: SLF001 - Prometheus's, not vLLM's.
            collectors[family.name].clear()  # type: ignore[attr-defined]
    hidden = _ENDLESS | _PER_STEP
    return [each for each in families if each.name.startswith("vllm:") and each.name not in hidden]
