"""One rank of an FSDP2 trainer: sharded_trainer.py URL MODEL lora|full POLICY"""

import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import rollserve
from tests.support.full_models import trained
from tests.support.models import with_adapter

url, folder, mode, policy = sys.argv[1:]
torch.distributed.init_process_group("gloo")
mesh, base = init_device_mesh("cpu", (2,)), AutoModelForCausalLM.from_pretrained(folder)
with rollserve.Client(url) as client:
    for seed in (1, 2):
        model = with_adapter(base, seed) if mode == "lora" else trained(base, seed)
        for layer in [each for each in model.modules() if "DecoderLayer" in type(each).__name__]:
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
        if seed == 1:
            first = client.push(policy, model)
            assert first == client.policy(policy).version
        else:
            version = client.start_push(policy, model).result()
            assert version == (None if torch.distributed.get_rank() else first + 1)
    if mode == "lora":
        model.base_model.model.model.layers[1].mlp.down_proj.base_layer.weight.data.mul_(1.2)
        with pytest.raises(rollserve.BadRequestError, match=r"1\.mlp\.down_proj"):
            client.push(policy, model)
torch.distributed.destroy_process_group()
