"""Our schedulers beside vLLM's own, driving a pretended model that reads its KV blocks."""

import gc
import random
import zlib
from collections import defaultdict, deque
from inspect import signature
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.logprobs import FlatLogprobs
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from rollserve.engine import compat, translate
from rollserve.engine.scheduler import chunker, chunking, readers
from tests.support.models import save_model

pytestmark = pytest.mark.contract

BLOCK, CONTEXT, WIDTH, END = 8, 150, 4, 0
OLDER_ARGUMENTS = dict.fromkeys({"eos_token_id"} & signature(Request).parameters.keys(), END)


def next_token(context):
    return zlib.crc32(bytes(context)) % 120


def row(context):
    ids = [next_token(context), 7, 8, 9]
    return ids, [-(len(context) + token) / 4 for token in ids]


@pytest.fixture(scope="module")
def make_scheduler(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), seed=0)
    arguments = EngineArgs(
        str(folder), max_model_len=CONTEXT, max_num_seqs=6, skip_tokenizer_init=True
    )
    config = arguments.create_engine_config()
    config.scheduler_config.max_num_scheduled_tokens = 40
    spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    kv_cache_utils.init_none_hash(sha256)

    def make(kind, blocks):
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = blocks, BLOCK
        cache = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)])
        return kind(config, cache, StructuredOutputManager(config), BLOCK, log_stats=True)

    thresholds = gc.get_threshold()
    yield make
    gc.set_threshold(*thresholds)


