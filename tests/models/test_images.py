"""Images through the real ingress and engine, against each family's processor and model."""

import asyncio

import pytest

from rollserve.client.images import as_url
from tests.support.engine import real_cluster
from tests.support.in_process import request, until
from tests.support.models import with_adapter
from tests.support.parity import kinds
from tests.support.seeing import asking, picture, processed, save_seeing, seen_gap

SHORT = {"max_tokens": 4, "ignore_eos": True}


@pytest.mark.parametrize(
    "name",
    [
        "Qwen2.5-VL",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("Gemma 3", "Qwen3-VL")),
    ],
)
async def test_images_are_exact(name, tmp_path):
    base, processor = save_seeing(name, tmp_path / "model")
    one, two, small = picture(1), picture(2), picture(3, 64, 128)
    arguments = {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8}
    async with real_cluster(tmp_path / "model", tmp_path / "store", engine_args=arguments) as (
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
        tail = processed(processor, chat[2:]).input_ids[0].tolist()
        assert (later.prompt_token_ids[: len(said)], later.prompt_token_ids[-len(tail) :]) == (
            said,
            tail,
        )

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
