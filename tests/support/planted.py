"""Our worker, with faults that a test can plant in a running eager model of Llama's kind."""

from contextlib import ExitStack, asynccontextmanager
from unittest import mock

import torch

from rollserve.engine import config
from rollserve.engine.engine import Engine
from rollserve.engine.runner import worker
from tests.support.engine import bare_engine


def _inputs(stack, modules, change):
    for module in modules:
        stack.enter_context(module.register_forward_pre_hook(lambda _, given: change(*given)))


def _outputs(stack, modules, change):
    for module in modules:
        stack.enter_context(module.register_forward_hook(lambda _, __, made: change(made)))


def _wrap(stack, owner, name, around):
    stock = getattr(owner, name)
    stack.enter_context(mock.patch.object(owner, name, lambda *a, **k: around(stock, *a, **k)))


def theta(stack, runner, layers, factor=2.0):
    rope = layers[0].self_attn.rotary_emb
    with mock.patch.object(rope, "base", rope.base * factor):
        table = rope._compute_cos_sin_cache().to(rope.cos_sin_cache)
    stack.enter_context(mock.patch.object(rope, "cos_sin_cache", table))


def dropped_head(stack, runner, layers, layer=-1):
    own = layers[layer].self_attn
    _inputs(
        stack,
        [own.o_proj],
        lambda x: torch.cat([0 * x[:, : own.head_dim], x[:, own.head_dim :]], 1),
    )


def attention_scale(stack, runner, layers, factor=1.1):
    _inputs(stack, [e.self_attn.attn for e in layers], lambda q, *rest: (q * factor, *rest))


def logit_scale(stack, runner, layers, factor=1.05):
    _outputs(stack, [runner.model.logits_processor], lambda logits: logits * factor)


def permuted_shard(stack, runner, layers):
    _inputs(stack, [layers[0].mlp.down_proj], lambda x: x.roll(x.shape[1] // 2, 1))


def skipped_mlp(stack, runner, layers):
    _outputs(stack, [layers[-1].mlp], torch.zeros_like)


def short_window(stack, runner, layers):
    for impl in (each.self_attn.attn.impl for each in layers):
        stack.enter_context(mock.patch.object(impl, "sliding_window", impl.sliding_window - 16))


def positions_that_stop(stack, runner, layers):
    rope = layers[0].self_attn.rotary_emb
    _inputs(stack, [rope], lambda positions, *rest: (positions.clamp(max=150), *rest))


def stale_block(stack, runner, layers):
    def add(stock, step):
        for new in (each for each in step.scheduled_new_reqs if each.num_computed_tokens):
            new.block_ids[0][0] = runner.kv_cache_config.num_blocks - 1
        stock(step)

    _wrap(stack, runner, "add_requests", add)


def unwritten_keys(stack, runner, layers):
    def slots(stock, samples, starts, *rest, **more):
        found = stock(samples, starts, *rest, **more)
        return found.fill_(0) if starts[-1] == len(samples) else found

    _wrap(stack, runner.block_tables, "compute_slot_mappings", slots)


def doubled_adapter(stack, runner, layers):
    for layer in layers:
        _wrap(stack, layer.mlp.down_proj, "set_lora", lambda stock, at, a, b: stock(at, a, 2 * b))


def ignored_adapter(stack, runner, layers):
    for layer in layers:
        _wrap(stack, layer.self_attn.o_proj, "set_lora", lambda *_: None)


def ignored_adapters(stack, runner, layers):
    for module in (each for layer in layers for each in layer.modules()):
        if hasattr(module, "set_lora"):
            _wrap(stack, module, "set_lora", lambda *_: None)


class Worker(worker.Worker):
    def plant(self, fault, given):
        self._planted = ExitStack()
        globals()[fault](self._planted, self.model_runner, self.get_model().model.layers, *given)

    def mend(self):
        self._planted.close()


@asynccontextmanager
async def plantable_engine(folder, **options):
    """Gives a function that plants a fault, runs the start's own check again."""
    checked = mock.patch.object(Engine, "_check", autospec=True, side_effect=Engine._check)
    with mock.patch.object(config, "WORKER", f"{__name__}.Worker"), checked as first:
        async with bare_engine(folder, **options) as bare:
            engine, record = bare.engine, bare.engine.record

            async def check(fault, *given):
                await engine._llm.collective_rpc("plant", args=(fault, given))
                engine.record = record.model_copy(deep=True)
                try:
                    await engine._check(*first.call_args.args[1:])
                    return engine.record
                finally:
                    await engine._llm.collective_rpc("mend")

            yield engine, check