class Core:
    """As in the engine core, an asynchronous scheduler is one step ahead of the outputs."""

    def __init__(self, made, bursts=False):
        self.scheduler, self.pending, self.bursts = made, deque(), bursts
        self.chance, self.handed, self.burst_tokens = random.Random(0), {}, 0
        self.memory, self.tables, self.tokens, self.prompts = {}, {}, {}, {}
        self.received, self.sizes = defaultdict(list), defaultdict(list)

    def add(self, name, prompt, priority=0, **options):
        params = SamplingParams(**options)
        if self.bursts and name[-1] != "7":
            params.extra_args = {translate.SCOPE_ARGUMENT: 1}
        params.update_from_generation_config({}, END)
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
        request = Request(
            name, prompt, params, None, priority=priority, block_hasher=hasher, **OLDER_ARGUMENTS
        )
        self.scheduler.add_request(request)
        self.tokens[name], self.prompts[name] = list(prompt), prompt

    def step(self):
        planned = self.scheduler.schedule()
        self.pending.append((planned, self.run_model(planned)))
        if len(self.pending) > isinstance(self.scheduler, AsyncScheduler):
            for outputs in self.scheduler.update_from_output(*self.pending.popleft()).values():
                for output in outputs.outputs:
                    self.receive(output)

    def run_model(self, planned):
        starts, cached = {}, planned.scheduled_cached_reqs
        for new in planned.scheduled_new_reqs:
            self.tables[new.req_id], starts[new.req_id] = (
                list(new.block_ids[0]),
                new.num_computed_tokens,
            )
        for name, blocks, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            kept = [] if name in cached.resumed_req_ids else self.tables[name]
            self.tables[name], starts[name] = kept + (blocks[0] if blocks else []), start
        if burst := getattr(planned, "rollserve_burst", None):
            return self.run_burst(burst, list(starts))
        assert not any(self.handed.get(name) for name in starts)
        ends = {name: start + planned.num_scheduled_tokens[name] for name, start in starts.items()}
        for name, start in starts.items():
            for place in range(start, ends[name]):
                self.write(name, place, self.tokens[name][place])
        rows = {name: [self.read(name, end)] for name, end in ends.items()}
        sampled = [
            rows[name][0][0][:1] if end == len(self.tokens[name]) else []
            for name, end in ends.items()
        ]
        for name, tokens in zip(ends, sampled, strict=True):
            self.tokens[name] += tokens
        return self.output(rows, sampled, None)

    def run_burst(self, burst, names):
        """Any number of drafts may be right. The others leave wrong keys behind."""
        for name, tokens in burst.tokens.items():
            assert tokens == self.tokens[name][-len(tokens) :]
            assert burst.steps or len(tokens) == self.handed.pop(name)
        rows, right = {name: [] for name in names}, [0] * (1 + max(1, burst.drafts))
        for name in names * burst.steps:
            tokens, hits = self.tokens[name], self.chance.randrange(len(right))
            right[hits] += 1
            places = range(len(tokens) - 1, burst.limits[name])[: 1 + burst.drafts]
            for at, place in enumerate(places):
                self.write(name, place, tokens[-1] if at <= hits else 255)
                if at <= hits:
                    rows[name].append(self.read(name, place + 1))
                    tokens.append(rows[name][-1][0][0])
                    self.handed[name] = self.handed.get(name, 0) + 1
                    self.burst_tokens += 1
        sampled = [[ids[0] for ids, _ in own] for own in rows.values()]
        output = self.output(rows, sampled, np.cumsum([0, *map(len, sampled)]).tolist())
        output.rollserve_right, output.rollserve_seconds = right, [0, 0.01]
        return output

    def write(self, name, place, token):
        self.memory[self.tables[name][place // BLOCK], place % BLOCK] = token

    def read(self, name, end):
        return row([self.memory[self.tables[name][at // BLOCK], at % BLOCK] for at in range(end)])

    def output(self, rows, sampled, firsts):
        flat = [each for own in rows.values() for each in own]
        ids, logprobs = (np.array([each[at] for each in flat]).reshape(-1, WIDTH) for at in (0, 1))
        arrays = LogprobsLists(ids, logprobs, ids[:, 0], firsts) if flat else None
        places = {name: index for index, name in enumerate(rows)}
        return ModelRunnerOutput(list(rows), places, sampled, arrays, {}, pooler_output=None)

    def receive(self, output):
        rows = output.new_logprobs
        assert rows.logprob_token_ids[:, 0].tolist() == output.new_token_ids
        self.received[output.request_id] += zip(
            rows.logprob_token_ids.tolist(), rows.logprobs.tolist(), strict=True
        )
        self.sizes[output.request_id].append(len(output.new_token_ids))
        if output.finished:
            self.received[output.request_id].append((output.finish_reason, output.stop_reason))


def play(made, seed, bursts=False):
    """Random arrivals, prefixes, stops and aborts, in so few blocks that some are preempted."""
    core, chance, widths = Core(made, bursts), random.Random(seed), {}
    for index in range(40):
        name, prompt = str(index), [index % 3] * chance.randint(1, 60)
        widths[name] = chance.randint(1, WIDTH)
        options = {
            "max_tokens": chance.randint(5, CONTEXT - len(prompt)),
            "logprobs": widths[name] - 1,
        }
        options |= {"min_tokens": chance.choice([0, 5]), "stop_token_ids": chance.choice([[], [5]])}
        core.add(name, prompt, chance.randint(-3, 3), ignore_eos=chance.random() < 0.5, **options)
        for _ in range(chance.randrange(30)):
            core.step()
        if index % 5 == 0:
            made.finish_requests(name, RequestStatus.FINISHED_ABORTED)
            del widths[name]
    while made.has_requests():
        core.step()
    assert made.kv_cache_manager.usage == 0
    cut = {
        name: [(ids[:width], each[:width]) for ids, each in core.received[name][:-1]]
        for name, width in widths.items()
    }
    return {name: (rows, core.received[name][-1]) for name, rows in cut.items()}, core


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("stock", "ours"),
    [(Scheduler, chunking.ChunkingScheduler), (AsyncScheduler, chunking.AsyncChunkingScheduler)],
)
def test_chunks_add_up_to_the_stock_outputs(make_scheduler, stock, ours, seed):
    expected, _ = play(make_scheduler(stock, blocks=30), seed)
    found, core = play(made := make_scheduler(ours, blocks=30), seed)
    assert found == expected
    for name, (rows, _) in found.items():
        drawn = [ids[0] for ids, _ in rows]
        assert drawn == [next_token(core.prompts[name] + drawn[:at]) for at in range(len(drawn))]
    assert max(map(max, core.sizes.values())) == chunker.CHUNK_TOKENS
    assert not made._chunker._held


@pytest.mark.skipif(not compat.TAKES_OUR_KERNELS, reason="bursts need our worker")
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("blocks", [30, 200])
@pytest.mark.parametrize("kind", [chunking.ChunkingScheduler, chunking.AsyncChunkingScheduler])
def test_bursts_give_the_stock_outputs(make_scheduler, kind, blocks, seed):
    expected, _ = play(make_scheduler(Scheduler, blocks), seed)
    made = make_scheduler(kind, blocks)
    chance = random.Random(seed)
    made._bursts._pace.choose = lambda _: (chance.randint(1, 3), chance.choice([0, 0, 1, 7]))
    found, core = play(made, seed, bursts=True)
    assert found == expected
    assert core.burst_tokens > 200


def test_tokens_leave_in_chunks_or_in_time_and_not_after_an_abort(make_scheduler, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(chunker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    core = Core(make_scheduler(chunking.ChunkingScheduler, blocks=60))
    for name in ("running", "aborted"):
        core.add(name, [1], max_tokens=140, logprobs=0, ignore_eos=True)
    for _ in range(70):
        core.step()
    core.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    clock.now = 1
    core.step()
    assert core.sizes == {"running": [1, 32, 32, 6], "aborted": [1, 32, 32]}


@pytest.mark.skipif(not compat.TAKES_QUIET_STEPS, reason="it needs a release that has been read")
def test_prefill_steps_are_short_while_a_person_reads_and_for_a_while(make_scheduler, monkeypatch):
    clock = SimpleNamespace(now=1)
    monkeypatch.setattr(readers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(readers, "STEP_TOKENS", 16)
    core = Core(made := make_scheduler(chunking.ChunkingScheduler, blocks=90))

    def first_step(token):
        core.add(name := str(token), [token] * 100, max_tokens=1, logprobs=0)
        core.step()
        computed = made.requests[name].num_computed_tokens
        while name not in core.received:
            core.step()
        assert core.received[name][0][0][0] == next_token([token] * 100)
        return computed

    assert first_step(1) == 40
    live = {translate.CHUNK_TOKENS_ARGUMENT: 1}
    core.add("chat", [1], max_tokens=99, logprobs=0, ignore_eos=True, extra_args=live)
    core.step()
    clock.now += 100
    assert first_step(2) == 15
    made.finish_requests("chat", RequestStatus.FINISHED_ABORTED)
    assert first_step(3) == 16
    clock.now += 100
    assert first_step(4) == 40


def test_waiting_requests_start_in_order_of_their_priority(make_scheduler):
    core = Core(make_scheduler(chunking.ChunkingScheduler, blocks=60))
    for index, priority in enumerate([5] * 12 + [2**61, -(2**61), 4]):
        core.add(str(index), [1], priority, max_tokens=3 + index, logprobs=0, ignore_eos=True)
        if index == 11:
            core.step()
    while core.scheduler.has_requests():
        core.step()
    assert list(map(int, core.received)) == [*range(6), 13, 14, *range(6, 13)]


def test_top_logprobs_survive_vllm_merging_two_outputs():
    flat, merged = FlatLogprobs(), FlatLogprobs()
    flat.append_fast([8, 7, 8, 9], [-2.0, -1.0, -2.0, -np.inf], [2, 1, 2, 3], [None] * 4)
    flat.append_fast([4, 7, 8, 9], [-9.0, -1.0, -2.0, -3.0], [5, 1, 2, 3], [None] * 4)
    merged.extend(flat)
    tops = [([7, 8], [-1.0, -2.0]), ([7, 8, 9], [-1.0, -2.0, -3.0])]
    assert len(merged.token_ids) < len(flat.token_ids)
    for logprobs in (flat, merged):
        columns = translate._read_columns([8, 4], logprobs, 3)
        assert (columns.logprob_list(), columns.tops()) == ([-2.0, -9.0], tops)
