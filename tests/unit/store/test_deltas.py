"""Full weights in parts and patches, from the SDK to scripted replicas. Parts are tiny here."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file

from rollserve.client import upload
from rollserve.core import data_port, limits
from rollserve.core.model import Tensor
from rollserve.core.policies import FULL_WEIGHTS
from rollserve.errors import BadRequestError, RollserveError, UnavailableError
from rollserve.ingress.receiver import Receiver
from rollserve.registry import leases, objects
from rollserve.replica import source
from rollserve.store import catalog
from rollserve.store.bucket import Bucket
from rollserve.weights import parts
from tests.support.in_process import cluster, request, until
from tests.support.scripted import FULL

PART = 8192
UP, EMBEDDING, HEAD = "up.weight", "embed_tokens.weight", "lm_head.weight"
SHAPES = {UP: (256, 512), EMBEDDING: (100, 8), "norm.weight": (9,)}
RECORD = FULL.model_copy(
    update={
        "tensors": {name: Tensor(shape=shape) for name, shape in SHAPES.items()}
        | {HEAD: Tensor(shape=SHAPES[EMBEDDING], required=False, tied_to=EMBEDDING)}
    }
)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(limits, "PART_BYTES", PART)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.state = {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}

    def step(self, share=0.02):
        self.state[UP][torch.rand(SHAPES[UP]) < share] *= -1
        return self.state


@asynccontextmanager
async def training(store, replicas=1, **settings):
    async with cluster(store, replicas, record=RECORD, full_weights=True, **settings) as made:
        await until(lambda: made[1].service.ingress.ready)
        yield *made, made[1].client(), Trainer()


async def assert_held(fleet, version, state):
    runners = fleet.groups.values
    await until(lambda: all(each.weight_state.version.version == version for each in runners()))
    for each in runners():
        torch.testing.assert_close(load(each.backend.held), state, rtol=0, atol=0)


async def sent_share(client):
    newest = (await client.policy("p")).versions[-1]
    return newest.sent_bytes / newest.size


@given(st.integers(1, 2000), st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255))))
def test_a_patch_gives_the_new_bytes(words, changes):
    old = bytes(random.Random(words).randbytes(2 * words))
    new = bytearray(old)
    for place, value in changes:
        new[place % len(new)] = value
    if (patch := parts.diff(old, new)) is not None:
        parts.apply(bytes(parts.DIGEST_BYTES) + patch, patched := bytearray(old))
        assert (patched, parts.DIGEST_BYTES + len(patch) < len(new)) == (new, True)


@pytest.mark.parametrize(
    "either_store", ["folder", pytest.param("s3", marks=pytest.mark.long)], indirect=True
)
async def test_fifty_deltas_among_faults_leave_every_replica_exact(
    either_store, tmp_path, monkeypatch
):
    retention = {"keep_versions": 3, "keep_idle_seconds": 0}
    async with training(either_store, 2, **retention) as (fleet, door, client, trainer):
        shares, version = [], await client.push("p", trainer.state)
        for step in range(58):
            faults = iter(
                {
                    7: [lambda: fleet.replace_replica(fleet.replicas()[0])],
                    40: [fleet.restart_registry],
                    44: [lambda: 1 / 0],
                    50: [fleet.add_replica],
                }.get(step, [])
            )
            with suppress(ZeroDivisionError):
                version = await client.push(
                    "p", trainer.step(), progress=lambda *_, own=faults: [each() for each in own]
                )
                shares.append(await sent_share(client))
                if step % 4 == 0:
                    await assert_held(fleet, version, trainer.state)
            if step == 47:
                fleet.restart_registry()
                client = (door := fleet.add_ingress()).client()
        assert sum(share < 0.12 for share in shares) >= 50
        assert np.median(shares) < 0.08

        before = {name: each.clone() for name, each in trainer.state.items()}
        await client.push("p", trainer.step())
        await assert_held(fleet, await client.rollback("p", version), before)
        await client.pull("p", tmp_path / "pulled")
        torch.testing.assert_close(load_file(tmp_path / "pulled/model.safetensors"), before)
        await assert_held(fleet, await client.push("p", trainer.step()), trainer.state)
        assert await sent_share(client) == 1
        assert (await door.run(request(policy="p"))).groups[0].samples

        monkeypatch.setattr(catalog, "_ORPHAN_SECONDS", -5)
        await fleet.registry.catalog.remove_orphans()
        await client.pull(f"p@{version + 2}", tmp_path / "pulled")
        for _ in range(3):
            await client.push("p", trainer.step(share=1))
        await until(lambda: len(Bucket(either_store).entries("parts")) == 3 * 33)


@pytest.mark.parametrize("fault", ["base", "repeat", "bit", "cut", "nan"])
async def test_a_wrong_delta_publishes_nothing(tmp_path, monkeypatch, fault):
    honest, earlier = upload._frame, {}

    def faulty(payload, index, old):
        part, frame = honest(payload, index, old)
        if index != 9:
            return part, frame
        wrong = {
            "base": honest(payload, index, upload.Part(parts.digest(b"other"), part.data))[1],
            "repeat": earlier["frame"],
            "bit": [*frame[:2], bytes([frame[2][0] ^ 1]) + frame[2][1:]],
            "cut": [*frame[:2], frame[2][:-3]],
        }
        return part, wrong.get(fault, frame)

    def noted(payload, index, old):
        made = honest(payload, index, old)
        earlier.update({"frame": made[1]} if index == 9 else {})
        return made

    async with training(tmp_path) as (fleet, _, client, trainer):
        monkeypatch.setattr(upload, "_frame", noted)
        for _ in range(2):
            await client.push("p", trainer.step())
        monkeypatch.setattr(upload, "_frame", faulty)
        trainer.state[UP][80, 0] = torch.nan if fault == "nan" else 7
        with pytest.raises(BadRequestError, match="NaN" if fault == "nan" else "patch for part 9"):
            await client.push("p", trainer.step())
        assert (await client.policy("p")).version == 2
        monkeypatch.setattr(upload, "_frame", honest)
        trainer.state[UP][80, 0] = 1
        await assert_held(fleet, await client.push("p", trainer.state), trainer.state)


async def test_a_write_that_a_refusal_breaks_gives_that_refusal(tmp_path):
    async with training(tmp_path) as (fleet, *_):
        upload = await fleet.call("BeginUpload", policy="p", config=FULL_WEIGHTS, size=1)
        await fleet.uploads.refuse(upload.upload_id, BadRequestError("part 9 is damaged"))
        with pytest.raises(BadRequestError, match="part 9"):
            await fleet.uploads.refuse(upload.upload_id, UnavailableError("the folder is gone"))


async def test_a_delta_that_is_overtaken_goes_again_whole(tmp_path, monkeypatch):
    async with training(tmp_path) as (fleet, door, client, trainer):
        await client.push("p", trainer.state)
        close = fleet.uploads.commit

        async def overtake(*given):
            monkeypatch.setattr(fleet.uploads, "commit", close)
            await door.client().push("p", Trainer().step(0.5))
            return await close(*given)

        monkeypatch.setattr(fleet.uploads, "commit", overtake)
        assert await client.push("p", trainer.step()) == 3
        await assert_held(fleet, 3, trainer.state)


async def test_a_corrupt_patch_is_named_and_never_loaded(tmp_path):
    async with training(tmp_path) as (fleet, door, client, trainer):
        for _ in range(2):
            await client.push("p", trainer.step())
        patch = min(tmp_path.glob("parts/*/9"), key=lambda path: path.stat().st_size)
        patch.write_bytes((data := patch.read_bytes())[:40] + bytes([data[40] ^ 1]) + data[41:])
        fleet.replace_replica(*fleet.replicas())
        with pytest.raises(RollserveError, match=f"{patch.parent.name}/9, the weights of p@2"):
            await door.run(request(policy="p"))


async def test_matrices_go_in_the_engines_dtype_and_a_tied_head_goes_once(tmp_path):
    async with training(tmp_path, card={"dtype": "bfloat16"}) as (fleet, _, client, trainer):
        wide = {name: each.float() + 1e-6 for name, each in trainer.state.items()}
        for head in (wide[EMBEDDING], wide[EMBEDDING].clone()):
            version = await client.push("p", wide | {HEAD: head})
        wanted = {name: each.bfloat16() if each.ndim > 1 else each for name, each in wide.items()}
        await assert_held(fleet, version, wanted)
        with pytest.raises(BadRequestError, match="this model ties them"):
            await client.push("p", wide | {HEAD: wide[EMBEDDING] + 1})


async def test_a_started_push_has_the_weights_of_its_start(tmp_path):
    async with training(tmp_path) as (fleet, _, client, trainer):
        started = [await client.start_push("p", trainer.step()) for _ in range(3)]
        wanted = {name: each.clone() for name, each in trainer.state.items()}
        trainer.step(share=1)
        assert not started[-1].done()
        assert await asyncio.gather(*started) == [1, 2, 3]
        await assert_held(fleet, 3, wanted)
        assert await sent_share(client) < 0.12


async def test_without_deltas_or_a_data_port_all_goes_through_the_one_url(tmp_path, monkeypatch):
    monkeypatch.setattr(Receiver, "_open_port", lambda _: None)
    monkeypatch.setattr(objects, "reach", lambda *_: None)
    async with training(tmp_path) as (fleet, door, _, trainer):
        for _ in range(2):
            version = await (client := door.client(deltas=False)).push("p", trainer.step())
        await assert_held(fleet, version, trainer.state)
        assert (await sent_share(client), client._pusher._baseline) == (1, {})


def test_a_data_port_takes_only_its_own_tokens():
    taken = []
    port = data_port.DataPort("127.0.0.1", [0], lambda *call: taken.append(call[:2]) or b"ok")
    own = port.access("127.0.0.1", "mine")
    own.greet()
    assert own.call("1", b"data") == b"ok"
    foreign = data_port.Access(own.host, own.port, "theirs", own.token)
    for call in (foreign.greet, lambda: foreign.call("1")):
        with pytest.raises(data_port.NoAnswerError):
            call()
    port.shutdown()
    assert taken == [("mine", "1")]


@pytest.mark.parametrize("shared", [True, False])
async def test_no_process_sends_over_three_copies_to_eight_replicas(tmp_path, monkeypatch, shared):
    sent, serve, read = [], source.Peers._serve, objects.Objects.read_range

    def serving(peer, *call):
        sent.append((peer, len(data := serve(peer, *call))))
        return data

    async def reading(registry, *call):
        sent.append((registry, len(data := await read(registry, *call))))
        return data

    monkeypatch.setattr(source.Peers, "_serve", serving)
    monkeypatch.setattr(objects.Objects, "read_range", reading)
    if shared:
        monkeypatch.setattr(objects.Objects, "create", None)
    else:
        monkeypatch.setattr(objects, "reach", lambda *_: None)
    async with training(tmp_path, 8) as (fleet, _, client, trainer):
        await until(lambda: len(fleet.registry._members.replicas) == 8)
        await assert_held(fleet, await client.push("p", trainer.state), trainer.state)
        size = (await client.policy("p")).versions[-1].size
        by_sender = [sum(own for each, own in sent if each is sender) for sender in dict(sent)]
        assert round(sum(by_sender) / size) == (0 if shared else 8)
        assert max(by_sender, default=0) < 3 * size


async def test_parts_are_freed_if_the_disk_fills_as_their_index_is_written(tmp_path, monkeypatch):
    create = Bucket.create

    def create_until_full(self, key, *rest):
        if key.startswith("weights/"):
            raise RollserveError("the disk is full")
        return create(self, key, *rest)

    monkeypatch.setattr(Bucket, "create", create_until_full)
    async with training(tmp_path) as (_, _, client, trainer):
        with pytest.raises(RollserveError, match="is full"):
            await client.push("p", trainer.step())
    assert list((tmp_path / "parts").iterdir()) == []
