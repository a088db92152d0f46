"""TRL's GRPOTrainer on grpo.py's task, with its samples from a running rollserve.

python examples/trl_grpo.py [STEPS]    # or with torchrun, or accelerate launch
"""

import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import rollserve
from rollserve.integrations.trl import rollout_func


def digits(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    texts = ("".join(each[0]["content"].split()) for each in completions)
    return [sum(map(str.isdigit, text)) / max(4, len(text)) for text in texts]


if __name__ == "__main__":
    with rollserve.Client() as client, tempfile.TemporaryDirectory() as folder:
        asks = (f"List some numbers, starting from {start}." for start in range(100))
        config = GRPOConfig(
            folder,
            max_steps=int(sys.argv[1]) if sys.argv[1:] else 14,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=8,
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        GRPOTrainer(
            client.status().model,
            reward_funcs=digits,
            args=config,
            train_dataset=Dataset.from_list(
                [{"prompt": [{"role": "user", "content": ask}]} for ask in asks]
            ),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
            rollout_func=rollout_func,
        ).train()
