"""What the status says of a model whose logprobs may differ from a trainer's."""

from types import SimpleNamespace

import pytest

from rollserve.engine.families import warnings

LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 128}


def model(name="Qwen3MoeForCausalLM", kind="qwen3_moe", images=False, length=128, rope=None):
    config = SimpleNamespace(model_type=kind, rope_parameters=rope)
    return SimpleNamespace(
        architectures=[name],
        hf_config=config,
        hf_text_config=config,
        multimodal_config=SimpleNamespace(language_model_only=not images),
        max_model_len=length,
    )


@pytest.mark.parametrize(
    ("given", "expert_adapters", "named"),
    [
        (model(), True, None),
        (model("OlmoeForCausalLM", "olmoe"), False, None),
        (model("OlmoeForCausalLM", "olmoe"), True, "adapters on experts are unverified"),
        (model("NewForCausalLM"), False, "NewForCausalLM is unverified"),
        (model(images=True), False, "images are unverified"),
        (model(rope=LONG_ROPE), False, None),
        (model(rope=LONG_ROPE, length=129), False, "max_model_len above 128"),
        (model(rope={"rope_type": "dynamic"}), False, "dynamic RoPE"),
    ],
)
def test_each_doubt_is_named_once(given, expert_adapters, named):
    found = warnings(given, expert_adapters)
    assert [named in each for each in found] == [True] if named else found == []
