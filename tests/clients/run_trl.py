"""Stock AsyncGRPOTrainer for six steps. What is added lets it run on a CPU, and keeps a record."""

import json
import shutil
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AttentionInterface
from trl import AsyncGRPOConfig, AsyncGRPOTrainer


def reward(completion_ids, **_):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def tree_attention(module, query, key, value, mask, tree_kv_index, scaling=None, **tree):
    """TRL's own needs FlashAttention. Each segment's mask is causal, and aligned at the end."""
    queries, keys = (tree[f"tree_cu_chains_{side}"].diff().tolist() for side in "qk")
    blocks = [torch.ones(q, k).tril(k - q) for q, k in zip(queries, keys, strict=True)]
    attended = torch.nn.functional.scaled_dot_product_attention(
        query,
        key[:, :, tree_kv_index],
        value[:, :, tree_kv_index],
        attn_mask=torch.block_diag(*blocks).bool(),
        scale=scaling,
        enable_gqa=True,
    )
    return attended.transpose(1, 2), None


def main(model, url, output, seed):
    torch.cuda.get_device_name = lambda *_: "CPU"
    torch.manual_seed(int(seed))
    config = AsyncGRPOConfig(
        output,
        vllm_server_base_url=url,
        use_cpu=True,
        bf16=False,
        dtype="float32",
        gradient_checkpointing=False,
        token_budget=256,
        max_staleness=1,
        max_steps=6,
        max_concurrent_rollouts=8,
        num_generations=4,
        max_completion_length=8,
        learning_rate=1e-2,
        seed=int(seed),
        report_to=[],
        save_strategy="no",
    )
    chats = [[{"role": "user", "content": f"The number {index}"}] for index in range(500)]
    trainer = AsyncGRPOTrainer(
        model,
        reward,
        config,
        Dataset.from_dict({"prompt": chats}),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    AttentionInterface.register("tree_fa3", tree_attention)

    load, queue = trainer.vllm_client.load_lora_adapter, trainer.rollout_queue
    get = queue.get

    def keep_and_load(name, path):
        shutil.copytree(path, Path(output, "kept", name))
        load(name, path)

    def get_and_keep(*arguments, **options):
        sample = get(*arguments, **options)
        if isinstance(sample, int):  # The id of a group that TRL dropped for its equal rewards.
            return sample
        fields = ("input_ids", "completion_mask", "old_log_probs")
        kept = {field: getattr(sample, field).tolist() for field in fields}
        with Path(output, "samples.jsonl").open("a") as file:
            print(json.dumps(kept), file=file)
        return sample

    trainer.vllm_client.load_lora_adapter, queue.get = keep_and_load, get_and_keep
    print("steps", trainer.train().global_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
