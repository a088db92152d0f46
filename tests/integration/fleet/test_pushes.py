import asyncio
import copy
import hashlib
import json
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import save

import rollserve
from tests.support.models import assert_exact, with_adapter
from tests.support.service import wait_for

PROMPTS = [[5, 9, 77], [300, 41]]
A = "base_model.model.model.layers.1.self_attn.k_proj.lora_A.weight"
B = A.replace("lora_A", "lora_B")


def held(model):
    return dict(get_peft_model_state_dict(model)), model.peft_config["default"].to_dict()


def assert_serves(client, name, model, version):
    assert_exact(model, client.rollout(PROMPTS, policy=name, max_tokens=6), version)


def rename(tensors, old, new):
    return {key.replace(old, new): tensor for key, tensor in tensors.items()}


def poison(value):
    def change(tensors):
        tensors[B] = tensors[B].clone()
        tensors[B][-1, -1] = value
        return tensors

    return change


BROKEN = {
    "wrong prefix": (lambda t: rename(t, "base_model.model.", "policy."), "policy.model.layers.0"),
    "one prefix too many": (
        lambda t: rename(t, "model.layers", "model.model.layers"),
        "model.model.model.layers",
    ),
    "unknown module": (
        lambda t: rename(t, "1.self_attn.k_proj", "1.self_attn.z_proj"),
        "z_proj.lora_A",
    ),
    "unknown layer": (lambda t: rename(t, "layers.1", "layers.2"), "layers.2"),
    "missing B": (lambda t: {key: tensor for key, tensor in t.items() if key != B}, B),
    "another model's shape": (lambda t: t | {B: torch.zeros(256, 8)}, B),
    "transposed": (lambda t: t | {A: t[A].T}, A),
    "not LoRA": (
        lambda t: t | {"base_model.model.model.norm.weight": torch.ones(256)},
        "norm.weight",
    ),
    "NaN": (poison(torch.nan), B),
    "infinity": (poison(-torch.inf), B),
    "huge": (poison(1e30), B),
    "empty": (lambda t: {}, "no tensors"),
}


def test_a_broken_adapter_is_refused_by_key_and_the_old_version_serves(each_client, base, name):
    model = with_adapter(base, seed=1)
    each_client.push(name, model)
    for change, named in BROKEN.values():
        tensors, config = held(with_adapter(base, seed=2))
        with pytest.raises(rollserve.BadRequestError, match=re.escape(named)):
            each_client.push(name, change(tensors), config)
    assert_serves(each_client, name, model, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"r": 16, "lora_alpha": 3},
        {"r": 1},
        {"rank_pattern": {"k_proj": 3, r"layers\.1\..*up_proj": 16}},
        {"alpha_pattern": {"q_proj": 64, "model.layers.0.mlp.gate_proj": 0.5}, "use_rslora": True},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"exclude_modules": ["q_proj"], "lora_dropout": 0.5},
        {"init_lora_weights": "gaussian"},
        {"init_lora_weights": "orthogonal"},
        {"init_lora_weights": "nora"},
    ],
    ids=str,
)
def test_peft_options_that_change_the_arithmetic_are_applied(client, base, name, options):
    model = with_adapter(base, seed=1, **options)
    client.push(name, model)
    assert_serves(client, name, model, 1)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [5]}, "trainable_token"),
        ({"r": 17}, "max_lora_rank of 16"),
    ],
    ids=str,
)
def test_the_other_peft_options_are_refused_by_name(client, base, name, options, named):
    with warnings.catch_warnings(action="ignore"):
        model = with_adapter(base, seed=1, **options)
        forms = [(model,), held(model)]
    for form in forms:
        with pytest.raises(rollserve.BadRequestError, match=named):
            client.push(name, *form)


def _in_dtype(dtype):
    def cast(model):
        for key, parameter in model.named_parameters():
            if "lora_" in key:
                parameter.data = parameter.data.to(dtype).float()
        tensors, config = held(model)
        return {key: tensor.to(dtype) for key, tensor in tensors.items()}, config

    return cast


def _wrapped(model):
    tensors, config = held(model)
    tensors = rename(
        tensors, ".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"
    )
    return rename(tensors, "base_model.", "module._orig_mod.base_model."), config


def _other_adapter_beside(model):
    model.add_adapter("reference", copy.deepcopy(model.peft_config["default"]))
    return (model,)


