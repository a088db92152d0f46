"""Our scheduler beside vLLM's own, driving a pretended model that reads its KV blocks."""

import gc
import os
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.core.sched.scheduler import Scheduler as Stock
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
    MambaSpec,
    SlidingWindowSpec,
)
from vllm.v1.request import RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from rollserve.engine.config import configure
from rollserve.engine.messages import CHUNK_TOKENS, KEY, Ask, StepKind
from rollserve.engine.scheduler import chunker, streams
from rollserve.engine.scheduler.scheduler import Scheduler
from rollserve.settings import Settings
from tests.support.models import save_model
from tests.support.pretended_core import BLOCK, WIDTH, Core, next_token

CONTEXT = 150


@pytest.fixture(scope="module")
def make_core(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), seed=0)
    settings = Settings(model=str(folder), max_model_len=CONTEXT, engine_args={"max_num_seqs": 6})

    def make(kind, blocks, ahead=False, window=None, hybrid=False):
        shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
        spec = SlidingWindowSpec(**shape, sliding_window=window) if window else None
        groups = [KVCacheGroupSpec(["layer"], spec or FullAttentionSpec(**shape))]
        config.cache_config.mamba_cache_mode = mode = "align" if hybrid else "none"
        state = MambaSpec(BLOCK, ((2 * BLOCK,),), (torch.float32,), mamba_cache_mode=mode)
        groups += [KVCacheGroupSpec(["recurrent"], state)] * hybrid
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = blocks, BLOCK
        config.scheduler_config.async_scheduling = ahead
        unit = BLOCK // 2 if hybrid else BLOCK  # A hybrid shares prefixes inside a block too.
        cache, grammars = KVCacheConfig(blocks, [], groups), StructuredOutputManager(config)
        return Core(kind(config, cache, grammars, BLOCK, unit, log_stats=True), ahead, window)

    thresholds = gc.get_threshold()
    with mock.patch.dict(os.environ):
        config = configure(settings, folder, 0)
        config.scheduler_config.max_num_scheduled_tokens = 40
        config.additional_config[KEY]["patches"] = []
        yield make
    gc.set_threshold(*thresholds)


def play(core, seed, bursts=False):
    """Random arrivals, prefixes, stops and aborts, in so few blocks that some are preempted."""
    chance, kept = random.Random(seed), []
    for index in range(40):
        name, prompt = str(index), [1 + index % 3] * chance.randint(1, 60)
        options = {
            "max_tokens": chance.randint(5, CONTEXT - len(prompt)),
            "logprobs": chance.randrange(WIDTH),
            "min_tokens": chance.choice([0, 5]),
            "stop_token_ids": chance.choice([[], [5]]),
            "ignore_eos": chance.random() < 0.5,
        }
        ask = Ask(bursts=bursts and index % 10 != 7, scope=index % 13)
        core.add(name, prompt, chance.randint(-3, 3), ask, **options)
        for _ in range(chance.randrange(30)):
            core.step()
        if index % 5:
            kept.append(name)
        else:
            core.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    core.finish()
    assert core.scheduler.kv_cache_manager.usage == 0
    return {name: (core.received[name], core.endings[name]) for name in kept}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ahead", [False, True], ids=["synchronous", "asynchronous"])
def test_chunks_add_up_to_the_stock_outputs(make_core, ahead, seed):
    found = play(core := make_core(Scheduler, 30, ahead), seed)
    assert found == play(make_core(Stock, 30), seed)
    for name, (rows, _) in found.items():
        drawn = [int(token) for token, *_ in rows]
        assert drawn == [next_token(core.prompts[name] + drawn[:at]) for at in range(len(drawn))]
    assert max(map(max, core.sizes.values())) == CHUNK_TOKENS
    assert not core.scheduler._chunker._unsent


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("blocks", "layers"), [(24, {}), (200, {}), (24, {"window": 20}), (30, {"hybrid": True})]
)
@pytest.mark.parametrize("ahead", [False, True], ids=["synchronous", "asynchronous"])
def test_bursts_give_the_stock_outputs(make_core, ahead, blocks, layers, seed):
    core, chance = make_core(Scheduler, blocks, ahead, **layers), random.Random(seed)

    def choose(rows, may_draft):
        return chance.randint(1, 5), chance.choice([0, 0, 1, 7]) * (
            may_draft and "hybrid" not in layers
        )

    core.scheduler._bursts._pace.choose = choose
    assert play(core, seed, bursts=True) == play(make_core(Stock, blocks, **layers), seed)
    assert core.kinds == set(StepKind)
    assert core.preemptions or blocks == 200 or "window" in layers


def test_a_hybrids_prompts_start_side_by_side_and_each_is_computed_once(make_core):
    core = make_core(Scheduler, 60, hybrid=True)
    for index in range(6):
        core.add(str(index), [1 + index // 3] * (2 * BLOCK + 7), max_tokens=9)
    started = []
    for _ in range(4):
        core.step()
        started.append({each.request_id for each in core.scheduler.running})
    assert started == [{"0", "3"}] * 3 + [set("012345")]
    assert core.prefilled == 2 * (2 * BLOCK + 4) + 6 * 3


def test_tokens_leave_in_chunks_or_in_time_and_not_after_an_abort(make_core, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(chunker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    core = make_core(Scheduler, 60)
    for name in ("running", "aborted"):
        core.add(name, [1], max_tokens=140)
    for _ in range(70):
        core.step()
    core.scheduler.finish_requests("aborted", RequestStatus.FINISHED_ABORTED)
    clock.now = 1
    core.step()
    assert core.sizes == {"running": [1, 32, 32, 6], "aborted": [1, 32, 32]}


def test_prefill_steps_are_short_while_a_person_reads_and_for_a_while(make_core, monkeypatch):
    clock = SimpleNamespace(now=1)
    monkeypatch.setattr(streams, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(streams, "STEP_TOKENS", 16)
    core = make_core(Scheduler, 90)

    def first_step(token):
        core.add(name := str(token), [token] * 100, max_tokens=1)
        core.step()
        computed = core.scheduler.requests[name].num_computed_tokens
        while name not in core.endings:
            core.step()
        assert core.received[name][0][0] == next_token([token] * 100)
        return computed

    assert first_step(1) == 40
    core.add("chat", [1], ask=Ask(chunk_tokens=1), max_tokens=99)
    core.step()
    clock.now += 100
    assert first_step(2) == 15
    core.scheduler.finish_requests("chat", RequestStatus.FINISHED_ABORTED)
    assert first_step(3) == 16
    clock.now += 100
    assert first_step(4) == 40


def test_waiting_requests_start_in_order_of_their_priority(make_core):
    core = make_core(Scheduler, 60)
    for index, priority in enumerate([5] * 12 + [2**61, -(2**61), 4]):
        core.add(str(index), [1], priority, max_tokens=3 + index)
        if index == 11:
            core.step()
    core.finish()
    assert list(map(int, core.received)) == [*range(6), 13, 14, *range(6, 13)]
