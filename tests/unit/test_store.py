import asyncio
import json
import shutil
from pathlib import Path

import pytest

from rollserve.core.policies import Push, VersionId
from rollserve.errors import ConflictError, ExpiredError, NotFoundError, RollserveError, StartError
from rollserve.store.catalog import Catalog
from rollserve.store.layout import Store
from tests.support.adapters import CARD, CONFIG, RECORD, weights

FORMAT_1 = Path(__file__).parents[1] / "stores/format-1"


def open_catalog(folder):
    return Catalog(Store(str(folder)), lambda: None)


def publish(catalog, data=b"weights", **fields):
    return catalog.publish(Push(policy="p", config=CONFIG, **fields), [data])


async def read(catalog, version):
    return b"".join(await catalog.read(VersionId("p", version)))


def test_two_writers_never_give_a_number_two_meanings(tmp_path):
    async def run():
        catalogs = [open_catalog(tmp_path), open_catalog(tmp_path)]
        pushed = await asyncio.gather(*(publish(catalogs[i % 2], bytes([i])) for i in range(20)))
        assert sorted(manifest.version for manifest in pushed) == list(range(1, 21))
        for catalog in [*catalogs, open_catalog(tmp_path)]:
            assert (await catalog.resolve("p", None)).version == 20
            assert [await read(catalog, each.version) for each in pushed] == [
                bytes([i]) for i in range(20)
            ]

    asyncio.run(run())


def test_a_repeated_or_refused_push_leaves_no_weights_behind(tmp_path):
    async def run():
        first = await publish(open_catalog(tmp_path), idempotency_key="k", expected_version=0)
        restarted = open_catalog(tmp_path)
        assert await publish(restarted, idempotency_key="k", expected_version=0) == first
        for fields in ({"expected_version": 0}, {"idempotency_key": "k"}):
            with pytest.raises(ConflictError):
                await publish(restarted, b"other", **fields)

    asyncio.run(run())
    assert len(list((tmp_path / "weights").iterdir())) == 1


def test_retention_spares_the_newest_the_used_and_the_recent(tmp_path):
    async def run():
        catalog = open_catalog(tmp_path)
        for _ in range(6):
            await publish(catalog)
        idle = {1: 99, 2: 0, 3: 5, 4: 99, 5: 99, 6: 99}
        await catalog.expire(2, lambda version: idle[version.version], 10)
        for view in (catalog, open_catalog(tmp_path)):
            assert [info.version for info in (await view.describe("p")).versions] == [2, 3, 5, 6]
            with pytest.raises(ExpiredError):
                await view.resolve("p", 4)

        await catalog.delete("p")
        await catalog.expire(2, lambda version: idle[version.version], 10)
        assert len(list((tmp_path / "weights").iterdir())) == 1
        assert await read(catalog, 2) == b"weights"
        with pytest.raises(NotFoundError):
            await catalog.resolve("p", 2)
        assert (await publish(catalog, expected_version=0)).version == 8

    asyncio.run(run())


def test_corrupt_weights_are_named(tmp_path):
    async def run():
        catalog = open_catalog(tmp_path)
        key = (await publish(catalog)).weights.key
        (tmp_path / key).write_bytes(b"weighty")
        with pytest.raises(RollserveError, match=f"{key}, the weights of p@1, is corrupt"):
            await read(catalog, 1)

    asyncio.run(run())


def test_the_model_is_fixed_and_its_limits_follow_the_settings(tmp_path):
    def record(**changes):
        return RECORD.model_copy(update={"card": CARD.model_copy(update=changes)})

    store = Store(str(tmp_path))
    store.record_model(RECORD)
    store.record_model(record(max_model_len=99))
    with pytest.raises(StartError, match=r"tiny .* other"):
        store.record_model(
            record(identity=CARD.identity.model_copy(update={"name": "other", "fingerprint": "x"}))
        )
    assert store.model() == record(max_model_len=99)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "format.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(StartError, match="has format 2"):
        Store(str(tmp_path))


def test_a_store_of_format_1_opens_whole(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)

    async def run():
        catalog = open_catalog(tmp_path)
        (policy,) = await catalog.describe_all()
        assert [(info.version, info.metadata) for info in policy.versions] == [(3, {"step": 7})]
        assert await read(catalog, 3) == weights()
        assert await catalog.config(VersionId("p", 3)) == CONFIG
        assert (await publish(catalog, weights(), idempotency_key="third")).version == 3

    assert Store(str(tmp_path)).model() == RECORD
    asyncio.run(run())
