"""Random models and adapters, so that a benchmark downloads nothing but a tokenizer."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 32
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 4,
}
_TOKENIZER_SIZE = 49_152

# Hidden size, MLP size, layers, heads, key-value heads and vocabulary.
SHAPES = {
    "7b": (3584, 18944, 28, 28, 4, 152_064),  # Qwen2.5's
    "3b": (3072, 8192, 28, 24, 8, 128_256),  # Llama 3.2's
    "1.5b": (1536, 8960, 28, 12, 2, 151_936),  # Qwen2.5's
    "small": (512, 1536, 4, 8, 2, _TOKENIZER_SIZE),
    "30b-a3b": (2048, 768, 24, 32, 4, 151_936),  # Qwen3's, with half of its layers
    "qwen3.5-4b": (2560, 9216, 32, 16, 4, 248_320),
    "small-hybrid": (512, 1536, 4, 2, 1, _TOKENIZER_SIZE),
    "small-moe": (512, 128, 2, 8, 2, _TOKENIZER_SIZE),
}
_EXPERTS = {"30b-a3b": (128, 8), "small-moe": (8, 2)}
# The key and value heads of linear attention, which three layers in four have.
_LINEAR_HEADS = {"qwen3.5-4b": (16, 32), "small-hybrid": (2, 4)}


def save_config(folder: Path, shape: str, tokenizer: str) -> Any:
    hidden, mlp, layers, heads, kv_heads, vocab = SHAPES[shape]
    own: dict[str, Any] = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    if shape in _EXPERTS:
        own = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "head_dim": 128}
        own |= dict(zip(("num_experts", "num_experts_per_tok"), _EXPERTS[shape], strict=True))
        own |= {"moe_intermediate_size": mlp, "norm_topk_prob": True}
    if shape in _LINEAR_HEADS:
        own = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
        own["linear_num_key_heads"], own["linear_num_value_heads"] = _LINEAR_HEADS[shape]
        own |= {"head_dim": 256, "mamba_ssm_dtype": "float32"}
    config = AutoConfig.for_model(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=32_768,
        initializer_range=0.05,
        eos_token_id=2,
        tie_word_embeddings=shape in ("3b", "1.5b", "small", *_LINEAR_HEADS),
        dtype="bfloat16",
        **own,
    )
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    # Every id gets a text, or a stream would have nothing to show for most.
    saved = json.loads((path := folder / "tokenizer.json").read_text())
    words = saved["model"]["vocab"]
    words |= {f"Ġword{token}": token for token in range(len(words), vocab)}
    path.write_text(json.dumps(saved))
    return config


def save_model(folder: Path, shape: str, tokenizer: str) -> Any:
    config = save_config(folder, shape, tokenizer)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model


def random_adapter(
    config: Any, seed: int, rank: int = RANK, on_experts: bool = True
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """On every linear layer, in bfloat16."""
    generator, tensors, kinds = torch.Generator().manual_seed(seed), {}, set()
    for layer in range(config.num_hidden_layers):
        for module, (inputs, outputs) in _linear_layers(config, layer, on_experts).items():
            kinds.add(module.rpartition(".")[2])
            for matrix, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                key = f"base_model.model.model.layers.{layer}.{module}.lora_{matrix}.weight"
                tensors[key] = (torch.randn(shape, generator=generator) * 0.03).bfloat16()
    return tensors, {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": sorted(kinds),
    }


def _linear_layers(config: Any, layer: int, on_experts: bool) -> dict[str, tuple[int, int]]:
    """With their inputs and outputs."""
    hidden, mlp = config.hidden_size, config.intermediate_size
    head = getattr(config, "head_dim", hidden // config.num_attention_heads)
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    is_hybrid = hasattr(config, "linear_num_key_heads")
    modules = {
        "self_attn.q_proj": (hidden, 2 * queries if is_hybrid else queries),  # With a gate.
        "self_attn.k_proj": (hidden, keys),
        "self_attn.v_proj": (hidden, keys),
        "self_attn.o_proj": (queries, hidden),
    }
    if is_hybrid and config.layer_types[layer] == "linear_attention":
        heads = config.linear_num_value_heads
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = heads * config.linear_value_head_dim
        modules = {
            "linear_attn.in_proj_qkv": (hidden, 2 * keys + values),
            "linear_attn.in_proj_z": (hidden, values),
            "linear_attn.in_proj_b": (hidden, heads),
            "linear_attn.in_proj_a": (hidden, heads),
            "linear_attn.out_proj": (values, hidden),
        }
    experts = [f"mlp.experts.{each}" for each in range(getattr(config, "num_experts", 0))]
    for owner in experts * on_experts if experts else ["mlp"]:
        modules[f"{owner}.gate_proj"] = modules[f"{owner}.up_proj"] = hidden, mlp
        modules[f"{owner}.down_proj"] = mlp, hidden
    return modules


def random_prompts(count: int, length: int, seed: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(
        200, _TOKENIZER_SIZE, (count, length), generator=generator, device="cpu"
    ).tolist()


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def shared_engine_arguments(kv_cache_gib: float, quantization: str | None = None) -> dict[str, Any]:
    """Fixed sizes let several engines share one device."""
    arguments: dict[str, Any] = {"kv_cache_memory_bytes": int(kv_cache_gib * 2**30)}
    arguments |= {"quantization": quantization} if quantization else {}
    if torch.cuda.is_available():
        return arguments | {"gpu_memory_utilization": 0.1}
    return arguments | {"enforce_eager": True}
