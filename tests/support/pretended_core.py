"""An engine core around a real scheduler. Its model draws a hash of what its KV blocks hold."""

import random
import zlib
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request

from rollserve.core.columns import unpack
from rollserve.engine.messages import KEY, Ask, StepKind, StepPlan, StepReport
from rollserve.engine.runner.output import BurstResult, StepOutput
from rollserve.engine.runner.tools import Mark

BLOCK, WIDTH, END, WRONG = 8, 4, 0, 255


def next_token(context):
    return zlib.crc32(bytes(context)) % 120


class Worker:
    """As on a device, it alone knows where each sample really is."""

    def __init__(self, window):
        self._window, self._chance = window, random.Random(0)
        self._memory, self._samples = {}, {}

    def run(self, step, plan):
        for new in step.scheduled_new_reqs:
            self._samples[new.req_id] = SimpleNamespace(
                blocks=list(new.block_ids[0]),
                tokens=list(new.prefill_token_ids),
                computed=new.num_computed_tokens,
            )
        running = step.scheduled_cached_reqs
        for name, ids in [*zip(running.req_ids, running.new_block_ids, strict=True), *plan.blocks]:
            self._samples[name].blocks += ids[0] if ids else []
        for source, copy in step.kv_cache_block_copies or ():
            self._memory |= {(copy, at): self._memory.get((source, at)) for at in range(BLOCK)}
        first = None if plan.kind is StepKind.BURST else self._step(step.num_scheduled_tokens)
        burst = None if plan.kind is StepKind.SINGLE else self._burst(plan)
        return StepOutput(first, burst, StepReport(), Mark(torch.device("cpu"))).get_output()

    def _step(self, counts):
        rows, drawn = np.zeros((2, len(counts), WIDTH)), []
        for row, (name, count) in enumerate(counts.items()):
            own = self._samples[name]
            self._write(own, own.tokens[own.computed :][:count])
            own.computed += count
            drew = own.computed == len(own.tokens)
            rows[:, row] = self._draw(own) if drew else 0
            drawn.append(own.tokens[-1:] if drew else [])
        arrays = LogprobsLists(rows[0].astype(int), rows[1], rows[0, :, 0].astype(int))
        places = {name: row for row, name in enumerate(counts)}
        output = ModelRunnerOutput(list(counts), places, drawn, arrays)
        return SimpleNamespace(get_output=lambda: output)

    def _burst(self, plan):
        """Any number of drafts may be right. The others leave wrong keys behind."""
        rows = np.zeros((2, plan.steps, len(plan.ends), 1 + plan.drafts, WIDTH))
        right = np.zeros(rows.shape[1:3], int)
        for step in range(plan.steps):
            for row, (name, end) in enumerate(plan.ends.items()):
                own, right[step, row] = self._samples[name], self._chance.randint(0, plan.drafts)
                shortest = end - plan.steps * (1 + plan.drafts) - plan.pending_drafts
                assert shortest <= own.computed < end - plan.drafts
                self._write(own, [WRONG] * (1 + plan.drafts))
                for place in range(1 + right[step, row]):
                    self._write(own, own.tokens[-1:])
                    own.computed += 1
                    rows[:, step, row, place] = self._draw(own)
        now = Mark(torch.device("cpu"))
        return BurstResult(list(plan.ends), rows[0].astype(int), rows[1], right, now, now)

    def _write(self, own, tokens):
        for place, token in enumerate(tokens, own.computed):
            self._memory[own.blocks[place // BLOCK], place % BLOCK] = token

    def _draw(self, own):
        places = range(own.computed)[-(self._window or own.computed) :]
        seen = [self._memory[own.blocks[at // BLOCK], at % BLOCK] for at in places]
        own.tokens.append(next_token(seen))
        ids = [own.tokens[-1], 7, 8, 9]
        return ids, [-(own.computed + token) / 4 for token in ids]


class Core:
    def __init__(self, scheduler, ahead, window):
        """With `ahead`, one step is in flight while the next is scheduled."""
        kv_cache_utils.init_none_hash(sha256)
        self.scheduler, self._ahead = scheduler, ahead
        self._worker, self._pending, self._likeliest = Worker(window), deque(), {}
        self.received, self.sizes = defaultdict(list), defaultdict(list)
        self.prompts, self.endings, self.kinds = {}, {}, set()
        self.preemptions = self.prefilled = 0

    def add(self, name, prompt, priority=0, ask=None, **options):
        options = {"logprobs": 0, "ignore_eos": True} | options
        params = SamplingParams(**options, extra_args={KEY: ask or Ask()})
        params.update_from_generation_config({}, END)
        hasher = kv_cache_utils.get_request_block_hasher(self.scheduler.hash_block_size, sha256)
        request = Request(name, prompt, params, None, priority=priority, block_hasher=hasher)
        self.scheduler.add_request(request)
        self.prompts[name], self._likeliest[name] = prompt, params.logprobs

    def step(self):
        step = self.scheduler.schedule()
        self.kinds.add((plan := getattr(step, "rollserve", StepPlan())).kind)
        self.preemptions += len(step.preempted_req_ids)
        self.prefilled += sum(count for count in step.num_scheduled_tokens.values() if count > 1)
        self._pending.append((step, self._worker.run(step, plan)))
        if len(self._pending) > self._ahead:
            for outputs in self.scheduler.update_from_output(*self._pending.popleft()).values():
                for output in outputs.outputs:
                    self._receive(output)

    def finish(self):
        while self.scheduler.has_requests():
            self.step()

    def _receive(self, output):
        name, count = output.request_id, len(output.new_token_ids)
        if output.kv_transfer_params:
            own = unpack(*output.kv_transfer_params[KEY][0])
            first, tops = (own.token_ids, own.logprobs), (own.top_ids, own.top_logprobs)
            ids, logprobs = (
                np.column_stack([column, np.reshape(more, (count, self._likeliest[name]))])
                for column, more in zip(first, tops, strict=True)
            )
        else:
            ids, logprobs = (
                each[:, : 1 + self._likeliest[name]] for each in output.new_logprobs[:2]
            )
        assert ids[:, 0].tolist() == output.new_token_ids
        self.received[name] += np.column_stack([ids, logprobs]).tolist()
        self.sizes[name].append(count)
        if output.finished:
            self.endings[name] = output.finish_reason, output.stop_reason
