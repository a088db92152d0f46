"""Whole models on their way from the SDK into the store."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save, save_file

from rollserve.client.weights import open_weights
from rollserve.core import limits
from rollserve.core.policies import DRAFT, FULL_WEIGHTS
from rollserve.errors import BadRequestError, ConflictError, TooLargeError
from rollserve.weights import full_weights
from rollserve.weights.checks import Checks
from rollserve.weights.tensors import TensorFile, header_size
from tests.support import adapters
from tests.support.full_models import padded
from tests.support.in_process import cluster
from tests.support.scripted import FULL, full_file

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.up.weight"


def model(**changes):
    tensors = {
        EMBEDDING: torch.ones(10, 3),
        UP: torch.ones(10, 3),
        "model.norm.weight": torch.ones(3),
    }
    return {name: each for name, each in (tensors | changes).items() if each is not None}


def draft():
    tables = {"t2d": torch.ones(10, dtype=torch.bool)[:9], "d2t": torch.arange(4)}
    return tables | {"embed_tokens.weight": torch.ones(10, 3), HEAD: torch.ones(4, 3).half()}


def described(tensors, *arguments):
    return full_weights.describe(TensorFile([save(tensors)]).specs.values(), *arguments)


TENSORS = described(model(**{"model.rotary_emb.inv_freq": torch.ones(2)}), [10], True) | {
    DRAFT + name: each for name, each in described(draft(), [10, 4]).items()
}


def sent(source, draft=None):
    payload = open_weights(source, None, draft)
    data = b"".join(payload.parts(100))
    assert (payload.config, payload.size) == (FULL_WEIGHTS, len(data))
    return data


def scan(data, piece=10**6, tensors=TENSORS):
    record = FULL.model_copy(update={"tensors": tensors})
    checks = Checks.of(FULL_WEIGHTS, data[: header_size(data, len(data))], len(data), record)
    list(checks.scan(data[start : start + piece] for start in range(0, len(data), piece)))


@pytest.mark.parametrize(
    ("tensors", "own_draft", "named"),
    [
        (model(**{UP: None}), None, f"'{UP}' is missing"),
        (model(other=torch.ones(1)), None, "'other' is not among"),
        (model(**{f"module.{UP}": torch.ones(10, 3)}), None, "are the same tensor"),
        (model(**{UP: torch.ones(11, 3)}), None, r"up.weight' has the shape \[11, 3\]"),
        (model(**{UP: torch.ones(10, 3, dtype=torch.int64)}), None, "has the dtype 'I64'"),
        (model(**{UP: torch.full((10, 3), torch.inf)}), None, "up.weight' holds NaN or infinity"),
        (model(**{EMBEDDING: torch.ones(9, 3)}), None, r"this model needs \[10, 3\]"),
        (model(**{EMBEDDING: torch.ones(12, 4)}), None, r"this model needs \[10, 3\]"),
        (padded(model(), embed_tokens=limits.PADDING_ROWS + 1), None, "this model needs"),
        (model(**{HEAD: torch.zeros(10, 3)}), None, "and this model ties them"),
        (model(), {"d2t": torch.arange(4)}, "'draft.embed_tokens.weight' is missing"),
        (model(), draft() | {"d2t": torch.ones(4)}, "holds floats"),
    ],
)
def test_a_fault_is_named(tensors, own_draft, named):
    with pytest.raises(BadRequestError, match=named):
        scan(sent(tensors, own_draft))


def test_a_draft_needs_a_service_with_one_and_full_weights_beside_it():
    with pytest.raises(BadRequestError, match="names no Eagle3 draft"):
        scan(sent(model(), draft()), tensors=described(model(), [10]))
    with pytest.raises(BadRequestError, match="a draft goes with full weights"):
        open_weights(adapters.tensors(), adapters.CONFIG, draft())


@given(st.integers(1, 200), st.integers(0, 4 * 3 - 1))
def test_however_it_is_cut_a_model_passes_and_one_nan_does_not(piece, place):
    tensors = padded(model(**{HEAD: torch.ones(10, 3)}), embed_tokens=2, lm_head=2)
    tensors = {f"module._orig_mod.{name}": each for name, each in tensors.items()}
    own = padded(draft(), embed_tokens=6, lm_head=1)
    scan(sent(tensors, own), piece)
    own[HEAD].view(-1)[place] = torch.nan
    with pytest.raises(BadRequestError, match=r"'draft\.lm_head\.weight' holds NaN"):
        scan(sent(tensors, own), piece)


@given(st.data())
def test_damaged_bytes_pass_or_are_refused(data):
    damaged = bytearray(sent(model(), draft()))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    try:
        scan(bytes(damaged), 64)
    except BadRequestError:
        return
    assert full_weights.plan(TensorFile([damaged]).specs.values(), TENSORS).keys() >= model().keys()


@pytest.mark.parametrize(
    ("name", "saved", "pushed", "transposed"),
    [
        ("experts.down_proj", (2, 3, 4), (2, 4, 3), True),
        ("experts.down_proj", (2, 3, 4), (2, 3, 4), False),
        ("experts.down_proj", (2, 3, 3), (2, 3, 3), False),
        ("experts.down_proj", (2, 3, 4), (4, 3, 2), None),
        ("conv.weight", (2, 3, 4), (2, 4, 3), None),
    ],
)
def test_only_fused_experts_may_come_transposed(name, saved, pushed, transposed):
    specs = TensorFile([save({name: torch.ones(pushed)})]).specs.values()
    with pytest.raises(BadRequestError, match="needs") if transposed is None else nullcontext():
        found = full_weights.plan(specs, described({name: torch.ones(saved)}, []))
        assert found[name].transposed == transposed


def test_shards_are_sent_as_one_file(tmp_path):
    tensors = {name: torch.randn(each.shape) for name, each in model().items()}
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    torch.testing.assert_close(load(sent(tmp_path)), tensors, atol=0, rtol=0)

    (tmp_path / "part-1.safetensors").write_bytes(b"cut")
    with pytest.raises(BadRequestError, match=r"part-1\.safetensors: the weights are not"):
        sent(tmp_path)
    index.write_text(json.dumps({"weight_map": {UP: f"../{tmp_path.name}/part-0.safetensors"}}))
    with pytest.raises(BadRequestError, match="not in its folder"):
        sent(tmp_path)


async def test_plain_parts_are_checked_at_the_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PART_BYTES", 16)
    async with cluster(tmp_path, 0, full_weights=True) as (fleet, _):

        async def begin(data):
            upload = await fleet.call(
                "BeginUpload", policy="p", config=FULL_WEIGHTS, size=len(data)
            )
            parts = [data[start : start + 16] for start in range(0, len(data), 16)]
            return upload.upload_id, parts

        upload, parts = await begin(data := full_file())
        for index in [2, 1, 0, 1, *range(3, len(parts))]:
            await fleet.put_part(upload, index, parts[index])
        with pytest.raises(ConflictError, match="other bytes"):
            await fleet.put_part(upload, 1, parts[2])
        await fleet.call("CommitUpload", upload_id=upload)

        upload, parts = await begin(full_file(np.nan))
        for index, part in enumerate(parts):
            await fleet.put_part(upload, index, part)
        with pytest.raises(BadRequestError, match="holds NaN"):
            await fleet.call("CommitUpload", upload_id=upload)
        (kept,) = (tmp_path / "parts").iterdir()
        assert b"".join((kept / str(index)).read_bytes() for index in range(len(parts))) == data
        with pytest.raises(TooLargeError):
            await fleet.call("BeginUpload", policy="p", config=FULL_WEIGHTS, size=2**30)


async def test_a_service_for_adapters_says_so(tmp_path):
    async with cluster(tmp_path, 0) as (fleet, _):
        with pytest.raises(BadRequestError, match="start it with full_weights"):
            await fleet.push(adapters.weights(), policy="p", config=FULL_WEIGHTS)
