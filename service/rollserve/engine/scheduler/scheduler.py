"""vLLM's scheduler, with bursts of decode steps and with outputs that leave in chunks.

At rollout batch sizes, what vLLM does for each sample at each step keeps the GPU waiting for the
host. Nearly every such step needs no new KV block and ends nothing, so it can skip that work.
"""

import copy
import math
import time
from functools import partial
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import PriorityRequestQueue
from vllm.v1.request import RequestStatus

from rollserve.core.tasks import collect_rarely
from rollserve.engine import patches
from rollserve.engine.messages import Ask, Options
from rollserve.engine.scheduler.bursts import BurstPlanner
from rollserve.engine.scheduler.chunker import CHUNK_SECONDS, Chunker
from rollserve.engine.scheduler.siblings import Siblings
from rollserve.engine.scheduler.streams import LiveStreams


class Scheduler(AsyncScheduler):
    """It also serves synchronous scheduling, where nothing is in flight when it schedules."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        patches.apply(Options.of(self.vllm_config).patches, patches.Place.CORE)
        collect_rarely()
        # Only the queue goes by priority. vLLM's policy of that name also preempts requests that it
        # has just scheduled, whose blocks are then in the prefix cache but never computed.
        self.waiting = PriorityRequestQueue()
        groups, cache = self.kv_cache_config.kv_cache_groups, self.kv_cache_manager
        block = math.gcd(*(group.kv_cache_spec.block_size for group in groups))
        # Draft models and KV connectors have work to do at every step.
        quiet = not (self.num_spec_tokens or self.connector)
        if quiet:
            cache.allocate_slots = partial(_allocate, cache, cache.allocate_slots, block)
        self._bursts = BurstPlanner(self, block)
        self._chunker = Chunker(quiet, self.max_model_len)
        sizes = self.scheduler_config
        splits = sizes.enable_chunked_prefill and not sizes.disable_chunked_mm_input
        self._streams = LiveStreams(self.max_num_scheduled_tokens, splits)
        self._siblings: Siblings | None = None
        self._stats_at = 0.0

    def add_request(self, request: Any) -> None:
        request.rollserve = Ask.of(request.sampling_params)
        super().add_request(request)
        self._chunker.open(request)
        self._streams.open(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self.max_num_scheduled_tokens: int = self._streams.step_tokens(len(self.running))
        continues_prefill = bool(self._inflight_prefills)
        if self.need_mamba_block_aligned_split and self.cache_config.enable_prefix_caching:
            self._siblings = Siblings(self._inflight_prefills, self.hash_block_size)
        step = super().schedule(*args, **kwargs)
        step.rollserve = self._bursts.plan(step, continues_prefill or bool(step.scheduled_new_reqs))
        return step

    def _handle_blocked_waiting_request(self, request: Any) -> bool:
        may_start = self._siblings is None or self._siblings.may_start(request)
        return may_start and bool(super()._handle_blocked_waiting_request(request))

    def update_from_output(self, step: Any, output: Any) -> Any:
        positions = self._bursts.settle(step, output)
        step, without_logprobs = copy.copy(step), copy.copy(output)
        step.num_scheduled_tokens = self._chunker.take_quiet(positions, output)
        without_logprobs.logprobs = None
        by_client = super().update_from_output(step, without_logprobs)
        self._chunker.release(by_client)
        return by_client

    def finish_requests(self, *args: Any, **kwargs: Any) -> Any:
        finished = super().finish_requests(*args, **kwargs)
        self._chunker.drop(finished)
        return finished

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        """Statistics would be a message at every step. Counts add up until they are read."""
        now = time.monotonic()
        if now - self._stats_at < CHUNK_SECONDS and self.running and not any(args):
            return None
        self._stats_at = now
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and (drafts := self._bursts.take_stats()):
            stats.spec_decoding_stats = drafts
        return stats


def _allocate(cache: Any, stock: Any, block: int, request: Any, count: int, **rest: Any) -> Any:
    """Skips vLLM's allocation for a decoded token that falls inside the sample's last blocks."""
    position = request.num_computed_tokens
    decodes = count == 1 and position >= request.num_prompt_tokens
    if decodes and position % block and request.status is RequestStatus.RUNNING:
        return cache.empty_kv_cache_blocks
    return stock(request, count, **rest)
