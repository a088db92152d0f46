"""Random models and adapters, so that a benchmark downloads nothing but a tokenizer."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, Qwen2Config

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 32
# Prompts use only the ids that the tokenizer has.
_TOKENIZER_SIZE = 49_152

# Hidden size, MLP size, layers, heads, key-value heads and vocabulary.
SHAPES = {
    "7b": (3584, 18944, 28, 28, 4, 152_064),  # Qwen2.5's
    "3b": (3072, 8192, 28, 24, 8, 128_256),  # Llama 3.2's
    "1.5b": (1536, 8960, 28, 12, 2, 151_936),  # Qwen2.5's
    "small": (512, 1536, 4, 8, 2, _TOKENIZER_SIZE),
}


def save_config(folder: Path, shape: str, tokenizer: str) -> Qwen2Config:
    hidden, mlp, layers, heads, kv_heads, vocab = SHAPES[shape]
    config = Qwen2Config(
        architectures=["Qwen2ForCausalLM"],
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=32_768,
        initializer_range=0.05,
        eos_token_id=2,
        tie_word_embeddings=shape != "7b",
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return config


def random_adapter(
    config: Qwen2Config, seed: int, rank: int = RANK
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """On every linear layer, in bfloat16."""
    hidden, mlp = config.hidden_size, config.intermediate_size
    kv = hidden // config.num_attention_heads * config.num_key_value_heads
    modules = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden, kv),
        "self_attn.v_proj": (hidden, kv),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (hidden, mlp),
        "mlp.up_proj": (hidden, mlp),
        "mlp.down_proj": (mlp, hidden),
    }
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for layer in range(config.num_hidden_layers):
        for module, (inputs, outputs) in modules.items():
            for matrix, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                key = f"base_model.model.model.layers.{layer}.{module}.lora_{matrix}.weight"
                tensors[key] = (torch.randn(shape, generator=generator) * 0.03).bfloat16()
    targets = [module.partition(".")[2] for module in modules]
    return tensors, {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": targets,
    }


def random_prompts(count: int, length: int, seed: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(100, _TOKENIZER_SIZE, (count, length), generator=generator).tolist()


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def shared_engine_arguments(kv_cache_gib: float) -> dict[str, Any]:
    """Fixed sizes let several engines share one device."""
    arguments: dict[str, Any] = {"kv_cache_memory_bytes": int(kv_cache_gib * 2**30)}
    if torch.cuda.is_available():
        return arguments | {"gpu_memory_utilization": 0.1}
    return arguments | {"enforce_eager": True, "enable_chunked_prefill": False}
