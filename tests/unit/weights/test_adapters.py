import dataclasses
import json
import math

import numpy as np
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollserve.client.adapter import open_adapter
from rollserve.errors import BadRequestError
from rollserve.weights import adapters, lora_config
from rollserve.weights.checks import Checks
from rollserve.weights.tensors import TensorFile, header_size
from rollserve.weights.values import _largest_magnitude
from tests.support.adapters import CONFIG, RECORD, A, B, tensors, weights

# They choose modules, describe the run or matter only in training. The tensors say the rest.
HARMLESS_OPTIONS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "runtime_config", "lora_dropout", "fan_in_fan_out", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These have an effect only through an option that is checked.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
}

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


def check(config=CONFIG, data=None):
    data = weights() if data is None else bytes(data)
    header = data[: header_size(data, len(data))]
    list(Checks.of(config, header, len(data), RECORD).scan([data]))
    return adapters.plan(config, TensorFile([data]), RECORD)


def test_every_option_of_peft_has_been_considered():
    checked = {"peft_type", "bias", "init_lora_weights", *lora_config.UNSUPPORTED_OPTIONS}
    considered = checked | lora_config.LoraConfig.model_fields.keys() | HARMLESS_OPTIONS
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} == considered


@pytest.mark.parametrize(
    "option", [*lora_config.UNSUPPORTED_OPTIONS, "peft_type", "bias", "init_lora_weights"]
)
@pytest.mark.parametrize("value", ["on", {}, [1]])
def test_an_unsupported_option_is_refused_by_name(option, value):
    with pytest.raises(BadRequestError, match=option):
        check(CONFIG | {option: value})


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 4 / math.sqrt(2)),
        ({"alpha_pattern": {"proj": 100, "q_proj": 1, "0.q_proj": 50}}, 0.5),
        ({"r": 8, "rank_pattern": {r"layers\.\d+\.q_proj": 2}}, 2),
        ({"use_dora": False, "modules_to_save": [], "rank_pattern": None}, 2),
    ],
)
def test_the_scale_follows_the_config(options, scale):
    assert [layer.scale for layer in check(CONFIG | options)] == [scale]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"r": 4}, "rank of 4"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(options, named):
    with pytest.raises(BadRequestError, match=named):
        check(CONFIG | options)


@pytest.mark.parametrize(
    ("twin", "named"),
    [
        (A.replace("model.layers", "alias.layers"), "the same matrix"),
        (f"_orig_mod.{A}", "the same matrix"),
        (A.replace(".weight", ".other.weight"), "second adapter"),
    ],
)
def test_a_matrix_cannot_come_twice(twin, named):
    with pytest.raises(BadRequestError, match=named):
        check(data=safetensors.numpy.save(tensors() | {twin: tensors()[A]}))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_values_are_checked_in_every_dtype(dtype):
    def push(value):
        held = {key: torch.tensor(array, dtype=dtype) for key, array in tensors().items()}
        held[B][3, 1] = value
        return check(data=safetensors.torch.save(held))

    assert push(-32_000)
    for value in (torch.nan, torch.inf, -torch.inf):
        with pytest.raises(BadRequestError, match=r"lora_B\.weight' holds NaN or infinity"):
            push(value)
    for value in (-40_000, 40_000):
        with pytest.raises(BadRequestError, match="at a scale of 2"):
            push(value)


@given(st.lists(st.floats(width=32), min_size=1, max_size=5))
def test_the_largest_magnitude_is_found_whatever_the_signs(values):
    array = np.array(values, np.float32)
    np.testing.assert_equal(_largest_magnitude(array.tobytes(), "F32"), np.abs(array).max())


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), max_size=4), st.integers(1, 200))
def test_what_the_sdk_writes_reads_back_from_parts_of_any_size(shapes, part_size):
    held = {f"t{index}é": torch.randn(shape).bfloat16().T for index, shape in enumerate(shapes)}
    adapter = open_adapter(held, CONFIG)
    parts = list(adapter.parts(part_size))
    assert [len(part) for part in parts[:-1]] == [part_size] * (len(parts) - 1)
    assert sum(map(len, parts)) == adapter.size
    theirs, ours = safetensors.torch.load(b"".join(parts)), TensorFile(parts)
    assert theirs.keys() == ours.specs.keys() == held.keys()
    for name, tensor in held.items():
        assert theirs[name].equal(tensor)
        assert ours.read(name) == theirs[name].view(torch.uint8).numpy().tobytes()


@given(st.data())
def test_a_damaged_file_is_refused_or_is_one_that_safetensors_reads(data):
    damaged = bytearray(weights())
    place = data.draw(st.integers(0, len(damaged) - 1))
    damaged[place : place + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    try:
        check(data=damaged)
    except BadRequestError:
        return
    assert all(
        np.isfinite(array).all() for array in safetensors.numpy.load(bytes(damaged)).values()
    )


@given(st.sampled_from(["dtype", "shape", "data_offsets"]), JSON)
def test_a_header_with_a_wrong_field_is_refused(field, value):
    header = {
        A: {"dtype": "F32", "shape": [2, 6], "data_offsets": [0, 48]},
        B: {"dtype": "F32", "shape": [4, 2], "data_offsets": [48, 80]} | {field: value},
    }
    text = json.dumps(header).encode()
    with pytest.raises(BadRequestError):
        check(data=len(text).to_bytes(8, "little") + text + bytes(80))


@given(st.sampled_from([field.name for field in dataclasses.fields(peft.LoraConfig)]), JSON)
def test_any_config_gives_a_finite_scale_or_a_400(option, value):
    try:
        (layer,) = check(CONFIG | {option: value})
    except BadRequestError:
        return
    assert math.isfinite(layer.scale)


@pytest.mark.parametrize(
    ("source", "config", "named"),
    [
        ({A: torch.zeros(2, 6)}, None, "needs its LoraConfig"),
        ({A: torch.zeros(2, 6, dtype=torch.int8)}, CONFIG, "int8"),
        ({A: torch.zeros(2, 6, device="meta")}, CONFIG, "meta device"),
        (torch.nn.Linear(1, 1), None, "cannot push a Linear"),
    ],
)
def test_the_sdk_names_what_it_cannot_send(source, config, named):
    with pytest.raises(BadRequestError, match=named):
        open_adapter(source, config)
