"""Images through the real ingress and engine, against each family's processor and model."""

import asyncio
import copy
import json
import re
import statistics

import httpx
import pytest
import torch

from rollserve.api.rest import create_app
from rollserve.client.images import as_url, with_urls
from tests.support.dialects import poster
from tests.support.engine import real_cluster
from tests.support.families import FAMILIES, changed
from tests.support.in_process import request, until
from tests.support.models import TOLERANCE, gap, with_adapter
from tests.support.parity import ON_GPU, kinds
from tests.support.seeing import asking, picture, processed, save_seeing, seen_gap

SHORT = {"max_tokens": 4, "ignore_eos": True}


async def check_dialects(door, wanted, images):
    urls, text = list(map(as_url, images)), asking([])["content"][0]["text"]
    sources = [
        {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]} for url in urls
    ]
    parts = {
        "chat/completions": [{"type": "image_url", "image_url": {"url": url}} for url in urls],
        "responses": [{"type": "input_image", "image_url": url} for url in urls],
        "messages": [{"type": "image", "source": source} for source in sources],
    }
    app = httpx.ASGITransport(create_app(door.service))
    async with httpx.AsyncClient(transport=app, base_url="http://here/v1/") as http:
        for route, own in parts.items():
            kind, chat, most = ("text", "messages", "max_tokens")
            if route == "responses":
                kind, chat, most = "input_text", "input", "max_output_tokens"
            body = {"model": "model", most: 16, "return_token_ids": True}
            body[chat] = [{"role": "user", "content": [*own, {"type": kind, "text": text}]}]
            reply = await http.post(route, json=body)
            assert json.loads(re.search(r'"prompt_token_ids": ?(\[.*?\])', reply.text)[1]) == wanted


async def check_episode(door, model, processor, images, **options):
    """Each turn brings one more image."""
    app, messages = httpx.ASGITransport(create_app(door.service)), []
    http = httpx.AsyncClient(transport=app, base_url="http://here")
    async with http, door.client().episode(**SHORT | options) as episode:
        for image in images:
            messages.append(with_urls(asking([image])))
            reply = await poster(http, episode.key)("/v1/chat/completions", {"messages": messages})
            messages.append(reply.json()["choices"][0]["message"])
    (row,), seen = episode.trajectories, []
    assert row.images == list(map(as_url, images))
    for count, turn in enumerate(episode.turns, 1):
        seen += turn.token_ids
        assert seen_gap(model, processor, images[:count], seen, turn.sample) < 1
        seen += turn.sample.token_ids
    assert seen == row.token_ids


async def in_one_step(fleet, door, requests):
    """The group of each. The engine finds them all waiting, in this order."""
    llm, running, samples = fleet.backend._llm, [], 0
    await llm.pause_generation(mode="keep", clear_cache=False)
    for each in requests:
        running.append(asyncio.create_task(door.run(each)))
        samples += each.samples
        await until(lambda count=samples: len(llm.output_processor.request_states) == count)
    await llm.resume_generation()
    return [reply.groups[0] for reply in await asyncio.gather(*running)]


