"""The `worker_cls` that puts our kernels into vLLM's step, each where it covers the model."""

from typing import Any

import numpy as np
import torch
from vllm.lora.layers import LoRAMappingType
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.worker import gpu_model_runner, gpu_worker

from rollserve.engine.kernels.attention_plan import Ints
from rollserve.engine.worker import attention, bursts
from rollserve.engine.worker.lora import Adapters
from rollserve.engine.worker.sampler import OnePassSampler


class Worker(gpu_worker.Worker):
    def init_device(self) -> None:
        super().init_device()
        self.model_runner = ModelRunner(self.vllm_config, self.device)


class ModelRunner(gpu_model_runner.GPUModelRunner):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._adapters: Adapters | None = None
        self.one_pass: OnePassSampler | None = None
        self._shared_layers: dict[str, Any] = {}
        self._planners: dict[str, attention.Planner] = {}
        self._bursts: bursts.BurstRunner | None = None
        self._burst_output: Any = None

    @property
    def kernels(self) -> list[str]:
        parts = {
            "attention": self._shared_layers,
            "lora": self._adapters,
            "sampler": self.one_pass,
            "drafts": self._bursts,
        }
        return [name for name, part in parts.items() if part]

    @property
    def attends_alone(self) -> bool:
        """Whether all attention is ours, and so follows the lengths on the device by itself."""
        return all(map(self._is_ours, self._attn_group_iterator()))

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.speculative_config is not None:
            return
        if not self.model_config.logits_processors:
            self.one_pass = OnePassSampler(self)
            self.one_pass.warm_up(self.model_config.get_vocab_size(), self.dtype, self.device)
        self._shared_layers = attention.install(self.compilation_config.static_forward_context)

    def load_lora_model(self, *args: Any) -> Any:
        model, config = super().load_lora_model(*args), self.lora_config
        unusual = config.fully_sharded_loras or config.enable_tower_connector_lora
        if not unusual and config.lora_dtype == self.dtype:
            manager = self.lora_manager._adapter_manager
            self._adapters = Adapters(manager, self.max_num_tokens, self.pin_memory)
        return model

    def allow_bursts(self) -> None:
        if self.one_pass is not None and bursts.covers(self):
            self._bursts = bursts.BurstRunner(self)
            self._bursts.warm_up()

    def execute_model(self, step: Any, *rest: Any) -> Any:
        if self._bursts is None or not (burst := getattr(step, "rollserve_burst", None)):
            return super().execute_model(step, *rest)
        self._burst_output = self._bursts.run(step, burst)
        return None

    def sample_tokens(self, *given: Any) -> Any:
        output, self._burst_output = self._burst_output, None
        return output or super().sample_tokens(*given)

    def _set_active_loras(
        self,
        by_sample: tuple[int, ...],
        by_token: tuple[int, ...],
        requests: set[Any],
        kind: LoRAMappingType = LoRAMappingType.LANGUAGE,
    ) -> None:
        if self._adapters is not None and self._adapters.covers_all:
            self.lora_manager.set_active_adapters(requests, None)
        else:
            super()._set_active_loras(by_sample, by_token, requests, kind)
        if self._adapters is not None:
            self._adapters.route(by_token)

    def calculate_reorder_batch_threshold(self) -> None:
        super().calculate_reorder_batch_threshold()
        if self._shared_layers:  # Rows with one token then come first.
            self.reorder_batch_threshold = 1

    def _build_attention_metadata(self, *, num_reqs: int, max_query_len: int, **rest: Any) -> Any:
        built = super()._build_attention_metadata(
            num_reqs=num_reqs, max_query_len=max_query_len, **rest
        )
        lengths = self.optimistic_seq_lens_cpu.numpy()[:num_reqs]
        if max_query_len > 1:
            lengths = lengths[: (np.diff(self.query_start_loc.np[: num_reqs + 1]) > 1).argmax()]
            # A padded step is one CUDA graph, which cannot follow a split that moves.
            if rest.get("num_tokens_padded") or lengths.sum() < attention.WORTH_A_SPLIT_TOKENS:
                return built
        self.share_pages(built[0], lengths)
        return built

    def share_pages(self, built: dict[str, Any], lengths: Ints, width: int = 1) -> None:
        """Gives our kernel the batch's first samples, each as `width` rows of one token."""
        for group in filter(self._is_ours, self._attn_group_iterator()):
            if not built[name := group.layer_names[0]].use_cascade:
                table = self.input_batch.block_table[group.kv_cache_group_id]
                pages = table.get_numpy_array()[
                    : len(lengths), : lengths.max() // table.block_size + 1
                ]
                planner = self._planner(name, table.block_size)
                planner.update(pages.repeat(width, 0), lengths.repeat(width))
                attention.split(built[name], planner.attend, len(lengths) * width)

    def _is_ours(self, group: Any) -> bool:
        # A back end that is derived from this one may give its layers other pages.
        return (
            group.layer_names[0] in self._shared_layers and group.backend is FlashAttentionBackend
        )

    def _planner(self, layer: str, page: int) -> attention.Planner:
        if layer not in self._planners:
            rows = max(self.max_num_reqs, self.compilation_config.max_cudagraph_capture_size or 0)
            impl = self._shared_layers[layer]
            self._planners[layer] = attention.Planner(impl, page, rows, self.device)
        return self._planners[layer]

    def _sample(self, logits: torch.Tensor, drafts: Any) -> Any:
        if self.one_pass is None:
            return super()._sample(logits, drafts)
        self.input_batch.update_async_output_token_ids()
        return self.one_pass(logits)
