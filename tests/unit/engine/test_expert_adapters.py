"""Each form of an adapter on experts, converted, against PEFT's own deltas."""

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

from rollserve.client.adapter import open_adapter
from rollserve.core.model import Experts, ModelRecord
from rollserve.engine.plain_adapter import WEIGHTS_FILE, write_plain_adapter
from rollserve.errors import BadRequestError
from tests.support.adapters import CARD
from tests.support.families import FAMILIES, Family, save_family
from tests.support.models import with_adapter

FUSED = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def convert(folder, base, source, config=None, known=True):
    """By layer, the deltas of the fused weights as the model keeps them."""
    own = base.model.layers[0].mlp.experts
    joined = base.config.model_type == "gpt_oss"
    hidden, intermediate = own.down_proj.shape[1:][:: -1 if joined else 1]
    experts = Experts(
        count=4, hidden=hidden, intermediate=intermediate, joined=joined, transposed=joined
    )
    record = ModelRecord(card=CARD, modules={}, experts=dict.fromkeys(range(2 * known), experts))
    payload = open_adapter(source, config)
    write_plain_adapter(folder, payload.config, list(payload.parts(999)), record, torch.float32)
    tensors = load_file(folder / WEIGHTS_FILE)

    def delta(layer, part):
        key = f"base_model.model.rollserve_{part}_{layer}.lora_"
        found = tensors[f"{key}B.weight"] @ tensors[f"{key}A.weight"]
        return found.mT if joined else found

    return {
        (layer, name): torch.cat([delta(layer, part) for part in parts], 1)
        for layer in range(2)
        for name, parts in {
            "gate_up_proj": ["gate_up"] if joined else ["gate", "up"],
            "down_proj": ["down"],
        }.items()
    }


def assert_like_peft(found, model):
    wanted = {
        (int(name.split(".")[4]), layer.parameter_name): layer.get_delta_weight("default")
        for name, layer in model.named_modules()
        if hasattr(layer, "parameter_name")
    }
    assert wanted
    for key, delta in found.items():
        assert torch.allclose(delta, wanted.get(key, torch.zeros_like(delta)), atol=1e-5)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its gate and up projections together are square, so their shape does not tell the layout."""
    family = Family("qwen3_moe", {"moe_intermediate_size": 64})
    return save_family(family, tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Mixtral", "gpt-oss"])
@pytest.mark.parametrize(
    "options",
    [
        FUSED
        | {
            "use_rslora": True,
            "alpha_pattern": {"down_proj": 5},
            "rank_pattern": {"gate_up_proj": 2},
        },
        FUSED | {"target_parameters": ["experts.gate_up_proj"]},
        FUSED | {"target_parameters": ["experts.down_proj"]},
    ],
)
def test_fused_experts_from_memory_and_from_a_folder(tmp_path, name, options):
    model = with_adapter(base := save_family(FAMILIES[name], tmp_path / "base"), 0, **options)
    model.save_pretrained(tmp_path / "saved")
    for source in (model, tmp_path / "saved"):
        assert_like_peft(convert(tmp_path, base, source), model)


def test_targeting_the_modules_doubles_the_rank(tmp_path, qwen):
    model = with_adapter(qwen, 0, r=4, target_modules=["gate_proj", "up_proj", "down_proj"])
    assert 8 in model.peft_config["default"].rank_pattern.values()
    model.save_pretrained(tmp_path / "saved")
    for source in (model, tmp_path / "saved"):
        assert_like_peft(convert(tmp_path, qwen, source), model)


def test_the_older_layout_and_modules_for_each_expert(tmp_path, qwen):
    model = with_adapter(qwen, 0, **FUSED)
    state, config, older, apart = (
        get_peft_model_state_dict(model),
        {"r": 8, "lora_alpha": 16},
        {},
        {},
    )
    for key in (key for key in state if "lora_A" in key):
        a, b = state[key].view(4, 8, -1), state[other := key.replace("_A", "_B")].view(-1, 8, 4)
        older |= {key: b.permute(2, 1, 0).flatten(0, 1), other: a.permute(2, 1, 0).flatten(1)}
        names = ["w1", "up_proj"] if "base_layer" in key else ["down_proj"]
        for expert in range(4):
            for name, rows in zip(names, b[..., expert].chunk(len(names)), strict=True):
                module = f"{key.partition('experts')[0]}experts.{expert}.{name}"
                apart |= {f"{module}.lora_A.weight": a[expert], f"{module}.lora_B.weight": rows}
    assert_like_peft(convert(tmp_path, qwen, older, config | {"peft_version": "0.18.1"}), model)
    assert_like_peft(convert(tmp_path, qwen, apart, config), model)
    for tensors, named in ((older, "peft_version"), (apart | state, "another tensor")):
        with pytest.raises(BadRequestError, match=named):
            convert(
                tmp_path, qwen, tensors, config | {"peft_version": "0.22" * (tensors is not older)}
            )
    with pytest.raises(BadRequestError, match="expert_adapters"):
        convert(tmp_path, qwen, model, known=False)