AS_TRAINERS_HOLD_IT = {
    "adapter name in the keys": lambda m: (
        rename(held(m)[0], ".weight", ".default.weight"),
        held(m)[1],
    ),
    "no PEFT prefix": lambda m: (rename(held(m)[0], "base_model.model.", ""), held(m)[1]),
    "whole state dict": lambda m: (m.state_dict(), m.peft_config["default"]),
    "wrappers in the keys": _wrapped,
    "compiled": lambda m: (torch.compile(m),),
    "data parallel": lambda m: (torch.nn.DataParallel(m),),
    "a second adapter": _other_adapter_beside,
    "bfloat16": _in_dtype(torch.bfloat16),
    "float16": _in_dtype(torch.float16),
    "float64": _in_dtype(torch.float64),
    "not contiguous": lambda m: (
        {k: t.T.contiguous().T for k, t in held(m)[0].items()},
        held(m)[1],
    ),
    "numpy": lambda m: ({key: tensor.numpy() for key, tensor in held(m)[0].items()}, held(m)[1]),
    "unknown config keys": lambda m: (held(m)[0], held(m)[1] | {"trainer": {"lr": 1}, "note": "x"}),
}


@pytest.mark.parametrize("form", AS_TRAINERS_HOLD_IT)
def test_adapters_are_taken_as_trainers_hold_them(client, base, name, form):
    model = with_adapter(base, seed=1)
    client.push(name, *AS_TRAINERS_HOLD_IT[form](model))
    assert_serves(client, name, model, 1)


def test_the_source_tensors_can_be_overwritten_right_after_the_push(each_client, base, name):
    model = with_adapter(base, seed=1)
    pushed = copy.deepcopy(model)
    each_client.push(name, model)
    for tensor in held(model)[0].values():
        tensor.zero_()
    assert_serves(each_client, name, pushed, 1)


def test_a_multipart_push_publishes_once_for_one_key(client, http, base, name):
    model = with_adapter(base, seed=1)
    tensors, config = held(model)
    weights = save(tensors)

    def post(weights, key):
        files = {
            "config": ("adapter_config.json", json.dumps(config, default=list)),
            "weights": weights,
        }
        url, headers = f"/admin/policies/{name}/versions", {"Idempotency-Key": key}
        return http.post(url, files=files, data={"metadata": '{"step": 3}'}, headers=headers)

    with ThreadPoolExecutor(4) as pool:
        replies = [reply.json() for reply in pool.map(post, [weights] * 4, "kkkk")]
    digest = f"sha256:{hashlib.sha256(weights).hexdigest()}"
    assert replies == [{"policy": name, "version": 1, "digest": digest}] * 4
    assert post(save(held(with_adapter(base, seed=2))[0]), "k").status_code == 409
    assert [info.metadata for info in client.policy(name).versions] == [{"step": 3}]
    assert_serves(client, name, model, 1)


def test_expected_version_fences_off_a_stale_trainer(each_client, base, name):
    model = with_adapter(base, seed=1)
    assert each_client.push(name, model, expected_version=0) == 1
    assert each_client.push(name, model, expected_version=1) == 2
    with pytest.raises(rollserve.ConflictError, match="at version 2"):
        each_client.push(name, model, expected_version=1)


def test_unknown_and_expired_versions_are_errors_and_never_the_base_model(each_client, base, name):
    def draw(policy):
        return each_client.rollout(PROMPTS, policy=policy, max_tokens=1)

    with pytest.raises(rollserve.NotFoundError, match=name):
        draw(name)
    model = with_adapter(base, seed=1)
    for _ in range(4):
        each_client.push(name, model)
    for version in (0, 5):
        with pytest.raises(rollserve.NotFoundError, match="newest is 4"):
            draw(f"{name}@{version}")
    wait_for(lambda: [info.version for info in each_client.policy(name).versions] == [2, 3, 4])
    with pytest.raises(rollserve.ExpiredError):
        draw(f"{name}@1")
    each_client.delete_policy(name)
    assert name not in [policy.name for policy in each_client.policies()]
    with pytest.raises(rollserve.NotFoundError):
        draw(name)
    assert each_client.push(name, model) == 6


