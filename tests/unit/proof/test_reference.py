"""The reference that is computed a layer at a time, against transformers and PEFT run as usual."""

import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load, load_file, save_file
from transformers import AutoModelForCausalLM

from rollserve.proof import probes, reference
from rollserve.proof.shelf import find_reference
from tests.support import models
from tests.support.engine import Shelf
from tests.support.families import FAMILIES, changed, save_family

PLAIN = {"fingerprint": "", "overrides": {}, "dtype": "float32", "fp8": False, "fp8_cache": False}
PLAIN |= {"longest": 500, "usual": 128, "adapters": False, "experts": False, "images": None}


def subject(**own):
    return probes.Subject(**PLAIN | own, trust_remote_code=False)


def distance(model, found, probe):
    text = found.text[: probe.length]
    wanted = models.pick(models.logits_for(model, text[:-48], text[-48:]), text[-48:])
    return (wanted - torch.tensor(probe.logprobs)).abs().max()


@pytest.mark.parametrize("name", ["Gemma 4, shared keys", "Mixtral", "gpt-oss"])
def test_each_probe_has_the_logprobs_of_peft(name, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_QUERIES_AT_ONCE", 50)
    base = save_family(FAMILIES[name], tmp_path)
    found = reference.compute(tmp_path, subject(adapters=True, experts=True))
    assert any("experts" in each.name for each in found.probes) == ("Gemma" not in name)
    for probe in found.probes:
        model, first = base, next(iter(probe.layers), "")
        if first:
            targets = {"target_modules": list(probe.layers)}
            if "experts" in first:
                part = "gate_up_proj" if first.endswith("base_layer") else "down_proj"
                targets = {"target_modules": [], "target_parameters": [f"experts.{part}"]}
            model = get_peft_model(base, LoraConfig(r=1, lora_alpha=1, **targets))
            tensors = {}
            for key, each in load(probes.make_adapter(probe.layers)).items():
                key = key.replace(".base_layer", "")
                if first.endswith("embed_tokens"):
                    key = key.replace("lora_", "lora_embedding_").removesuffix(".weight")
                tensors[f"base_model.model.{key}"] = each
            set_peft_model_state_dict(model, tensors)
        assert distance(model, found, probe) < 1e-4, probe.name
        base = model.unload() if first else base
        assert not first or distance(base, found, probe) > 0.01


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_an_override_adds_yarn_keeps_theta_and_gets_a_probe_past_the_old_length(key, tmp_path):
    save_family(FAMILIES["Mixtral"], tmp_path)
    yarn = {"factor": 4.0, "original_max_position_embeddings": 200}
    found = reference.compute(tmp_path, subject(overrides={key: yarn | {"type": "yarn"}}))
    meant = yarn | {"rope_type": "yarn", "rope_theta": 1e6}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, rope_parameters=meant)
    assert found.probes[-1].name == "past RoPE's original length of 200 tokens"
    assert distance(model, found, found.probes[-1]) < 1e-4


def test_the_error_is_that_of_the_engines_precision(tmp_path):
    save_family(FAMILIES["Qwen3-MoE"], tmp_path)
    rougher = [{}, {"dtype": "float16"}, {"dtype": "bfloat16"}, {"fp8_cache": True}, {"fp8": True}]
    errors = [reference.compute(tmp_path, subject(**own)).probes[0].error for own in rougher]
    assert errors == sorted(set(errors))
    assert errors[0] == 0


def test_a_checkpoint_in_fp8_is_read_with_its_scales(tmp_path):
    base = save_family(changed(FAMILIES["Qwen3"], intermediate_size=256), tmp_path)
    tensors, config = load_file(path := tmp_path / "model.safetensors"), base.config.to_dict()
    for name in [each for each in tensors if "_proj" in each]:
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([e // 64 for e in tensors[name].shape], 1 / 64)
        base.state_dict()[name].copy_(tensors[name].float() / 64)
    save_file(tensors, path)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = reference.compute(tmp_path, subject())
    assert distance(base, found, found.probes[0]) < 1e-4


async def test_the_store_spares_the_next_replica_and_a_failure_is_told_and_not_kept(tmp_path):
    save_family(FAMILIES["Qwen3"], tmp_path)
    shelf = Shelf({subject().key: b'{"text": [1'})
    first = await find_reference(shelf, tmp_path, subject())
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "1.mlp.up" not in name}, path)
    assert await find_reference(shelf, tmp_path, subject()) == first
    failure = await find_reference(shelf, tmp_path, subject(dtype="float16"))
    assert "no model.layers.1.mlp.up_proj.weight" in failure
    assert shelf.keys() == {subject().key}


@pytest.mark.long
def test_ten_times_the_depth_takes_no_more_memory(tmp_path):
    program = (
        "import resource, runpy; runpy.run_module('rollserve.proof.reference', {}, '__main__')"
    )
    program += "; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    wide, peaks = {"hidden_size": 1024, "intermediate_size": 4096}, []
    for depth in (4, 40):
        folder = tmp_path / str(depth)
        save_family(changed(FAMILIES["Qwen3"], **wide, num_hidden_layers=depth), folder)
        command = [sys.executable, "-c", program, folder, tmp_path / "out"]
        given = subject(dtype="bfloat16", adapters=True).model_dump_json()
        peaks.append(int(subprocess.check_output(command, input=given, text=True)) / 1024)
    layer = 3 * 1024 * 4096 * 4 / 2**20
    print(f"MiB: {peaks}, and {layer} a layer")
    assert peaks[1] - peaks[0] < 3 * layer
