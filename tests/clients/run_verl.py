"""Runs in verl's environment: python run_verl.py URL MODEL lora|full"""

import asyncio
import copy
import sys
from pathlib import Path

import pytest
import ray
import torch
from peft import get_peft_model_state_dict
from transformers import AutoModelForCausalLM
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

import rollserve
from tests.support.models import TOLERANCE, logits_for, pick, with_adapter
from tests.support.verl_run import configure, make_pusher, start_manager

URL, MODEL, MODE = sys.argv[1:]
LENGTHS = ["rollout.prompt_length=24", "rollout.response_length=1000"]
SETTINGS = [*LENGTHS, f"model.lora_rank={8 * (MODE == 'lora')}"]
SAMPLING = {
    "temperature": 1.0,
    "top_p": 1,
    "top_k": -1,
    "repetition_penalty": 1.0,
    "logprobs": True,
}
BASE = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


async def step(pushers, number):
    """As verl's worker does it, on each rank."""
    model, config = with_adapter(BASE, number), None
    if MODE == "lora":
        tensors, config = get_peft_model_state_dict(model), model.peft_config["default"].to_dict()
    else:
        tensors = copy.deepcopy(model).merge_and_unload().state_dict()
    for pusher in pushers:
        if config and not number:
            frozen = iter(BASE.state_dict().items())
            await pusher.update_weights(frozen, peft_config=config, base_sync_done=False)
            assert next(frozen, None) is None
        weights = iter(tensors.items())
        await pusher.update_weights(
            weights, peft_config=config, base_sync_done=True, global_steps=number
        )
        assert next(weights, None) is None
    return model


def gaps(model, prompt, output):
    wanted = pick(logits_for(model, prompt, output.token_ids), output.token_ids)
    return (wanted - torch.tensor(output.log_probs)).abs()


async def main(service):
    manager = await start_manager(config := configure(URL, MODEL, *SETTINGS), gpus=2)
    pushers, client = [make_pusher(config, rank) for rank in (1, 0)], manager.get_client()
    prompts = [[5, 6], [7]] * 8
    for number in range(2):
        model = await step(pushers, number)
        asked = SAMPLING | {"max_tokens": 6}
        calls = (
            client.generate(str(at), prompt_ids=each, sampling_params=asked)
            for at, each in enumerate(prompts)
        )
        outputs = await asyncio.gather(*calls)
        assert len({tuple(each.token_ids) for each in outputs}) > 8
        for prompt, output in zip(prompts, outputs, strict=True):
            assert gaps(model, prompt, output).max() < TOLERANCE
            assert (output.stop_reason, output.extra_fields["global_steps"]) == (
                "completed",
                number,
            )

    good, bad = await asyncio.gather(
        client.generate("good", prompt_ids=[9], sampling_params=asked),
        client.generate("bad", prompt_ids=[9], sampling_params=asked | {"top_p": 7}),
        return_exceptions=True,
    )
    assert good.token_ids
    assert "top_p" in str(bad)

    # A partial rollout, as in colocate_async.
    client, replicas = manager.get_client(FullyAsyncLLMServerClient), manager.get_replicas()
    before = sum(each.generated_tokens for each in (await service.status()).replicas)
    asked = SAMPLING | {"ignore_eos": True}
    running = asyncio.gather(
        *(client.generate(str(at), prompt_ids=[9], sampling_params=asked) for at in range(8))
    )
    while sum(each.generated_tokens for each in (await service.status()).replicas) < before + 400:
        await asyncio.sleep(0.05)
    await asyncio.gather(*(each.abort_all_requests() for each in replicas))
    await asyncio.gather(*(each.sleep() for each in replicas))
    newer = await step(pushers, 2)
    await asyncio.gather(*(each.resume_generation() for each in replicas))
    for output in await running:
        old, new = (gaps(each, [9], output) < TOLERANCE for each in (model, newer))
        assert (len(output.token_ids), output.extra_fields["max_global_steps"]) == (1000, 2)
        assert new[-1]
        assert (old | new).all()
    assert any(each.extra_fields["min_global_steps"] == 1 for each in await running)

    (policy,) = await service.policies()
    assert (
        Path("checkpoints/verl_examples/gsm8k/rollserve-policy").read_text() == policy.name + "\n"
    )
    await service.push(policy.name, newer if MODE == "lora" else BASE)
    with pytest.raises(rollserve.ConflictError, match="not this run's"):
        await client.generate("a", prompt_ids=[9], sampling_params=asked)
    for wrong, named in (
        ("rollout.response_length=2000", "max_model_len"),
        ("rollout.checkpoint_engine.backend=nccl", "separate_async"),
        (f"model.lora_rank={8 * (MODE != 'lora')}", "full-weights"),
    ):
        with pytest.raises(rollserve.BadRequestError, match=named):
            await start_manager(configure(URL, MODEL, *SETTINGS, wrong))


ray.init("local", num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
asyncio.run(main(rollserve.AsyncClient(URL)))
