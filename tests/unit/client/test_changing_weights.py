"""A push publishes what the trainer held at one moment, or nothing."""

import asyncio
import random
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load, save_file

from rollserve.client import payload
from rollserve.core import limits
from rollserve.core.model import Tensor
from rollserve.core.policies import VersionId
from rollserve.errors import BadRequestError
from tests.support.in_process import cluster, until
from tests.support.scripted import FULL

SHAPES = {"up.weight": (64, 512), "down.weight": (512, 8), "norm.weight": (9,)}
RECORD = FULL.model_copy(update={"tensors": {k: Tensor(shape=v) for k, v in SHAPES.items()}})


class Trainer:
    """Every value of its weights is the number of its step."""

    def __init__(self, form, folder):
        self.form, self.folder, self.steps = form, folder, 0
        self.state = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
        save_file(self.state, folder / "model.safetensors")

    def step(self):
        self.steps += 1
        for tensor in self.state.values():
            (tensor.data if self.form == "uncounted" else tensor).fill_(self.steps)
        save_file(self.state, self.folder / "model.safetensors")

    @property
    def source(self):
        arrays = {name: each.numpy() for name, each in self.state.items()}
        return {"folder": self.folder, "arrays": arrays}.get(self.form, self.state)


@pytest.mark.parametrize("part_bytes", [8192, limits.PART_BYTES], ids=["in parts", "whole"])
@pytest.mark.parametrize("form", ["tensors", "uncounted", "arrays", "folder"])
@pytest.mark.parametrize("started", [False, True], ids=["push", "start_push"])
async def test_a_step_at_any_point_publishes_no_mixture(
    tmp_path, monkeypatch, form, part_bytes, started
):
    monkeypatch.setattr(limits, "PART_BYTES", part_bytes)
    trainer, chance, read = Trainer(form, tmp_path), random.Random(0), payload.Payload.read
    reads = []

    def read_beside_a_step(self, *span):
        with payload._turn:
            reads.append(span)
            if len(reads) == stepping_at:
                trainer.step()
        return read(self, *span)

    monkeypatch.setattr(payload.Payload, "read", read_beside_a_step)
    async with cluster(tmp_path / "store", record=RECORD, full_weights=True) as (fleet, door):
        await until(lambda: door.service.ingress.ready)
        client, outcomes = door.client(), set()
        for stepping_at in [1, 0, *chance.sample(range(30), 6)]:  # noqa: B007
            reads.clear()
            held, version = trainer.steps, None
            with suppress(BadRequestError):
                push = client.start_push if started else client.push
                version = await push("p", trainer.source)
                version, waiting = None, version
                version = await waiting if started else waiting
            if version is not None:
                stored = load(b"".join((await fleet.fetch(VersionId("p", version)))[1]))
                assert {value for each in stored.values() for value in each.unique().tolist()} == {
                    held
                }
            outcomes.add((trainer.steps > held, version is not None))
    copied = started and form != "folder"
    assert outcomes == {(False, True), (True, copied)}


@pytest.mark.parametrize("then", ["push", "close"])
async def test_a_failure_that_nobody_asked_for_is_raised_once(tmp_path, then):
    state = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    bad = state | {"norm.weight": torch.full([9], torch.nan)}
    async with cluster(tmp_path, record=RECORD, full_weights=True) as (_, door):
        await until(lambda: door.service.ingress.ready)
        client = door.client()
        with pytest.raises(BadRequestError):
            await (await client.start_push("p", bad))
        assert await client.push("p", state) == 1
        await asyncio.wait([await client.start_push("p", bad)])
        with pytest.raises(BadRequestError, match="NaN"):
            await (client.push("p", state) if then == "push" else client.close())
        await client.close()
