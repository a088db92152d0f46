"""Our subclass of vLLM's Model Runner V2, on a GPU and on a CPU alike."""

import copy
from typing import Any

import numpy as np
import torch
from vllm.platforms import current_platform
from vllm.v1.worker.cpu.model_runner import CPUModelRunner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rollserve.engine.messages import Options, StepKind, StepPlan, StepReport
from rollserve.engine.runner import bursts, recurrent
from rollserve.engine.runner.adapters import Adapters, WorkerAdapters
from rollserve.engine.runner.attention import SharedPages
from rollserve.engine.runner.drafts import Drafts
from rollserve.engine.runner.long_lists import LongLists
from rollserve.engine.runner.masks import Masks
from rollserve.engine.runner.output import BurstResult, StepOutput
from rollserve.engine.runner.routes import Routes
from rollserve.engine.runner.sampler import Sampler
from rollserve.engine.runner.scoring import Scorer
from rollserve.engine.runner.tools import Mark

_Stock: Any = CPUModelRunner if current_platform.is_cpu() else GPUModelRunner


class ModelRunner(_Stock):
    def __init__(self, config: Any, device: torch.device) -> None:
        super().__init__(config, device)
        self.options = Options.of(config)
        self.adapters: Adapters | None = None
        self.drafts: Drafts | None = None
        self.routes: Routes | None = None
        self._scorer, self._masks = Scorer(self._logits_of), Masks()
        self._plan, self._report, self._ended = StepPlan(), StepReport(), Mark(device)
        self._trims_tail = False
        """Whether only each sample's last token goes through the model's tail in this step. That is
        its last layers, if they write no KV, and vLLM calls this a fast prefill."""

    @property
    def takes_bursts(self) -> bool:
        return self.options.bursts and bursts.covers(self)

    @property
    def kernels(self) -> list[str]:
        running = {
            "attention": self.pages,
            "delta_rule": any(type(each) is recurrent.DeltaNet for each in self.model.modules()),
            "lora": self.adapters is not None and self.adapters.with_kernels,
            "sampler": self.options.kernels and isinstance(self.sampler, Sampler),
            "drafts": self.takes_bursts and self.drafts,
        }
        return [name for name, runs in running.items() if runs]

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.speculative_config is None:  # A draft model is verified with vLLM's own sampler.
            self.sampler: Any = Sampler(self, self.options.kernels)
        self.sampler.logits_processors[0] = LongLists(self.vllm_config, self.req_states)
        if self.adapters is not None:
            self.adapters.tower.take_over_encoding(self)
        # Recurrent state cannot take a draft back.
        has_state = self.model_config.is_hybrid or self.model_config.is_attention_free
        if self.options.bursts and self.options.kernels and not has_state:
            self.drafts = Drafts(self.req_states)

    def load_lora_model(self, model: Any, config: Any, device: torch.device) -> Any:
        self.lora_manager = WorkerAdapters(config, device, model.embedding_modules)
        model = self.lora_manager.create_lora_manager(model, config)
        self.adapters = self.lora_manager._adapter_manager
        return model

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self.pages = SharedPages(self)
        self.routes = Routes(self) if self.options.routing_replay else None
        if self.cache_config.mamba_cache_mode == "align" and self.speculative_config is None:
            recurrent.skip_idle_copies(self.model_state, self.cache_config.mamba_block_size)

    def capture_model(self, **kwargs: Any) -> int:
        self.pages.clear()
        return int(super().capture_model(**kwargs))

    def prepare_dummy_attn(self, *args: Any) -> Any:
        self.pages.clear()
        return super().prepare_dummy_attn(*args)

    def execute_model(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        self._plan = getattr(step, "rollserve", None) or StepPlan()  # A warm-up has none.
        if self._plan.kind is not StepKind.BURST:
            return super().execute_model(step, *args, **kwargs)
        step = copy.copy(step)
        step.total_num_scheduled_tokens = 0  # vLLM then only updates its samples and their blocks.
        super().execute_model(step)
        return None

    def add_requests(self, step: Any) -> None:
        super().add_requests(step)
        for new in step.scheduled_new_reqs:
            slot = self.req_states.req_id_to_index[new.req_id]
            self.pages.append(slot, new.block_ids, overwrite=True)
            self._scorer.add(slot, new)
        if self.drafts is not None:
            self.drafts.add(step.scheduled_new_reqs)

    def update_requests(self, step: Any) -> None:
        super().update_requests(step)
        if self.routes is not None:
            self.routes.begin_step(step)
        slots, running = self.req_states.req_id_to_index, step.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if blocks is not None:
                self.pages.append(slots[name], blocks)
        for name, blocks in self._plan.blocks:
            self.block_tables.append_block_ids(slots[name], blocks, overwrite=False)
            self.pages.append(slots[name], blocks)

    def prepare_attn(self, batch: Any) -> Any:
        """vLLM has put the samples with one new token first."""
        slots, new = batch.idx_mapping_np, batch.num_scheduled_tokens
        if self._scorer.wants(batch) or getattr(self.adapters, "needs_stock_routing", False):
            batch.fast_prefill = None
        self._trims_tail = batch.fast_prefill is not None
        lengths = batch.num_computed_tokens_np + new - self._plan.pending_drafts
        self.pages.plan(slots, lengths, int((new > 1).sum()), self._trims_tail)
        return super().prepare_attn(batch)

    def route_adapters(self, names: list[str], slots: Any, width: int) -> None:
        """For a burst, in which each sample has `width` tokens with logits."""
        self._trims_tail = False
        _, by_token, requests = self.lora_state.make_lora_inputs(names, slots, width)
        self._set_active_loras(by_token[::width], by_token, requests)
        self._route_logits(slots, width)

    def _set_active_loras(self, by_sample: Any, by_token: Any, requests: Any, *rest: Any) -> None:
        assert self.adapters is not None
        if self.adapters.needs_stock_routing:  # That waits for the GPU.
            super()._set_active_loras(by_sample, by_token, requests, *rest)
        else:
            self.lora_manager.set_active_adapters(requests, None)
        self.adapters.route_tokens(by_token, by_sample if self._trims_tail else None)

    def sample(self, hidden: torch.Tensor, batch: Any, *rest: Any) -> Any:
        self._report.scores = self._scorer.score(hidden, batch)
        self._route_logits(batch.idx_mapping_np, np.diff(batch.cu_num_logits_np))
        if self.routes is not None:
            self.routes.note_pass(batch.num_tokens, batch.logits_indices)
        return super().sample(hidden, batch, *rest)

    @torch.inference_mode()
    def sample_tokens(self, grammars: Any) -> Any:
        plan, self._report = self._plan, StepReport()
        names, batch, first, result = list(plan.ends), None, None, None
        self.sampler.masks = self._masks = Masks(self._masks)
        if plan.kind is not StepKind.BURST:
            if self.execute_model_state is None:  # The step has failed, which vLLM reports.
                return None
            batch = self.execute_model_state.input_batch
            names, first = batch.req_ids, super().sample_tokens(grammars)
        if plan.kind is not StepKind.SINGLE:
            idle_from = self._ended if first is None else Mark(self.device)
            slots = [self.req_states.req_id_to_index[name] for name in names]
            burst = bursts.Burst(self, plan, self.sampler.layout(slots))
            began = Mark(self.device)
            result = BurstResult(list(plan.ends), *burst.run(), idle_from, began)
        extras = [self._masks.deliver, *([self.routes.end_step(batch)] if self.routes else [])]
        self._ended = Mark(self.device)
        return StepOutput(first, result, self._report, self._ended, extras)

    def _route_logits(self, slots: Any, counts: Any) -> None:
        if self.adapters is not None:
            self.adapters.ends.route_logits(self.lora_state.lora_ids[slots].repeat(counts))

    def _logits_of(self, hidden: torch.Tensor, slot: int) -> torch.Tensor:
        self._route_logits([slot], 1)
        return self.model.compute_logits(hidden)
