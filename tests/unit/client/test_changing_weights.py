"""A push publishes what the trainer held at one moment, or nothing, and mends a damaged store."""

import asyncio
import os
import random
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load, load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rollserve.client import payload
from rollserve.core import limits
from rollserve.core.model import Tensor
from rollserve.core.policies import VersionId
from rollserve.errors import BadRequestError, RollserveError
from rollserve.store import weights as stored
from tests.support.in_process import cluster, until
from tests.support.scripted import FULL
from tests.support.verl_stub import pusher_for

SHAPES = {"up.weight": (64, 512), "down.weight": (512, 8), "norm.weight": (9,)}
RECORD = FULL.model_copy(update={"tensors": {k: Tensor(shape=v) for k, v in SHAPES.items()}})
FOLDERS = ["parts", "parts", "weights", "policies"]
FORMS = ["model", "state dict", "uncounted", "arrays", "folder", "fsdp2", "verl"]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(limits, "PART_BYTES", 8192)


class Trainer:
    """A step changes a few values of every tensor, so pushes are deltas."""

    def __init__(self, form, folder):
        self.form, self.folder, self.steps = form, folder, 0
        self.model = Model(
            {
                "up": torch.nn.Linear(512, 64, bias=False),
                "down": torch.nn.Linear(8, 512, bias=False),
                "norm": torch.nn.RMSNorm(9),
            }
        ).requires_grad_(False)
        if form == "fsdp2":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (1,)))
        self.step()

    def step(self):
        self.steps += 1
        for tensor in self.tensors.values():
            (tensor.data if self.form == "uncounted" else tensor).view(-1)[::128] = self.steps
        self.held = {name: each.clone() for name, each in self.tensors.items()}
        save_file(self.held, self.folder / "model.safetensors")

    @property
    def tensors(self):
        state = self.model.state_dict()
        return {k: v.to_local() if self.form == "fsdp2" else v for k, v in state.items()}

    @property
    def source(self):
        arrays = {name: each.numpy() for name, each in self.tensors.items()}
        forms = {"folder": self.folder, "arrays": arrays, "model": self.model, "fsdp2": self.model}
        return forms.get(self.form, self.tensors)

    def as_verl_yields(self):
        """From the thread that steps, so no step comes between. One buffer serves for all."""
        buffer = torch.empty(64 * 512)
        for name, each in self.held.items():
            yield name, buffer[: each.numel()].view_as(each).copy_(each)


class Model(torch.nn.ModuleDict):
    config = None

    def forward(self): ...


@pytest.fixture
def trainer(form, tmp_path, monkeypatch):
    if form == "fsdp2":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield Trainer(form, tmp_path)
    if form == "fsdp2":
        torch.distributed.destroy_process_group()


def damage(store, chance):
    """Any one object that a push has written."""
    objects = sorted(
        path for path in store.glob(f"{chance.choice(FOLDERS)}/**/*") if path.is_file()
    )
    path, how = chance.choice(objects), chance.choice(["flip", "decay", "cut", "remove"])
    data, before = bytearray(path.read_bytes()), path.stat()
    data[chance.randrange(len(data)) if path.suffix != ".json" else 0] ^= 1 << chance.randrange(8)
    path.write_bytes(data[: len(data) // 2] if how == "cut" else data)
    if how == "decay":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    if how == "remove" and path != max(store.glob("policies/p/*")):  # That would undo a push.
        path.unlink()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("started", [False, True], ids=["push", "start_push"])
async def test_versions_are_what_the_trainer_held_and_a_push_mends_the_store(
    tmp_path, monkeypatch, trainer, started
):
    chance, touches, stepping_at = random.Random(f"{trainer.form} {started}"), [], 0

    def beside_a_step(work):
        def run(*given):
            with payload._turn:
                touches.append(work)
                if len(touches) == stepping_at:
                    trainer.step()
            return work(*given)

        return run

    monkeypatch.setattr(payload.Payload, "read", beside_a_step(payload.Payload.read))
    monkeypatch.setattr(payload.Taker, "_take", beside_a_step(payload.Taker._take))

    async def push():
        if trainer.form == "verl":
            await pusher.update_weights(trainer.as_verl_yields())
            return (await client.policy("p")).version
        if started:
            return await (await client.start_push("p", trainer.source))
        return await client.push("p", trainer.source)

    async def read(version):
        return load(b"".join((await fleet.fetch(VersionId("p", version)))[1]))

    store = tmp_path / "store"
    async with cluster(store, 0, record=RECORD, full_weights=True, keep_versions=99) as made:
        (fleet, door), held, outcomes = made, {}, set()
        pusher = pusher_for(client := door.client(), monkeypatch)
        for point in [1, 2, 3, *chance.sample(range(4, 24), 5)]:
            touches.clear()
            before, stepping_at, version = trainer.held, point, None
            with suppress(BadRequestError):
                held[version := await push()] = before
            outcomes.add(version is not None)
            stepping_at = 0
            held[await push()] = trainer.held
            damage(store, chance)
            if chance.random() < 0.5:
                fleet.restart_registry()
            with suppress(RollserveError):
                held[await client.rollback("p", max(held))] = trainer.held
                await read(max(held))
            trainer.step()
            held[newest := await push()] = trainer.held
            torch.testing.assert_close(await read(newest), trainer.held, rtol=0, atol=0)
        for version, wanted in held.items():
            with suppress(RollserveError):
                torch.testing.assert_close(await read(version), wanted, rtol=0, atol=0)
    assert (False in outcomes) == (trainer.form != "verl")


@pytest.mark.parametrize("form", ["state dict"])
@pytest.mark.parametrize("found_by", ["listing", "pull", "replica"])
async def test_a_model_too_large_to_read_back_is_mended_too(
    tmp_path, monkeypatch, trainer, found_by
):
    monkeypatch.setattr(stored, "_READ_BACK_BYTES", 0)
    async with cluster(tmp_path / "store", 0, record=RECORD, full_weights=True) as (fleet, door):
        client = door.client()

        async def push():
            trainer.step()
            await client.push("p", trainer.source)
            newest = (await client.policy("p")).versions[-1]
            return "delta" if newest.sent_bytes < newest.size / 2 else "whole"

        assert [await push(), await push()] == ["whole", "delta"]
        path = max(tmp_path.glob("store/parts/*/9"), key=lambda each: each.stat().st_size)
        data, before = bytearray(path.read_bytes()), path.stat()
        data[8] ^= 1
        path.write_bytes(data)
        if found_by != "listing":
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if found_by == "pull":
            with pytest.raises(RollserveError, match=f"{path.parent.name}/9"):
                await client.pull("p", tmp_path / "pulled")
        if found_by == "replica":
            fleet.add_replica()
            await until(lambda: any(e.failure for e in fleet.registry._members.states.values()))
        assert [await push(), await push()] == ["whole", "delta"]
        await client.pull("p", tmp_path / "pulled")
    torch.testing.assert_close(load_file(tmp_path / "pulled/model.safetensors"), trainer.held)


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
