import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from rollserve.core.limits import MIB
from tests.support import full_models
from tests.support.memory import watch_growth
from tests.support.models import VOCAB, assert_exact, with_adapter
from tests.support.service import Service, wait_for


@pytest.mark.long
def test_a_push_of_1_5_gib_is_held_about_once_in_any_process(tokenizer, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 32768, "num_hidden_layers": 8}
    base = LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCAB, num_attention_heads=4, eos_token_id=0, **sizes)
    ).eval()
    for part in (base, tokenizer):
        part.save_pretrained(tmp_path / "model")
    model = with_adapter(base, seed=1, r=512, lora_alpha=8)
    size = sum(each.nbytes for name, each in model.named_parameters() if "lora_" in name)
    assert size > 1536 * MIB
    # vLLM's CPU kernels copy the adapter for each token, so the engine is given few at once.
    flags = ["--max-lora-rank", 512, "--max-loras", 1, "--max-model-len", 8, "--engine-args"]
    flags.append(
        '{"max_num_seqs": 1, "max_num_batched_tokens": 8, "kv_cache_memory_bytes": 67108864}'
    )
    with Service(tmp_path / "model", tmp_path / "store", *flags) as service:
        client = service.wait_until_ready().client()
        with watch_growth(service) as growth:
            client.push("large", model)
            wait_for(lambda: client.status().replicas[0].loaded_versions, pause=0.5)
        assert_exact(model, client.rollout([[5, 6]], policy="large", max_tokens=2), 1)
        client.close()
    assert max(growth.values()) * MIB <= 1.5 * size
    (proxy,) = (grown for name, grown in growth.items() if "Proxy" in name)
    assert proxy < 256


@pytest.mark.long
def test_a_model_of_2_gib_adds_at_most_1_gib_to_any_process(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 10}
    model = full_models.trained(full_models.save_base(tmp_path / "model", False, **sizes), seed=1)
    assert sum(each.nbytes for each in model.parameters()) > 2048 * MIB
    flags = ["--full-weights", "--max-model-len", 64]
    with Service(tmp_path / "model", tmp_path / "store", *flags) as service:
        client = service.wait_until_ready().client(deltas=False)
        for version in (1, 2):
            with watch_growth(service) as growth:
                client.push("large", model)
                groups = client.rollout([[5, 6]], policy="large", max_tokens=2)
            assert_exact(model, groups, version)
            assert max(growth.values()) <= 1024
        client.close()
