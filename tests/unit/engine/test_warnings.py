"""What the status says of a model whose logprobs may differ from a trainer's."""

from types import SimpleNamespace

import pytest

from rollserve.engine.families import warnings


def model(name="Qwen3MoeForCausalLM", kind="qwen3_moe", images=False):
    config = SimpleNamespace(model_type=kind)
    return SimpleNamespace(
        architectures=[name],
        hf_config=config,
        multimodal_config=SimpleNamespace(language_model_only=not images),
    )


@pytest.mark.parametrize(
    ("given", "expert_adapters", "named"),
    [
        (model(), True, None),
        (model("OlmoeForCausalLM", "olmoe"), False, None),
        (model("OlmoeForCausalLM", "olmoe"), True, "adapters on experts are unverified"),
        (model("NewForCausalLM"), False, "NewForCausalLM is unverified"),
        (model(images=True), False, "images are unverified"),
    ],
)
def test_each_doubt_is_named_once(given, expert_adapters, named):
    found = warnings(given, expert_adapters)
    assert [named in each for each in found] == [True] if named else found == []
