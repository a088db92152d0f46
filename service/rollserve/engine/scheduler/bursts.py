"""Schedules several decode steps at once, with drafts, while the batch only shrinks.

A series of bursts begins and ends with nothing in flight. During it the worker's device knows where
each sample is, the scheduler learns that from each output, and vLLM's runner is told at the end.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from rollserve.core.limits import DRAFT_CONTEXT, DRAFTS
from rollserve.engine.scheduler.pace import Pace
from rollserve.engine.translate import SCOPE_ARGUMENT

# The GPU idles at both ends of a series, for longer with more rows, so those must be calm longer.
_CALM_STEPS, _ROWS_PER_CALM_STEP = 2, 16


@dataclass(slots=True)
class Burst:
    """Without steps it runs nothing, and only lets the one before it arrive."""

    steps: int = 0
    drafts: int = 0
    limits: dict[str, int] = field(default_factory=dict)
    """The positions that each request may compute."""
    tokens: dict[str, list[int]] = field(default_factory=dict)
    """To begin a series, what the drafter has not seen. To end it, what was drawn in it."""


class Bursts:
    def __init__(self, scheduler: Any, asynchronous: bool) -> None:
        self.stats: SpecDecodingStats | None = None
        self._scheduler = scheduler
        self._cache = scheduler.kv_cache_manager
        self._placeholders = int(asynchronous)
        self._pace = _make_pace(scheduler.vllm_config)
        self._calm = 0
        self._in_flight: deque[Burst] = deque()
        self._series: dict[str, int] = {}
        """Each request's length when it began."""

    def interrupt(self) -> None:
        self._calm = 0

    def schedule(self) -> SchedulerOutput | None:
        """None leaves the step to vLLM."""
        running, series = self._scheduler.running, self._series
        if not (wanted := self._is_calm()) and not series:
            return None
        if wanted and (series or not self._in_flight) and (output := self._next_burst()):
            return output
        if self._in_flight:
            return _carrying(Burst())
        self._calm, self._series = 0, {}
        if not series:
            return None
        drawn = {each.request_id: each.all_token_ids[series[each.request_id] :] for each in running}
        return _carrying(Burst(tokens=drawn))

    def note_step(self, output: SchedulerOutput) -> None:
        """One of vLLM's own."""
        count, requests = output.total_num_scheduled_tokens, self._scheduler.requests
        for new in output.scheduled_new_reqs:  # What was cached, the drafter has seen before.
            requests[new.req_id].rollserve_learned = new.num_computed_tokens
        decodes = count == len(output.num_scheduled_tokens) and not output.scheduled_new_reqs
        self._calm = self._calm + 1 if decodes and not output.preempted_req_ids else 0
        if count:
            self._in_flight.append(Burst())

    def settle(self, output: SchedulerOutput, model_output: Any) -> None:
        """Leaves each request as if its tokens had been scheduled one by one."""
        if not output.num_scheduled_tokens or not (burst := self._in_flight.popleft()).steps:
            return
        requests = self._scheduler.requests
        for name, tokens in zip(model_output.req_ids, model_output.sampled_token_ids, strict=True):
            if (request := requests.get(name)) is not None:
                request.num_computed_tokens += len(tokens)
                request.num_output_placeholders += len(tokens) * self._placeholders
                request.rollserve_learned = request.num_computed_tokens + 1
        right, (idle, busy) = model_output.rollserve_right, model_output.rollserve_seconds
        tokens = len(burst.limits) * (1 + burst.drafts)
        self._pace.note(tokens, busy / burst.steps, idle, right)
        if burst.drafts:
            self.stats = stats = self.stats or SpecDecodingStats.new(DRAFTS)
            stats.num_drafts += sum(right)
            stats.num_draft_tokens += sum(right) * burst.drafts
            for place in range(burst.drafts):
                stats.num_accepted_tokens += (accepted := sum(right[place + 1 :]))
                stats.num_accepted_tokens_per_pos[place] += accepted

    def _is_calm(self) -> bool:
        scheduler, running = self._scheduler, self._scheduler.running
        if self._calm < _CALM_STEPS + len(running) // _ROWS_PER_CALM_STEP or not running:
            return False
        if self._series:  # The room that a request has left may be enough for one that waits.
            return not scheduler.waiting or len(running) == len(self._series)
        if scheduler.skipped_waiting or not all(map(_takes_bursts, running)):
            self._calm = 0
        return self._calm > 0

    def _next_burst(self) -> SchedulerOutput | None:
        scheduler, running = self._scheduler, self._scheduler.running
        steps, drafts = self._pace.choose(len(running))
        rooms = [
            min(each.num_prompt_tokens + each.max_tokens, scheduler.max_model_len) - each.num_tokens
            for each in running
        ]
        steps = min(steps, max(rooms) - sum(each.steps for each in self._in_flight))
        burst = Burst(steps, drafts)
        ahead = sum(each.steps * (1 + each.drafts) for each in [*self._in_flight, burst])
        counts = [min(room, ahead) for room in rooms]
        if steps <= 0 or (blocks := self._allocate(counts)) is None:
            return None
        for request, count in zip(running, counts, strict=True):
            burst.limits[request.request_id] = request.num_computed_tokens + count
        if not self._series:
            for each in running:
                self._series[each.request_id] = each.num_tokens
                first = max(0, each.rollserve_learned - DRAFT_CONTEXT)
                burst.tokens[each.request_id] = each.all_token_ids[first:]
        output = _carrying(burst)
        output.num_scheduled_tokens = scheduled = dict.fromkeys(burst.limits, 1)
        output.scheduled_cached_reqs = scheduler._make_cached_request_data(
            running, [], scheduled, {}, blocks
        )
        output.finished_req_ids, scheduler.finished_req_ids = scheduler.finished_req_ids, set()
        self._in_flight.append(burst)
        return output

    def _allocate(self, counts: list[int]) -> dict[str, Any] | None:
        """For so many more tokens of each running request, or else nothing."""
        scheduler, short, missing = self._scheduler, [], 0
        cache, size = self._cache, scheduler.block_size
        for request, count in zip(scheduler.running, counts, strict=True):
            held = len(cache.get_blocks(request.request_id).blocks[0])
            if (lack := (request.num_computed_tokens + count - 1) // size + 1 - held) > 0:
                short.append((request, count))
                missing += lack
        if missing > cache.block_pool.get_num_free_blocks():
            return None
        none = cache.empty_kv_cache_blocks
        return {each.request_id: none for each in scheduler.running} | {
            request.request_id: cache.allocate_slots(request, 1, num_lookahead_tokens=count - 1)
            for request, count in short
        }


def _takes_bursts(request: Any) -> bool:
    left = request.num_tokens + request.num_output_placeholders - request.num_computed_tokens
    return bool(left == 1) and SCOPE_ARGUMENT in (request.sampling_params.extra_args or ())


def _carrying(burst: Burst) -> SchedulerOutput:
    output = SchedulerOutput.make_empty()
    output.rollserve_burst = burst
    output.total_num_scheduled_tokens = 1  # Or else the engine core would sleep.
    return output


def _make_pace(config: Any) -> Pace:
    sizes, model = config.scheduler_config, config.model_config.hf_text_config
    graphs = config.compilation_config.max_cudagraph_capture_size or sizes.max_num_seqs
    active = getattr(model, "num_experts_per_tok", None)
    share = active / max(active, config.model_config.get_num_experts()) if active else 1
    return Pace(min(graphs, sizes.max_num_seqs, sizes.max_num_batched_tokens), share)
