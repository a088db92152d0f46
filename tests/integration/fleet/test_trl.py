"""TRL's own GRPOTrainer, in this process, on the tiny model."""

import copy
from unittest import mock

import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen2_5_chat_template

import rollserve
from rollserve.integrations.trl import RolloutFunc
from tests.support.models import TOLERANCE, assert_exact

GAP = "sampling/sampling_logp_difference/max"


@pytest.fixture
def make_trainer(client, base, model_folder, tmp_path):
    def make(steps, seen=None, sampler=client, own=None, **settings):
        def reward(completion_ids, **_):
            ([] if seen is None else seen).extend(completion_ids)
            return [sum(each) / 1000 for each in completion_ids]

        fixed = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
        often = {"logging_steps": 1, "save_steps": 1, "learning_rate": 0.01}
        return GRPOTrainer(
            str(model_folder),
            reward,
            GRPOConfig(str(tmp_path), max_steps=steps, **fixed | sizes | often | settings),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
            rollout_func=RolloutFunc(sampler),
            **own or {"train_dataset": Dataset.from_dict({"prompt": ["The fox", "A dog"]})},
        )

    return make


def policy_of(trainer):
    return trainer.state.stateful_callbacks["rollserve"]["policy"]


def test_each_run_has_a_policy_with_its_last_weights_also_after_a_resume(make_trainer, client):
    first, other, resumed = make_trainer(1), make_trainer(1, save_strategy="no"), make_trainer(2)
    first.train()
    other.train()
    resumed.train(resume_from_checkpoint=True)
    assert policy_of(resumed) == policy_of(first) != policy_of(other)
    for trainer, version in ((other, 2), (resumed, 4)):
        groups = client.rollout([[5, 6]], policy=policy_of(trainer), max_tokens=8)
        assert groups.metadata == {version: {"step": trainer.state.global_step}}
        assert_exact(trainer.model.eval(), groups, version)


def test_a_truncated_run_is_corrected_and_logs_its_gap_at_each_step(make_trainer):
    given = {"top_k": 3, "max_new_tokens": 3, "ignore_eos": True}
    (trainer := make_trainer(3, seen := [], top_p=0.9, generation_kwargs=given)).train()
    gaps = [each[GAP] for each in trainer.state.log_history if GAP in each]
    assert len(gaps) == 3
    assert max(gaps) < TOLERANCE
    assert set(map(len, seen)) == {3}


@pytest.mark.parametrize(("ignore_eos", "length"), [(False, 1), (True, 6)])
def test_the_trainers_eos_ends_a_sample_unless_ignored(make_trainer, tokenizer, ignore_eos, length):
    given = {"allowed_token_ids": [tokenizer.eos_token_id], "ignore_eos": ignore_eos}
    make_trainer(1, seen := [], generation_kwargs=given).train()
    assert seen == [[tokenizer.eos_token_id] * length] * 4


def test_an_unknown_setting_is_refused_by_name(make_trainer):
    with pytest.raises(rollserve.BadRequestError, match="num_beams"):
        make_trainer(1, generation_kwargs={"num_beams": 2}).train()


def test_an_aborted_group_is_sampled_again(make_trainer, client):
    deadlines = iter([1e-6])

    def rollout(prompts, **options):
        return client.rollout(prompts, timeout_seconds=next(deadlines, None), **options)

    sampler = mock.Mock(push=client.push, rollout=mock.Mock(side_effect=rollout))
    make_trainer(1, seen := [], sampler, generation_kwargs={"ignore_eos": True}).train()
    assert (sampler.rollout.call_count, list(map(len, seen))) == (2, [6] * 4)


def test_the_turn_after_a_tool_call_comes_from_the_service(make_trainer, client, tokenizer):
    def add(a: int) -> int:
        """Adds one.

        Args:
            a: A number.
        """
        return a + 1

    def rollout(prompts, **options):
        call = '<tool_call>\n{"name": "add", "arguments": {"a": 41}}\n</tool_call>'
        texts.append(tokenizer.decode(prompts[0]["token_ids"]))
        first = {"structured_outputs": {"choice": [call]}} if len(texts) == 1 else {"max_tokens": 3}
        return client.rollout(prompts, **options | first)

    (own_tokenizer := copy.deepcopy(tokenizer)).chat_template = qwen2_5_chat_template
    chats, texts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "Add."}]]}), []
    own = {"train_dataset": chats, "processing_class": own_tokenizer, "tools": [add]}
    sampler = mock.Mock(push=client.push, rollout=rollout)
    (trainer := make_trainer(1, None, sampler, own, max_completion_length=250)).train()
    assert "<tool_response>\n42\n</tool_response>" in texts[1]
    assert trainer.state.log_history[0]["tools/call_frequency"] == 1