def test_versions_in_use_outlast_eviction_and_retention(service, base, name):
    """Seven versions run at once on four slots, and retention would keep only three."""
    trained = [with_adapter(base, seed) for seed in range(7)]

    async def run():
        async with rollserve.AsyncClient(service.url) as client:
            rollouts = []
            for model in trained:
                policy = f"{name}@{await client.push(name, model)}"
                drawing = client.rollout(PROMPTS, policy=policy, max_tokens=250, ignore_eos=True)
                rollouts.append(asyncio.create_task(drawing))
            for _ in range(3):
                await client.push(name, trained[0])
            assert not any(rollout.done() for rollout in rollouts)
            return await asyncio.gather(*rollouts)

    for version, groups in enumerate(asyncio.run(run()), start=1):
        assert_exact(trained[version - 1], groups, version)
        assert len(groups[0].samples[0].token_ids) == 250


def test_replicas_load_a_new_version_ahead_of_need(service, client, base, name):
    client.push(name, with_adapter(base, seed=1))
    wait_for(lambda: all(f"{name}@1" in each.loaded_versions for each in service.status().replicas))


def _layers(model):
    return [each for each in model.modules() if hasattr(each, "lora_A")]


def _whole(model):
    return model.state_dict(), model.peft_config["default"]


def _merge_and_unmerge(model):
    for _ in range(3):
        model.merge_adapter()
        model.unmerge_adapter()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: [each.scale_layer(0.3) for each in _layers(model)],
        lambda model: _layers(model)[3].set_scale("default", -2),
        lambda model: setattr(model.peft_config["default"], "lora_alpha", 1),
        lambda model: model.merge_adapter(),
        _merge_and_unmerge,
    ],
)
def test_what_is_published_is_what_the_trainers_model_computes(client, base, name, change):
    change(model := with_adapter(base, seed=1, use_rslora=True))
    client.push(name, model)
    assert_serves(client, name, model, 1)


@pytest.mark.parametrize(
    ("key", "part"),
    [
        ("model.norm.weight", ...),
        ("embed_tokens.weight", 400),
        ("1.mlp.up_proj.base_layer.weight", ...),
    ],
)
def test_a_changed_base_weight_is_refused_by_name(each_client, base, name, key, part):
    model = with_adapter(base, seed=1)
    (tensor,) = (each for name, each in model.state_dict().items() if name.endswith(key))
    tensor[part] += 0.02
    for form in ((model,), _whole(model)):
        with pytest.raises(rollserve.BadRequestError, match=key.replace("base_layer.", "")[-11:]):
            each_client.push(name, *form)


def test_a_model_that_does_not_compute_its_adapter_alone_is_refused(client, base, name):
    model = with_adapter(base, seed=1)
    with model.disable_adapter(), pytest.raises(rollserve.BadRequestError, match="disabled"):
        client.push(name, model)
    _other_adapter_beside(model)
    model.base_model.merge_adapter(["reference"])
    with pytest.raises(rollserve.BadRequestError, match="'reference' merged"):
        client.push(name, model)


@pytest.mark.parametrize("safe", [True, False])
def test_a_folder_may_be_pickled_or_hold_the_unchanged_embeddings(
    client, base, name, tmp_path, safe
):
    model = with_adapter(base, seed=1)
    half = copy.deepcopy(model)
    half.get_input_embeddings().bfloat16()
    half.save_pretrained(tmp_path, safe_serialization=safe, save_embedding_layers=True)
    client.push(name, tmp_path)
    assert_serves(client, name, model, 1)
    half.get_output_embeddings().weight.data[7] += 1
    half.save_pretrained(tmp_path, safe_serialization=safe, save_embedding_layers=True)
    with pytest.raises(rollserve.BadRequestError, match=r"lm_head\.weight"):
        client.push(name, tmp_path)


def test_a_pickle_with_more_than_tensors_is_not_run(client, base, name, tmp_path):
    with_adapter(base, seed=1).save_pretrained(tmp_path, safe_serialization=False)
    torch.save({A: ThreadPoolExecutor}, tmp_path / "adapter_model.bin")
    with pytest.raises(rollserve.BadRequestError, match="more than named tensors"):
        client.push(name, tmp_path)


def test_a_doubtful_config_is_warned_of_and_another_base_refused(
    each_client, base, model_folder, name
):
    tensors, config = held(with_adapter(base, seed=1))
    with pytest.warns(UserWarning, match="is 0"):
        each_client.push(name, tensors, config | {"lora_alpha": 0})
    with pytest.raises(rollserve.BadRequestError, match="a/b"):
        each_client.push(name, tensors, config | {"base_model_name_or_path": "a/b"})
    each_client.push(name, tensors, config | {"base_model_name_or_path": "a/b"}, check_base=False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        own = {"base_model_name_or_path": f"/elsewhere/{model_folder.name}/"}
        assert each_client.push(name, tensors, config | own) == 3
