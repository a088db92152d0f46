"""An adapter that was trained on another base is refused, whichever way it comes."""

import pytest
import torch
from safetensors.torch import save_file

from rollserve.engine.loader import sample_base
from rollserve.errors import BadRequestError
from tests.support import adapters
from tests.support.in_process import cluster
from tests.support.scripted import SCRIPTED
from tests.support.verl_stub import pusher_for

EMBEDDING, LAYER = "model.embed_tokens.weight", "model.layers.0.q_proj.weight"
IN_PEFT = "base_model.model.model.layers.0.q_proj.base_layer.weight"
OWN = {name: torch.from_numpy(each) for name, each in adapters.tensors().items()}


def saved(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(parents=True)
    state = {EMBEDDING: torch.randn(9, 6), LAYER: torch.randn(4, 6)}
    save_file(state, folder / "model.safetensors")
    return state


def serving(tmp_path, quantized=False):
    frozen = sample_base([tmp_path / "ours/tiny/model.safetensors"], quantized)
    return cluster(tmp_path / "store", 0, record=SCRIPTED.model_copy(update={"frozen": frozen}))


@pytest.fixture
def base(tmp_path):
    saved(tmp_path / "theirs/tiny", 2), saved(tmp_path / "copy", 1)
    return saved(tmp_path / "ours/tiny", 1)


async def test_a_folder_is_checked_against_the_base_that_it_names(tmp_path, base):
    save_file(OWN, tmp_path / "adapter_model.safetensors")
    async with serving(tmp_path) as (_, door):

        def push(named, **options):
            config = adapters.CONFIG | {"base_model_name_or_path": str(named)}
            return door.client().push("p", tmp_path, config, **options)

        for named, cause in ((tmp_path / "theirs/tiny", "q_proj"), ("org/other", "org/other")):
            with pytest.raises(BadRequestError, match=f"{cause}.*check_base=False"):
                await push(named)
            await push(named, check_base=False)
        assert [await push(tmp_path / "copy"), await push("org/tiny")] == [3, 4]


async def test_verls_base_is_checked(tmp_path, base, monkeypatch):
    async with serving(tmp_path) as (_, door):
        pusher = pusher_for(door.client(), monkeypatch, str(tmp_path / "theirs/tiny"))
        with pytest.raises(BadRequestError, match="q_proj"):
            await pusher.update_weights(OWN.items(), adapters.CONFIG)
        pusher = pusher_for(door.client(), monkeypatch, str(tmp_path / "copy"))
        await pusher.update_weights(OWN.items(), adapters.CONFIG)


@pytest.mark.parametrize("change", [lambda each: each + 0.1, lambda each: each.repeat(2, 1)])
async def test_a_quantized_base_still_knows_its_embedding(tmp_path, base, change):
    async with serving(tmp_path, quantized=True) as (_, door):
        state = OWN | {EMBEDDING: base[EMBEDDING], IN_PEFT: torch.zeros(4, 6, dtype=torch.int8)}
        await door.client().push("p", state, adapters.CONFIG)
        with pytest.raises(BadRequestError, match="embed_tokens"):
            await door.client().push(
                "p", OWN | {EMBEDDING: change(base[EMBEDDING])}, adapters.CONFIG
            )


@pytest.mark.parametrize(
    "packed",
    [
        {IN_PEFT: torch.zeros(12, 1, dtype=torch.uint8)},
        {IN_PEFT: torch.zeros(6, 1, dtype=torch.bfloat16)},
        {IN_PEFT: torch.zeros(4, 6, dtype=torch.int8)},
        {IN_PEFT.replace("weight", "qweight"): torch.zeros(1, 4, dtype=torch.int32)},
    ],
    ids=["4 bits", "4 bits in floats", "8 bits", "GPTQ"],
)
async def test_a_quantized_trainer_of_a_plain_base_must_say_that_it_is_meant(
    tmp_path, base, packed
):
    state = OWN | packed | {EMBEDDING: base[EMBEDDING]}
    async with serving(tmp_path) as (_, door):
        with pytest.raises(BadRequestError, match=r"q_proj\.weight' quantized"):
            await door.client().push("p", state, adapters.CONFIG)
        assert await door.client().push("p", state, adapters.CONFIG, check_base=False) == 1
