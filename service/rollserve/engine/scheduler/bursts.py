"""Extends a step that vLLM has scheduled by a burst: decode steps that do not wait for the host.

Invariants, which are those of vLLM's own asynchronous speculation:

- The worker's device knows where each sample really is. The scheduler counts every position in
  flight as computed, drafts too, and takes the failed ones back when the output arrives.
- KV blocks are allocated up to that count, and freed only below what outputs have confirmed.
- At most one earlier step is in flight when a step is planned.

So a burst leaves nothing behind, and samples may join or leave at any step that vLLM schedules.
"""

from typing import Any

from vllm.v1.request import RequestStatus
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from rollserve.core.limits import DRAFTS
from rollserve.engine.messages import StepKind, StepPlan
from rollserve.engine.scheduler.pace import Pace


class BurstPlanner:
    def __init__(self, scheduler: Any, block: int) -> None:
        """Every KV block begins at a multiple of `block` positions."""
        self._scheduler = scheduler
        self._block = block
        self._pace = _make_pace(scheduler.vllm_config)
        self._pending_drafts = 0
        self._stats: SpecDecodingStats | None = None

    def plan(self, step: Any, prefills: bool) -> StepPlan:
        """Takes a step that vLLM has just scheduled, and counted as computed."""
        kind, samples = self._choose_samples(step, prefills)
        plan = StepPlan(kind, self._pending_drafts)
        if samples:
            self._choose_length(plan, samples, len(samples) / len(step.num_scheduled_tokens))
        if not plan.steps or not self._has_blocks(samples, plan.positions):
            return StepPlan(StepKind.SINGLE, self._pending_drafts)
        self._pending_drafts += plan.steps * plan.drafts
        for request in samples:
            self._advance(request, plan)
        if fresh := self._scheduler._get_new_block_ids_to_zero():
            step.new_block_ids_to_zero = [*(step.new_block_ids_to_zero or ()), *fresh]
        return plan

    def settle(self, step: Any, output: Any) -> dict[str, int]:
        """Takes failed drafts back. Gives the positions that each sample had in flight."""
        plan, positions = step.rollserve, dict(step.num_scheduled_tokens)
        if plan.kind is StepKind.SINGLE:
            return positions
        added, requests = plan.positions, self._scheduler.requests
        for name in plan.ends:
            positions[name] += added
            request = requests.get(name) if plan.drafts else None
            if request is not None and request.status is RequestStatus.RUNNING:
                failed = 1 + added - len(output.sampled_token_ids[output.req_id_to_index[name]])
                request.num_computed_tokens -= failed
                request.num_output_placeholders -= failed
        self._pending_drafts -= plan.steps * plan.drafts
        self._note(plan, output.rollserve)
        return positions

    def take_stats(self) -> SpecDecodingStats | None:
        stats, self._stats = self._stats, None
        return stats

    def _choose_samples(self, step: Any, prefills: bool) -> tuple[StepKind, list[Any]]:
        """Decides the kind of step, and who takes its burst."""
        scheduler = self._scheduler
        has_room = len(scheduler.running) < scheduler.max_num_running_reqs
        more_to_prefill = scheduler._inflight_prefills or (
            prefills and has_room and scheduler.waiting
        )
        if more_to_prefill or step.preempted_req_ids:
            return StepKind.SINGLE, []
        scheduled = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        able = [each for each in scheduled if each.rollserve.bursts]
        if not prefills and len(able) == len(scheduled):
            return StepKind.BURST, able
        return StepKind.MIXED, [
            each for each in able if min(self._owed(each), self._room(each)) > 0
        ]

    def _choose_length(self, plan: StepPlan, samples: list[Any], share: float) -> None:
        """The rest of the batch waits for the burst, so it is shorter the smaller its `share`."""
        may_draft = all(each.rollserve.scope for each in samples)
        steps, drafts = self._pace.choose(len(samples), may_draft)
        scheduled = 1 if plan.kind is StepKind.BURST else 0
        room = min(map(self._room, samples)) + scheduled
        plan.drafts = min(drafts, room - 1)
        further = min(round(steps * share) - 1, max(map(self._owed, samples)))
        plan.steps = min(max(0, further) + scheduled, room // (1 + plan.drafts))

    def _owed(self, request: Any) -> int:
        """The tokens up to `max_tokens` that are not sure to come from the steps in flight."""
        coming = request.num_output_placeholders - self._pending_drafts
        return int(request.max_tokens - request.num_output_tokens - coming)

    def _room(self, request: Any) -> int:
        """A sample may run past `max_tokens` in a burst, but not past the context length."""
        return int(self._scheduler.max_model_len - 1 - request.num_computed_tokens)

    def _block_starts(self, request: Any, positions: int) -> range:
        start = request.num_computed_tokens
        return range(start + -start % self._block, start + positions, self._block)

    def _has_blocks(self, samples: list[Any], positions: int) -> bool:
        cache = self._scheduler.kv_cache_manager
        starts = sum(len(self._block_starts(each, positions)) for each in samples)
        return bool(starts * cache.num_kv_cache_groups <= cache.block_pool.get_num_free_blocks())

    def _advance(self, request: Any, plan: StepPlan) -> None:
        """Allocates as single steps would: vLLM takes a longer run for a prefill of a hybrid."""
        scheduler, added = self._scheduler, plan.positions
        end = request.num_computed_tokens + added
        for position in self._block_starts(request, added):
            _count_up_to(request, position)
            blocks = scheduler.kv_cache_manager.allocate_slots(request, 1)
            if ids := blocks.get_block_ids(allow_none=True):
                plan.blocks.append((request.request_id, ids))
        _count_up_to(request, end)
        request.num_output_placeholders += added
        plan.ends[request.request_id] = end
        if self._owed(request) <= 0:  # It will have ended by the step after the next.
            request.next_decode_eligible_step = scheduler.current_step + 2

    def _note(self, plan: StepPlan, report: Any) -> None:
        tokens, right = len(plan.ends) * (1 + plan.drafts), report.right
        self._pace.note(tokens, report.burst_seconds / plan.steps, report.idle_seconds, right)
        if plan.drafts:
            self._stats = stats = self._stats or SpecDecodingStats.new(DRAFTS)
            stats.num_drafts += sum(right)
            stats.num_draft_tokens += sum(right) * plan.drafts
            for place in range(plan.drafts):
                stats.num_accepted_tokens += (accepted := sum(right[place + 1 :]))
                stats.num_accepted_tokens_per_pos[place] += accepted


def _count_up_to(request: Any, position: int) -> None:
    request.num_in_flight_tokens += position - request.num_computed_tokens
    request.num_computed_tokens = position


def _make_pace(config: Any) -> Pace:
    sizes, model = config.scheduler_config, config.model_config.hf_text_config
    graphs = config.compilation_config.max_cudagraph_capture_size or sizes.max_num_seqs
    active = getattr(model, "num_experts_per_tok", None)
    share = active / max(active, config.model_config.get_num_experts()) if active else 1
    return Pace(min(graphs, sizes.max_num_seqs, sizes.max_num_batched_tokens), share)