async def fill_encoder_cache(fleet, door):
    """Gives the image that the next new one evicts."""
    first = picture(100)
    (group,) = (await door.run(request([[asking([first])]], max_tokens=1))).groups
    tokens = group.prompt_token_ids.count(fleet.record.card.image_token_id)
    room = fleet.backend._llm.vllm_config.scheduler_config.encoder_cache_size // tokens
    rest = [picture(100 + at) for at in range(1, room)]
    prompts = [[asking(rest[at : at + 4])] for at in range(0, len(rest), 4)]
    assert all(each.samples for each in (await door.run(request(prompts, max_tokens=1))).groups)
    return first


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("Qwen2.5-VL", 1),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [("Qwen2.5-VL", 2), ("Gemma 3", 1), ("Qwen3-VL", 1)]
        ),
        pytest.param(
            "HuggingFaceTB/SmolVLM-256M-Instruct",
            1,
            marks=[pytest.mark.long, pytest.mark.timeout(1800)],
        ),
    ],
)
async def test_images_are_exact(name, ranks, tmp_path):
    base, processor = save_seeing(name, tmp_path / "model")
    one, two, small = picture(1), picture(2), picture(3, 64, 128)
    arguments = {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8, "max_num_batched_tokens": 512}
    settings = {"engine_args": arguments, "max_model_len": 512, "max_loras": 2, "max_lora_rank": 8}
    settings["tensor_parallel_size"] = ranks
    async with real_cluster(tmp_path / "model", tmp_path / "store", **settings) as (
        fleet,
        door,
    ):

        async def check(model, images, prompt=None, **options):
            (group,) = (
                await door.run(request([prompt or [asking(images)]], **SHORT | options))
            ).groups
            for sample in group.samples:
                assert seen_gap(model, processor, images, group.prompt_token_ids, sample) < 1
            return group

        # Two of one size in either order, so that no cache can go by the ids alone.
        first = await check(base, [one, two], n=2)
        assert (
            first.prompt_token_ids
            == processed(processor, [asking([one, two])]).input_ids[0].tolist()
        )
        assert [(each.width, each.height) for each in first.images] == [(96, 64)] * 2
        await check(base, [two, one])
        (clear := one.copy()).putalpha(two.getchannel(0))
        await check(base, [clear])
        await check(base, [one, two], {"token_ids": first.prompt_token_ids, "images": [one, two]})
        await check(
            base,
            [small],
            {
                "token_ids": [
                    5,
                    processor.tokenizer.convert_tokens_to_ids(processor.image_token),
                    6,
                ],
                "images": [small],
            },
        )

        said = first.prompt_token_ids + first.samples[0].token_ids
        chat = [asking([one, two]), {"role": "assistant", "content": "a"}, asking([small])]
        later = await check(
            base, [one, two, small], {"messages": chat, "required_prefix_token_ids": said}
        )
        tail = processed(processor, chat[2:]).input_ids[0, 1:].tolist()  # Less any BOS.
        assert (later.prompt_token_ids[: len(said)], later.prompt_token_ids[-len(tail) :]) == (
            said,
            tail,
        )

        await check_dialects(door, first.prompt_token_ids, [one, two])
        await check_episode(door, base, processor, [one, small])

        tower = tuple(fleet.record.tower)
        layers = [
            each for kind, own in kinds(base).items() if kind.startswith(tower) for each in own
        ]
        offered = [each for each in layers if each in fleet.record.modules]
        assert offered
        for seed in (1, 2):
            await fleet.push_model(trained := with_adapter(base, seed, 0.3, target_modules=offered))
            group = await check(trained, [one, two], policy="p")
            assert (
                seen_gap(base, processor, [one, two], group.prompt_token_ids, group.samples[0]) > 2
            )
        await check_episode(door, trained, processor, [one, small], policy="p")

        # The tower skips an image that is evicted and wanted again in one step.
        evicted = await fill_encoder_cache(fleet, door)
        cases = [(base, None, [picture(4), evicted]), (trained, "p", [picture(5)])]
        cases.append((base, None, [picture(6)]))
        asked = [request([[asking(own)]], policy=policy, **SHORT) for _, policy, own in cases]
        groups = await in_one_step(fleet, door, asked)
        for (model, _, own), group in zip(cases, groups, strict=True):
            assert seen_gap(model, processor, own, group.prompt_token_ids, group.samples[0]) < 1

        before = fleet.delivered
        running = asyncio.create_task(check(base, [one, two], max_tokens=300))
        await until(lambda: fleet.delivered > before)
        fleet.replace_replica(*fleet.replicas())
        await running
        assert fleet.jobs[-1].samples[0].generated

        cut = as_url(one)[:2000]
        wrong = [[asking([cut])], [asking(["http://localhost/a.png"])], [asking([one] * 17)]]
        wrong.append({"token_ids": first.prompt_token_ids, "images": [one]})
        *groups, good = (await door.run(request([*wrong, [asking([one])]], **SHORT))).groups
        for group, named in zip(groups, ["image", "image_hosts", "max_images", "fit"], strict=True):
            assert (group.error.code, named in group.error.message) == ("bad_request", True)
        assert good.samples


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["Gemma 3", "Gemma 4", "Qwen2.5-VL", "Qwen3-VL", "Qwen3-VL-MoE", "Qwen3.5", "Qwen3.5-MoE"],
)
async def test_one_step_takes_many_images_with_and_without_an_adapter(name, tmp_path):
    """The start is a GPU's, which tries the tower on as many images as a step may have."""
    base, processor = save_seeing(name, tmp_path / "model")
    arguments = {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 16, "skip_mm_profiling": False}
    arguments["max_num_batched_tokens"] = 512
    arguments |= {"gpu_memory_utilization": 0.03} if ON_GPU else {}
    settings = {"engine_args": arguments, "max_model_len": 512, "max_loras": 1, "max_lora_rank": 8}
    settings["dtype"] = "bfloat16" if (rough := ON_GPU or "3.5" in name) else "float32"
    # Gemma 4 makes few tokens of a narrow one, and pads it for the tower.
    images = [picture(1), *(picture(seed, 288, 16) for seed in range(2, 6))]
    async with real_cluster(tmp_path / "model", tmp_path / "store", **settings) as (fleet, door):
        assert not fleet.backend.build.warnings
        offered = [each for each, _ in base.named_modules() if each in fleet.record.modules]
        tower = [each for each in offered if each.startswith(tuple(fleet.record.tower))]
        await fleet.push_model(trained := with_adapter(base, 1, 0.3, target_modules=tower))
        asked = [request([[asking(images)]], policy=each, n=8, **SHORT) for each in (None, "p")]
        groups = await in_one_step(fleet, door, asked)
    for group, models in zip(groups, [(base, trained), (trained, base)], strict=True):
        seen = processor, images, group.prompt_token_ids
        found, control = (
            statistics.fmean(seen_gap(model, *seen, each) for each in group.samples)
            for model in models
        )
        assert control > 100
        assert found < (control / 4 if rough else 1)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["Qwen2.5-VL", "Gemma 3", "Qwen3-VL", "HuggingFaceTB/SmolVLM-256M-Instruct"]
)
async def test_full_weights_reach_the_tower(name, tmp_path):
    base, processor = save_seeing(name, tmp_path / "model")
    images, arguments = [picture(1)], {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8}
    settings = {"engine_args": arguments, "max_model_len": 512, "full_weights": True}
    async with real_cluster(tmp_path / "model", tmp_path / "store", **settings) as (fleet, door):

        async def gaps(*models, **options):
            (group,) = (await door.run(request([[asking(images)]], **SHORT | options))).groups
            drawn = images, group.prompt_token_ids, group.samples[0]
            return [seen_gap(model, processor, *drawn) for model in models]

        assert await gaps(base) < [1]  # The image is now in every cache.
        trained = copy.deepcopy(base)
        for key, tensor in trained.state_dict().items():
            if "vis" in key:
                tensor += 0.3 * tensor.std().nan_to_num() * torch.randn_like(tensor)
        await fleet.push_model(trained)
        found, control = await gaps(trained, base, policy="p")
        assert found < 1 < control


@pytest.mark.long
async def test_qwen3_vl_is_exact_when_compiled_and_with_yarn(tmp_path, monkeypatch):
    """Compiling may trace away the features that its tower gives to later layers."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    rope = (family := FAMILIES["Qwen3-VL"]).options["rope_parameters"] | yarn
    longer = changed(family, rope_parameters=rope, max_position_embeddings=4096)
    monkeypatch.setitem(FAMILIES, "Qwen3-VL", longer)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    base, processor = save_seeing("Qwen3-VL", tmp_path / "model")
    arguments = {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8, "enforce_eager": False}
    settings = {"engine_args": arguments, "max_loras": 0, "dtype": "float32"}
    images, text = [picture(1)], [10 + at * at % 199 for at in range(3000)]
    async with real_cluster(tmp_path / "model", tmp_path / "store", **settings) as (fleet, door):
        assert fleet.backend._llm.vllm_config.compilation_config.mode > 0
        seen, read = (await door.run(request([[asking(images)], text], **SHORT))).groups
    assert seen_gap(base, processor, images, seen.prompt_token_ids, seen.samples[0]) < 1
    assert gap(base, read) < TOLERANCE
