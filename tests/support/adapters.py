"""Small hand-made adapters and a model record, for tests that need no engine."""

import numpy as np
from safetensors.numpy import save

from rollserve.core.model import ModelCard, ModelIdentity, ModelRecord, Module

CARD = ModelCard(
    identity=ModelIdentity(name="tiny", fingerprint="abc"),
    dtype="float32",
    vocab_size=100,
    eos_token_ids=[0],
    max_model_len=50,
    max_lora_rank=8,
    max_loras=2,
)
RECORD = ModelRecord(
    card=CARD,
    modules={
        "model.layers.0.q_proj": Module(target="q", in_features=6, out_features=4),
        "model.layers.0.up_proj": Module(target="up", in_features=6, out_features=10),
        "alias.layers.0.q_proj": Module(target="q", in_features=6, out_features=4),
    },
)
CONFIG = {"r": 2, "lora_alpha": 4}
A = "base_model.model.model.layers.0.q_proj.lora_A.weight"
B = "base_model.model.model.layers.0.q_proj.lora_B.weight"


def tensors(value=0.5):
    return {A: np.full((2, 6), value, np.float32), B: np.full((4, 2), value, np.float32)}


def weights(value=0.5):
    return save(tensors(value))
