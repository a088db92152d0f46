"""Random models and adapters, so that a benchmark downloads nothing but a tokenizer."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 32
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 4,
}
_TOKENIZER_SIZE = 49_152

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def _shape(kind: str, sizes: tuple[int, ...], vocab: int, tied: bool, **own: Any) -> dict[str, Any]:
    own |= dict(zip(_SIZES.split(), sizes, strict=True))
    if "num_experts" in own:
        own |= {"moe_intermediate_size": sizes[1], "norm_topk_prob": True}
    return own | {"model_type": kind, "vocab_size": vocab, "tie_word_embeddings": tied}


def _hybrid(key_heads: int, value_heads: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return heads | {"head_dim": 256, "mamba_ssm_dtype": "float32"}


def _experts(count: int, chosen: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen}


def _gemma(window: int, shared: int) -> dict[str, Any]:
    own = {
        "sliding_window": window,
        "num_kv_shared_layers": shared,
        "final_logit_softcapping": 30.0,
    }
    return own | {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256}


SHAPES = {
    "7b": _shape("qwen2", (3584, 18944, 28, 28, 4), 152_064, False),  # Qwen2.5's
    "3b": _shape("qwen2", (3072, 8192, 28, 24, 8), 128_256, True),  # Llama 3.2's
    "1.5b": _shape("qwen2", (1536, 8960, 28, 12, 2), 151_936, True),  # Qwen2.5's
    "qwen3-4b": _shape("qwen3", (2560, 9728, 36, 32, 8), 151_936, True, head_dim=128),
    "qwen3.5-4b": _shape("qwen3_5_text", (2560, 9216, 32, 16, 4), 248_320, True, **_hybrid(16, 32)),
    "gemma4-e4b": _shape("gemma4_text", (2560, 10240, 42, 8, 2), 262_144, True, **_gemma(512, 18)),
    # Qwen3's with half of its layers, and Qwen3.5's with 12 of 40.
    "30b-a3b": _shape(
        "qwen3_moe", (2048, 768, 24, 32, 4), 151_936, False, head_dim=128, **_experts(128, 8)
    ),
    "35b-a3b": _shape(
        "qwen3_5_moe_text",
        (2048, 512, 12, 16, 2),
        248_320,
        False,
        **_hybrid(16, 32) | _experts(256, 8),
    ),
    "small": _shape("qwen2", (512, 1536, 4, 8, 2), _TOKENIZER_SIZE, True),
    "small-hybrid": _shape(
        "qwen3_5_text", (512, 1536, 4, 2, 1), _TOKENIZER_SIZE, True, **_hybrid(2, 4)
    ),
    "small-windows": _shape(
        "gemma4_text", (512, 1536, 8, 8, 2), _TOKENIZER_SIZE, True, **_gemma(128, 2)
    ),
    "small-moe": _shape(
        "qwen3_moe", (512, 128, 2, 8, 2), _TOKENIZER_SIZE, False, head_dim=128, **_experts(8, 2)
    ),
}


def save_config(folder: Path, shape: str, tokenizer: str) -> Any:
    own, vocab = SHAPES[shape], SHAPES[shape]["vocab_size"]
    config = AutoConfig.for_model(
        **own | ({"vocab_size_per_layer_input": vocab} if "sliding_window" in own else {}),
        architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[own["model_type"]]],
        max_position_embeddings=65_536,
        initializer_range=0.05,
        eos_token_id=2,
        dtype="bfloat16",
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
    # Gemma 4 leaves attention's scale to these. At 1, rounding alone moves logprobs by 0.4.
    for name, weight in model.named_parameters():
        if config.model_type == "gemma4_text" and name.endswith("q_norm.weight"):
            weight.data.fill_(len(weight) ** -0.5)
    model.save_pretrained(folder)
    return model


def random_adapter(
    config: Any, seed: int, rank: int = RANK, on_experts: bool = True
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """On every linear layer, in bfloat16."""
    generator, tensors, kinds = torch.Generator().manual_seed(seed), {}, set()
    for module, inputs, outputs in _linear_layers(config, on_experts):
        kinds.add(module.rpartition(".")[2])
        for matrix, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            key = f"base_model.model.{module}.lora_{matrix}.weight"
            tensors[key] = (torch.randn(shape, generator=generator) * 0.03).bfloat16()
    return tensors, {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": sorted(kinds),
    }


def _linear_layers(config: Any, on_experts: bool) -> Iterator[tuple[str, int, int]]:
    """Those of attention and the MLPs, with their inputs and outputs."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and re.search(r"(attn|mlp)\.\w*proj", name):
            yield name, module.in_features, module.out_features
        elif on_experts and name.endswith(".experts"):
            count, hidden, inner = module.down_proj.shape
            for expert in range(count):
                yield from ((f"{name}.{expert}.{e}_proj", hidden, inner) for e in ("gate", "up"))
                yield f"{name}.{expert}.down_proj", inner, hidden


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
    arguments["gdn_prefill_backend"] = "triton"  # FlashInfer's would need nvcc.
    arguments |= {"quantization": quantization} if quantization else {}
    if torch.cuda.is_available():
        return arguments | {"gpu_memory_utilization": 0.1}
    return arguments | {"enforce_eager": True}
