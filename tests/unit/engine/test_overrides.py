"""A family's mend of its config holds beside the user's own engine arguments."""

import os
from unittest import mock

import pytest

from rollserve.engine.config import configure
from rollserve.errors import StartError
from rollserve.settings import Settings
from tests.support.families import FAMILIES, save_family
from tests.support.seeing import save_seeing


def configured(name, folder, length=None, **engine_args):
    save_family(FAMILIES[name], folder)
    settings = Settings(
        model=str(folder),
        dtype="bfloat16",
        max_loras=0,
        max_model_len=length,
        engine_args=engine_args,
    )
    with mock.patch.dict(os.environ):
        return configure(settings, folder, 0)


@pytest.mark.parametrize(
    "given", [{}, {"quantization": "fp8"}, {"hf_overrides": {"rms_norm_eps": 0.5}}]
)
def test_the_mend_holds(given, tmp_path):
    config = configured("Qwen3-VL-MoE", tmp_path, **given)
    model = config.model_config
    assert model.hf_text_config.norm_topk_prob is True
    assert (config.quant_config is not None) == ("quantization" in given)
    assert (getattr(model.hf_config, "rms_norm_eps", 0) == 0.5) == ("hf_overrides" in given)


def test_overrides_of_an_inner_config_are_merged_into_it(tmp_path):
    overrides = {"text_config": {"rope_parameters": {"rope_theta": 5.0}}}
    text = configured("Qwen3-VL-MoE", tmp_path, hf_overrides=overrides).model_config.hf_text_config
    assert (text.rope_parameters["rope_theta"], text.rope_parameters["mrope_section"]) == (
        5.0,
        [6, 5, 5],
    )
    assert text.norm_topk_prob is True


def test_gemmas_text_layers_learn_that_an_images_tokens_see_each_other(tmp_path):
    """On a GPU they would otherwise pick a kernel that is always causal."""
    save_seeing("Gemma 3", tmp_path)
    with mock.patch.dict(os.environ):
        whole = configure(Settings(model=str(tmp_path)), tmp_path, 0)
    assert whole.with_hf_config(whole.model_config.hf_text_config).model_config.is_mm_prefix_lm


def test_adding_yarn_keeps_theta(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    plain = configured("Mixtral", tmp_path).model_config.hf_config.rope_parameters
    found = configured("Mixtral", tmp_path, hf_overrides={"rope_parameters": yarn})
    assert (
        found.model_config.hf_config.rope_parameters == yarn | {"rope_theta": 1e6} == plain | yarn
    )


@pytest.mark.parametrize("rope", [None, {"rope_type": "dynamic", "factor": 4.0}])
def test_no_context_length_is_served_at_which_rope_differs(tmp_path, rope):
    name, given = "Phi-3, 4", {}
    if rope:
        name, given = (
            "Llama 2, 3",
            {"hf_overrides": {"rope_parameters": rope, "max_position_embeddings": 128}},
        )
    for length in (None, "auto"):
        assert configured(name, tmp_path, length, **given).model_config.max_model_len == 128
    with pytest.raises(StartError, match="above 128"):
        configured(name, tmp_path, 129, **given)
