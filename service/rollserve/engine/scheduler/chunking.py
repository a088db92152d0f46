"""Runs in the engine core, and spares it most of what it does for each sequence at each step.

At rollout batch sizes that work keeps the GPU waiting for the host. Nearly every step of a sequence
needs no new block and ends nothing, so it can skip vLLM's bookkeeping and send no output.
"""

import copy
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import PriorityRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.request import RequestStatus

from rollserve.core.tasks import collect_rarely
from rollserve.engine.compat import TAKES_OUR_KERNELS, TAKES_QUIET_STEPS
from rollserve.engine.scheduler.bursts import Bursts
from rollserve.engine.scheduler.chunker import CHUNK_SECONDS, Chunker
from rollserve.engine.scheduler.readers import Readers

_RUNNING = RequestStatus.RUNNING


class _NoNewBlocks:
    @staticmethod
    def get_block_ids(allow_none: bool) -> None:
        return None


class _QuickCache:
    """vLLM's KV cache manager, but for a running request's token that fits in its last block."""

    def __init__(self, manager: Any, block_size: int) -> None:
        self._manager = manager
        self._block_size = block_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def allocate_slots(self, request: Any, count: int, *args: Any, **kwargs: Any) -> Any:
        # At a block's last place, vLLM enters the block in the prefix cache.
        inside = 0 < request.num_computed_tokens % self._block_size < self._block_size - 1
        if inside and count == 1 and request.status is _RUNNING:
            return _NoNewBlocks
        return self._manager.allocate_slots(request, count, *args, **kwargs)


class ChunkingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        collect_rarely()
        # Only the queue goes by priority. vLLM's policy of that name also preempts requests that it
        # has just scheduled, whose blocks are then in the prefix cache but never computed.
        self.waiting = PriorityRequestQueue()
        specs = [type(group.kv_cache_spec) for group in self.kv_cache_config.kv_cache_groups]
        # Windows, recurrent state, drafts and connectors all have work to do at every step.
        busy = self.vllm_config.speculative_config or self.connector
        plain = TAKES_QUIET_STEPS and specs == [FullAttentionSpec] and not busy
        asynchronous = isinstance(self, AsyncScheduler)
        self._bursts = Bursts(self, asynchronous) if plain and TAKES_OUR_KERNELS else None
        if plain:
            self.kv_cache_manager: Any = _QuickCache(self.kv_cache_manager, self.block_size)
        self._chunker = Chunker(plain, self.max_model_len, asynchronous)
        sizes = self.scheduler_config
        splits = plain and sizes.enable_chunked_prefill and not sizes.disable_chunked_mm_input
        self._readers = Readers(self.max_num_scheduled_tokens) if splits else None
        self._stats_at = 0.0

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        self._chunker.open(request)
        if self._readers is not None:
            self._readers.open(request)
        if self._bursts is not None:
            self._bursts.interrupt()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._readers is not None:
            self.max_num_scheduled_tokens: int = self._readers.step_tokens(len(self.running))
        if self._bursts is None:
            return super().schedule(*args, **kwargs)
        if (output := self._bursts.schedule()) is None:
            self._bursts.note_step(output := super().schedule(*args, **kwargs))
        return output

    def finish_requests(self, *args: Any, **kwargs: Any) -> Any:
        finished = super().finish_requests(*args, **kwargs)
        self._chunker.drop_finished()
        return finished

    def _get_routed_experts(self, _: Any) -> None:
        """They are fetched from the worker, with each chunk."""

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        """Statistics would be a message at every step. Counts add up until they are read."""
        now = time.monotonic()
        if now - self._stats_at < CHUNK_SECONDS and self.running and not any(args):
            return None
        self._stats_at = now
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self._bursts is not None:
            stats.spec_decoding_stats, self._bursts.stats = self._bursts.stats, None
        return stats

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if self._bursts is not None:
            self._bursts.settle(scheduler_output, model_runner_output)
        rest, without_logprobs = copy.copy(scheduler_output), copy.copy(model_runner_output)
        rest.num_scheduled_tokens = self._chunker.begin_step(
            scheduler_output.num_scheduled_tokens, model_runner_output
        )
        without_logprobs.logprobs = None
        step = super().update_from_output(rest, without_logprobs)
        self._chunker.end_step(step)
        return step


class AsyncChunkingScheduler(ChunkingScheduler, AsyncScheduler):
    pass
