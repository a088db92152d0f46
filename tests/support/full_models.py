"""Whole models to push, and a tiny Eagle3 draft."""

import copy
import json

import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support.models import CONTEXT, EOS, make_tokenizer

# No multiple of 64, so vLLM pads it too.
VOCAB = 450
DRAFT_VOCAB = 100
FIRST_DRAFT_TOKEN = 40
HIDDEN = 256


def save_base(folder, tied, **sizes):
    """It has biases, and is saved in several shards."""
    torch.manual_seed(0)
    config = Qwen2Config(
        **{"hidden_size": HIDDEN, "intermediate_size": 384, "num_hidden_layers": 3} | sizes,
        vocab_size=VOCAB,
        num_attention_heads=sizes.get("hidden_size", HIDDEN) // 64,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.02 if sizes else 0.08,
        tie_word_embeddings=tied,
        bos_token_id=None,
        eos_token_id=EOS,
    )
    model = Qwen2ForCausalLM(config).eval()
    save(model, folder, "500MB" if sizes else "3MB")
    return model


def save(model, folder, shard_size="3MB"):
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)


@torch.no_grad()
def trained(base, seed):
    """A copy in which every tensor has moved far enough to show in logprobs."""
    torch.manual_seed(seed)
    model = copy.deepcopy(base)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=base.config.initializer_range / 2)
    return model


def padded(tensors, **rows):
    """As Megatron holds them. `rows` gives the number to add, by a module's name."""
    return {
        name: torch.cat([tensor, torch.ones(count, tensor.shape[1])])
        if (count := rows.get(name.removesuffix(".weight").rpartition(".")[2]))
        else tensor
        for name, tensor in tensors.items()
    }


def save_draft(folder):
    """Gives its tensors, and the speculative_config for it."""
    torch.manual_seed(1)
    shapes = {
        "embed_tokens": (VOCAB, HIDDEN),
        "lm_head": (DRAFT_VOCAB, HIDDEN),
        "fc": (HIDDEN, 3 * HIDDEN),
        "midlayer.self_attn.q_proj": (HIDDEN, 2 * HIDDEN),
        "midlayer.self_attn.k_proj": (128, 2 * HIDDEN),
        "midlayer.self_attn.v_proj": (128, 2 * HIDDEN),
        "midlayer.self_attn.o_proj": (HIDDEN, HIDDEN),
        "midlayer.mlp.gate_proj": (384, HIDDEN),
        "midlayer.mlp.up_proj": (384, HIDDEN),
        "midlayer.mlp.down_proj": (HIDDEN, 384),
    }
    tensors = {f"{name}.weight": torch.randn(shape) * 0.05 for name, shape in shapes.items()}
    for norm in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
        tensors[f"midlayer.{norm}.weight"] = torch.ones(HIDDEN)
    tensors["norm.weight"] = torch.ones(HIDDEN)
    tensors["d2t"] = torch.full((DRAFT_VOCAB,), FIRST_DRAFT_TOKEN)
    tensors["t2d"] = torch.isin(torch.arange(VOCAB), torch.arange(DRAFT_VOCAB) + FIRST_DRAFT_TOKEN)
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "draft_vocab_size": DRAFT_VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": 384,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors, {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}


def always_first(draft):
    """With a head of zeros, a draft always proposes FIRST_DRAFT_TOKEN."""
    return draft | {"lm_head.weight": torch.zeros(DRAFT_VOCAB, HIDDEN)}


def accepted_share(read_metrics, work):
    """Of the tokens that the draft proposed during `work`."""

    def counts():
        families = text_string_to_metric_families(read_metrics())
        found = {each.name: each.samples[0].value for each in families if each.samples}
        return torch.tensor(
            [found[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft")]
        )

    before = counts()
    work()
    accepted, proposed = counts() - before
    return float(accepted / proposed)
