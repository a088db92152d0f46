"""Builds single ranks of a tensor-parallel model in this process, with nobody to talk to.

    python -m tests.support.shards FAMILY...

Each rank gets a checkpoint whose linear weights are an adapter's B·A, and that adapter. It prints
the layers in which the two shares differ. vLLM's patches stay in the process, hence one of its own.
"""

import copy
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from rollserve.core.model import ModelCard, ModelRecord
from rollserve.engine import patches
from rollserve.engine.config import configure
from rollserve.engine.messages import Options
from rollserve.engine.plain_adapter import write_plain_adapter
from rollserve.engine.runner import modules
from rollserve.engine.runner.adapters import WorkerAdapters
from rollserve.engine.runner.stage import Stage
from rollserve.proof import probes
from rollserve.settings import Settings
from tests.support.families import FAMILIES, changed, save_family

# So that each divides by eight, and two KV heads must be copied.
WIDER = {"num_attention_heads": 8, "hidden_size": 256, "intermediate_size": 256}
WIDER |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "mamba_n_heads": 16}
WIDER |= {"mamba_num_heads": 16, "conv_dim": 256, "block_dim": 256}
EXPERT_COUNTS = {"num_experts", "num_local_experts", "n_routed_experts"}


def save(name, folder):
    family = FAMILIES[name]
    own = {key: each for key, each in WIDER.items() if key in family.options or "_size" in key}
    own |= {"num_attention_heads": 8}
    known = AutoConfig.for_model(family.model_type).get_text_config().to_dict()
    own |= {key: 8 for key in EXPERT_COUNTS if known.get(key) or key in family.options}
    if family.options.get("num_key_value_heads") == 4 or name == "gpt-oss":  # vLLM copies none.
        own["num_key_value_heads"] = 8
    if tower := family.tower:
        family = replace(family, tower=tower | {key: 8 for key in tower if key.endswith("heads")})
    model, layers = save_family(changed(family, **own), folder), {}
    of_text = set(model.get_decoder().modules())
    for key, module in model.named_modules():
        if type(module) is torch.nn.Linear and module in of_text:
            layers[key] = probes.Layer(module.in_features, module.out_features, 1, 0.1)
            a, b = probes.factors(key, layers[key])
            module.weight.data = torch.tensor(b @ a).float()
    model.save_pretrained(folder)
    return layers


def differing(config, folder, layers):
    """The layers whose adapter is not their weight, and those for which it is refused."""
    with set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
    tensors = load_file(folder / "model.safetensors")
    model.load_weights(each for each in tensors.items() if ".experts." not in each[0])
    worker = WorkerAdapters(config, torch.device("cpu"), model.embedding_modules)
    worker.create_lora_manager(model, config)
    manager, card = worker._adapter_manager, ModelCard.model_construct(max_lora_rank=8, max_loras=1)
    record = ModelRecord(card=card, **modules.describe_layers(manager))
    offered = {key: each for key, each in layers.items() if key in record.modules}
    adapter, dtype = [probes.make_adapter(offered)], config.model_config.dtype
    write_plain_adapter(folder, probes.ADAPTER_CONFIG, adapter, record, dtype)
    (stage := Stage(manager, 2**24)).begin(1, str(folder))
    stage.commit()
    found, targets = [], {record.modules[key].target for key in offered}
    for name, layer in manager.modules.items():
        parts = manager.packed_modules.get(name, [name])
        if isinstance(layer, BaseLinearLayerWithLoRA) and targets & {*parts}:
            pairs = zip(layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
            added = torch.cat([b[0, 0].float() @ a[0, 0].float() for a, b in pairs])
            weight = layer.base_layer.weight.float()
            if added.shape != weight.shape or (added - weight).norm() > 0.02 * weight.norm():
                found.append(name)
    assert targets
    return found, layers.keys() - offered.keys()


def check(name, folder):
    layers, wrong, refused = save(name, folder), set(), set()
    arguments = {"fully_sharded_loras": False}
    settings = Settings(model=str(folder), dtype="bfloat16", max_loras=1, engine_args=arguments)
    config = configure(settings, folder, 0)
    patches.apply(Options.of(config).patches, patches.Place.WORKER)
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/peers", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
            distributed.parallel_state._EP = copy.copy(distributed.get_tp_group())
        for ranks, rank in [(2, 0), (2, 1), (4, 2), (8, 1), (8, 7)]:
            config.parallel_config.tensor_parallel_size = ranks
            config.compilation_config.static_forward_context.clear()
            place = {"world_size": ranks, "rank_in_group": rank}
            with mock.patch.multiple(distributed.get_tp_group(), **place):
                own, left_out = differing(config, folder, layers)
            wrong |= {f"{each} of {ranks}" for each in own}
            refused |= {each.rpartition(".")[2] for each in left_out}
    return {"wrong": sorted(wrong), "refused": sorted(refused)}


if __name__ == "__main__":
    for each in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            print("\n" + json.dumps({each: check(each, Path(temporary))}), flush=True)
