"""The store and the registry over it, in a folder and in a real S3 server."""

import asyncio
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import uuid
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from rollserve.core import limits
from rollserve.core.policies import FULL_WEIGHTS, VersionId
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    ExpiredError,
    NotFoundError,
    OverloadedError,
    RollserveError,
    StartError,
    UnavailableError,
)
from rollserve.registry import leases
from rollserve.settings import Settings
from rollserve.store import catalog
from rollserve.store.bucket import Bucket
from rollserve.store.holds import Holds
from rollserve.store.layout import Store
from rollserve.weights.checkpoint import locate
from tests.support import programs
from tests.support.adapters import CARD, CONFIG, RECORD, weights
from tests.support.in_process import cluster, request, start, until
from tests.support.scripted import assert_scripted, full_file

FORMAT_1 = Path(__file__).parents[2] / "stores/format-1"
QUICK_RETENTION = {"keep_versions": 1, "keep_idle_seconds": 0}


@pytest.fixture
def store(either_store, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)
    return either_store


def stored_weights(store):
    return sorted(Bucket(store).entries("weights"))


async def fetch(fleet, version):
    return b"".join((await fleet.fetch(VersionId("p", version)))[1])


async def kept(fleet):
    return [info.version for info in (await fleet.call("GetPolicy", name="p")).versions]


def padded(size):
    """Valid weights of this size."""
    length, plain = int.from_bytes(weights()[:8], "little"), weights()
    header = plain[8 : 8 + length] + b" " * (size - len(plain))
    return len(header).to_bytes(8, "little") + header + plain[8 + length :]


def test_a_base_model_comes_from_a_bucket(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path))
    settings = Settings(model=f"{s3}/models/tiny")
    with pytest.raises(StartError, match="has no config"):
        locate(settings, None)
    files = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": weights()}
    for name, data in (files | {"pytorch_model.bin": b"unused"}).items():
        Bucket(settings.model).create(name, data)
    found = locate(settings, None)
    copied = {path.name: path.read_bytes() for path in found.folder.iterdir()}
    assert {name: data for name, data in copied.items() if data} == files
    assert locate(Settings(model=str(found.folder)), found.identity).weights == found.weights


async def test_two_clusters_never_give_a_number_two_meanings(store):
    async with cluster(store) as (one, _), cluster(store) as (two, _):
        marks = range(1, 21)
        versions = await asyncio.gather(*((one, two)[mark % 2].publish(mark) for mark in marks))
        assert sorted(versions) == list(marks)
        for fleet in (one, two):
            assert [await fetch(fleet, each) for each in versions] == list(map(weights, marks))


async def test_each_cluster_serves_the_others_push_on_the_very_next_request(store):
    async with cluster(store) as first, cluster(store) as second:
        for mark in range(1, 7):
            (pusher, _), (_, ingress) = (first, second)[:: 1 if mark % 2 else -1]
            version = await pusher.publish(mark)
            assert_scripted((await ingress.run(request(policy="p"))).groups[0], {version: mark})


async def test_a_repeated_or_refused_push_leaves_no_weights_behind(store):
    async with cluster(store) as (fleet, _):
        first = await fleet.push(weights(), idempotency_key="k", expected_version=0)
        fleet.restart_registry()
        assert await fleet.push(weights(), idempotency_key="k", expected_version=0) == first
        for fields in ({"expected_version": 0}, {"idempotency_key": "k"}):
            with pytest.raises(ConflictError):
                await fleet.push(weights(2), **fields)
        with pytest.raises(BadRequestError):
            await fleet.push(
                weights(float("nan")),
            )
    assert len(stored_weights(store)) == 1


async def test_a_restart_finds_the_same_state(store):
    async def state():
        listed = fleet.call("ListPolicies"), fleet.call("ListPins"), fleet.call("ListReservations")
        return await asyncio.gather(*listed), (await fleet.status()).pause.expires_at

    async with cluster(store) as (fleet, _):
        await fleet.push(weights(), metadata={"step": 1})
        await fleet.call("Rollback", name="p", version=1)
        await fleet.call("AddPin", policy="p@1", pin_id="a:b")
        await fleet.call("AddReservation", replicas=2)
        await fleet.call(
            "PauseFleet",
        )
        before = await state()
        fleet.restart_registry()
        assert await state() == before
        assert all(len(dict(each).popitem()[1]) == 1 for each in before[0])


async def test_a_rollback_is_a_new_version_that_outlives_the_old(store):
    async with cluster(store, keep_versions=2, keep_idle_seconds=0) as (fleet, ingress):
        first = await fleet.push(weights(5), metadata={"step": 1})
        await fleet.publish(6)
        asked = {"name": "p", "version": 1, "expected_version": 2, "idempotency_key": "back"}
        again = await fleet.call("Rollback", **asked)
        assert (again.version, again.digest) == (3, first.digest)
        await until(lambda: len(stored_weights(store)) == 2)
        fleet.restart_registry()
        assert await fleet.call("Rollback", **asked) == again
        info = (await fleet.call("GetPolicy", name="p")).versions[-1]
        assert (info.rollback_of, info.metadata) == (1, {"step": 1})
        assert_scripted((await ingress.run(request(policy="p"))).groups[0], {3: 5})
        with pytest.raises(ExpiredError):
            await fleet.call("Rollback", name="p", version=1)


async def test_retention_spares_what_is_pinned_or_in_use_in_any_cluster(store):
    async with (
        cluster(store, **QUICK_RETENTION) as (fleet, _),
        cluster(store, keep_idle_seconds=0) as (other, ingress),
    ):
        await fleet.publish(1)
        pin = await fleet.call("AddPin", policy="p")
        await fleet.publish(2)
        running = await start(other, ingress, policy="p", max_tokens=50_000, request_id="long")
        await until(lambda: Bucket(store).entries("holds/uses"))
        for mark in (3, 4):
            await fleet.publish(mark)
        await until(lambda: len(stored_weights(store)) == 3)
        await asyncio.sleep(0.2)
        assert await kept(fleet) == [1, 2, 4]

        await ingress.abort("long")
        await running
        await fleet.call("AddPin", policy="p@1", pin_id=pin.pin_id, seconds=0.1)
        await until(lambda: len(stored_weights(store)) == 1)
        with pytest.raises(ExpiredError):
            await fleet.call("AddPin", policy="p@1")
        with pytest.raises(NotFoundError):
            await fleet.call("DeletePin", pin_id=pin.pin_id)

        await fleet.call("DeletePolicy", name="p")
        await until(lambda: not stored_weights(store))
        assert (await fleet.push(weights(), expected_version=0)).version == 6


async def test_retention_spares_what_another_cluster_has_used_lately(store):
    async with cluster(store) as (other, ingress):
        await other.publish(1)
        await ingress.run(request(policy="p"))
        await until(lambda: other.registry._holds.declares(VersionId("p", 1)))
        async with cluster(store, **QUICK_RETENTION) as (fleet, _):
            for mark in (2, 3):
                await fleet.publish(mark)
            await until(lambda: len(stored_weights(store)) == 2)
            assert await kept(fleet) == [1, 3]


async def announce_expiry(store, version):
    """As another cluster does, which may have read the holds a moment before."""
    await Holds(Store(store)).declare_use(lambda: (set(), {VersionId("p", version)}), 0)


def announce_expiry_before_pins(store, version, monkeypatch):
    async def put_late(*arguments, put=Holds.put):
        await announce_expiry(store, version)
        await put(*arguments)

    monkeypatch.setattr(Holds, "put", put_late)


@pytest.mark.parametrize("version", [1, 2], ids=["in use", "last known to be the newest"])
async def test_a_pin_is_refused_if_expiry_began_before_it_was_written(store, version, monkeypatch):
    announce_expiry_before_pins(store, version, monkeypatch)
    async with cluster(store) as (fleet, _):
        await fleet.publish(1)
        await fleet.publish(2)
        tries = [fleet.call("AddPin", policy=f"p@{version}", pin_id="a") for _ in range(3)]
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        assert list(map(type, outcomes)) == [ExpiredError] * 3
        assert (await fleet.call("ListPins")).pins == []


@pytest.mark.parametrize("granted", [False, True])
async def test_a_retry_after_the_store_failed_renews_only_a_pin_that_was_granted(
    store, granted, monkeypatch
):
    put = Holds.put

    async def put_and_fail(*arguments):
        await put(*arguments)
        raise UnavailableError("the store is down")

    async with cluster(store) as (fleet, _):
        await fleet.publish(1)
        await fleet.publish(2)
        if granted:
            await fleet.call("AddPin", policy="p@1", pin_id="a")
        monkeypatch.setattr(Holds, "put", put_and_fail)
        with pytest.raises(UnavailableError):
            await fleet.call("AddPin", policy="p@1", pin_id="a")
        monkeypatch.setattr(Holds, "put", put)
        announce_expiry_before_pins(store, 1, monkeypatch)
        with nullcontext() if granted else pytest.raises(ExpiredError):
            await fleet.call("AddPin", policy="p@1", pin_id="a")
        assert len((await fleet.call("ListPins")).pins) == granted


async def test_a_pin_that_cannot_move_stays_and_can_be_renewed(store, monkeypatch):
    async with cluster(store) as (fleet, _):
        await fleet.publish(1)
        await fleet.publish(2)
        first = await fleet.call("AddPin", policy="p@1", pin_id="a", seconds=1000)
        await announce_expiry(store, 1)
        announce_expiry_before_pins(store, 2, monkeypatch)
        with pytest.raises(ExpiredError):
            await fleet.call("AddPin", policy="p@2", pin_id="a")
        assert (await fleet.call("ListPins")).pins == [first]
        renewed = await fleet.call("AddPin", policy="p@1", pin_id="a", seconds=2000)
        assert renewed.expires_at > first.expires_at
        assert (await fleet.call("ListPins")).pins == [renewed]


async def test_a_pinned_version_serves_while_a_later_expiry_is_announced(store):
    async with cluster(store, keep_idle_seconds=0) as (fleet, ingress):
        await fleet.publish(1)
        await fleet.publish(2)
        await fleet.call("AddPin", policy="p@1")
        await until(lambda: not fleet.registry._holds.declares(VersionId("p", 1)))
        await announce_expiry(store, 1)
        assert_scripted((await ingress.run(request(policy="p@1"))).groups[0], fleet.marks)


async def test_a_use_is_no_longer_declared_once_its_removal_has_begun(tmp_path, monkeypatch):
    holds, version, seen = Holds(Store(str(tmp_path))), VersionId("p", 1), []
    await holds.declare_use(lambda: ({version}, set()), 0)
    monkeypatch.setattr(Bucket, "delete", lambda *_: seen.append(holds.declares(version)))
    await holds.declare_use(lambda: (set(), set()), 0)
    assert seen == [False]


async def test_a_pin_either_holds_or_is_refused_whenever_another_cluster_expires(store):
    async with (
        cluster(store, **QUICK_RETENTION) as (fleet, _),
        cluster(store, keep_versions=99, keep_idle_seconds=0) as (other, ingress),
    ):
        await fleet.publish(1)
        await fleet.publish(2)
        await until(lambda: len(stored_weights(store)) == 1)
        with pytest.raises(ExpiredError):
            await other.call("AddPin", policy="p@1")
        pinned = set()
        for version in range(2, 20):
            await fleet.publish(version + 1)
            await asyncio.sleep(version * 0.004)
            with suppress(ExpiredError):
                pinned.add((await other.call("AddPin", policy=f"p@{version}")).version)
        await until(lambda: len(stored_weights(store)) <= len(pinned) + 1)
        assert len(stored_weights(store)) == len(pinned) + 1
        assert {pin.version for pin in (await other.call("ListPins")).pins} == pinned
        for version in pinned:
            result = await ingress.run(request(policy=f"p@{version}"))
            assert_scripted(result.groups[0], fleet.marks)


async def test_a_push_counts_once_however_often_it_is_sent(tmp_path):
    async with cluster(tmp_path, full_weights=True) as (fleet, _):
        for _ in range(2):
            await fleet.push(full_file(), config=FULL_WEIGHTS, idempotency_key="k")
        size = limits.PART_BYTES * 2
        upload = await fleet.call("BeginUpload", policy="p", config=FULL_WEIGHTS, size=size)
        for index in range(2):
            with pytest.raises(BadRequestError, match="header"):
                await fleet.put_part(upload.upload_id, index, bytes(limits.PART_BYTES))
        count = fleet.registry.publisher.meters.registry.get_sample_value
        outcomes = ("published", "refused", "failed")
        assert [count("rollserve_pushes_total", {"outcome": each}) for each in outcomes] == [
            1,
            1,
            0,
        ]


async def test_an_idle_version_is_kept_for_its_idle_time(store):
    async with cluster(store, keep_versions=1) as (fleet, _):
        for mark in (1, 2):
            await fleet.publish(mark)
        await asyncio.sleep(0.7)
        assert await kept(fleet) == [1, 2]


@pytest.mark.parametrize("damaged", [weights(7), weights()[:-1]])
async def test_corrupt_weights_are_named_and_never_served_or_copied(store, damaged):
    async with cluster(store, replicas=0) as (fleet, ingress):
        await fleet.push(
            weights(),
        )
        (key,) = Bucket(store).entries("parts")
        Bucket(store).replace(key, damaged)
        fleet.restart_registry()
        fleet.add_replica()
        for call in (ingress.run(request(policy="p")), fleet.call("Rollback", name="p", version=1)):
            with pytest.raises(RollserveError, match=f"{key}, the weights of p@1, is corrupt"):
                await call
        assert await fleet.publish(3) == 2


@pytest.mark.parametrize("damage", ["corrupt", "missing"])
async def test_a_damaged_manifest_is_named_and_spoils_only_its_version(store, damage):
    key, bucket = "policies/p/0000000001.json", Bucket(store)
    async with cluster(store) as (fleet, ingress):
        for policy in ("p", "p", "other"):
            await fleet.publish(1, policy)
        bucket.replace(key, b"{") if damage == "corrupt" else bucket.delete(key)
        fleet.restart_registry()
        with pytest.raises(RollserveError, match=f"{key} is {damage}"):
            await ingress.run(request(policy="p@1"))
        assert await fleet.publish(2) == 3
        assert_scripted((await ingress.run(request(policy="other"))).groups[0], {1: 1})


async def test_parts_come_in_any_order_or_twice_and_must_have_their_size(store):
    data, size = padded(limits.PART_BYTES + 2), limits.PART_BYTES
    async with cluster(store) as (fleet, _):
        upload = (
            await fleet.call("BeginUpload", policy="p", config=CONFIG, size=len(data))
        ).upload_id
        for index, part in ((1, b"a"), (2, b""), (-1, b"ab")):
            with pytest.raises(BadRequestError):
                await fleet.put_part(upload, index, part)
        for index in (1, 0, 1, 0):
            await fleet.put_part(upload, index, data[index * size :][:size])
        with pytest.raises(ConflictError):
            await fleet.put_part(upload, 1, b"??")
        await fleet.call("CommitUpload", upload_id=upload)
        fleet.restart_registry()
        assert await fetch(fleet, 1) == data


async def test_abandoned_uploads_make_room_in_time_and_a_retry_needs_none(store, monkeypatch):
    monkeypatch.setattr(limits, "UPLOADS", 4)
    same = {"policy": "p", "config": CONFIG, "size": limits.PART_BYTES + 1}
    *requests, late = (same | {"idempotency_key": str(key)} for key in range(limits.UPLOADS + 1))
    monkeypatch.setattr(limits, "UPLOAD_YIELD_SECONDS", 3600)
    async with cluster(store) as (fleet, _):
        for asked in [*requests, requests[0]]:
            upload = await fleet.call("BeginUpload", **asked)
            await fleet.put_part(upload.upload_id, 1, b"a")
        with pytest.raises(OverloadedError):
            await fleet.call("BeginUpload", **late)
        _, *others = (await fleet.call("ListUploads")).uploads
        monkeypatch.setattr(limits, "UPLOAD_YIELD_SECONDS", 0)
        upload = await fleet.call("BeginUpload", **late)
        assert [
            (each.upload_id, each.received) for each in (await fleet.call("ListUploads")).uploads
        ] == [*((each.upload_id, 1) for each in others), (upload.upload_id, 0)]
        monkeypatch.setattr(limits, "UPLOAD_IDLE_SECONDS", 0)
        await until(lambda: not fleet.registry.uploads._arriving)
        await until(lambda: not Bucket(store).entries("parts"))


async def test_what_a_crash_left_is_removed_after_a_time(store, monkeypatch):
    orphan, foreign = f"weights/{uuid.uuid4().hex}.safetensors", "weights/notes.txt"
    async with cluster(store) as (fleet, _):
        await fleet.publish(1)
        published = stored_weights(store)
        for key in (orphan, foreign):
            Bucket(store).replace(key, b"half")
        await fleet.registry.catalog.remove_orphans()
        assert orphan in stored_weights(store)
        monkeypatch.setattr(catalog, "_ORPHAN_SECONDS", -5)
        await fleet.registry.catalog.remove_orphans()
    assert stored_weights(store) == sorted([*published, foreign])


async def on_a_full_disk(folder):
    async with cluster(folder) as (fleet, ingress):
        await fleet.publish(1)
        await fleet.publish(1, "spare")
        await fleet.call(
            "PauseFleet",
        )
        with pytest.raises(RollserveError, match="No space left on device"):
            await fleet.push(
                padded(2 * limits.MIB),
            )
        assert len(stored_weights(folder)) == 2
        with suppress(OSError):
            Path(folder, "filler").write_bytes(bytes(limits.MIB))
        with pytest.raises(RollserveError, match="No space left on device"):
            await fleet.publish(2)
        await fleet.call("ResumeFleet")
        await fleet.call("AddPin", policy="p")
        await fleet.call("DeletePolicy", name="spare")
        with pytest.raises(RollserveError, match="No space left on device"):
            await fleet.publish(2)
        fleet.restart_registry()
        assert_scripted((await ingress.run(request(policy="p"))).groups[0], {1: 1})
        Path(folder, "filler").unlink()
        assert await fleet.publish(2) == 2


def test_a_full_disk_refuses_the_push_and_keeps_serving(tmp_path):
    unshare = [programs.find("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small file system")
    check = "from tests.unit.store.test_store import *; asyncio.run(on_a_full_disk(sys.argv[1]))"
    script = 'mount -t tmpfs -o size=1m small "$2" && "$0" -c "$1" "$2"'
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    subprocess.run(
        [*unshare, "sh", "-c", script, sys.executable, check, tmp_path], env=environment, check=True
    )


async def push_until_killed(folder):
    async with cluster(folder) as (fleet, _):
        while True:
            print(
                (
                    await fleet.push(
                        padded(limits.MIB),
                    )
                ).version,
                flush=True,
            )


@pytest.mark.parametrize("seed", range(3))
async def test_a_kill_during_pushes_leaves_whole_versions_and_all_that_were_acknowledged(
    tmp_path, seed
):
    script = (
        "from tests.unit.store.test_store import *; asyncio.run(push_until_killed(sys.argv[1]))"
    )
    options = {"cwd": Path(__file__).parents[3], "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **options) as pusher:
        first = pusher.stdout.readline()
        await asyncio.sleep(random.Random(seed).random() / 10)
        pusher.kill()
        acknowledged = int([first, *pusher.stdout][-1])
    async with cluster(tmp_path) as (fleet, _):
        newest = (await fleet.call("GetPolicy", name="p")).version
        assert newest in (acknowledged, acknowledged + 1)
        assert await fetch(fleet, newest) == padded(limits.MIB)
        assert await fleet.publish(1) == newest + 1


def test_the_model_is_fixed_and_its_limits_follow_the_settings(store):
    def record(**changes):
        return RECORD.model_copy(update={"card": CARD.model_copy(update=changes)})

    opened = Store(store)
    opened.record_model(RECORD)
    opened.record_model(record(max_model_len=99))
    other = CARD.identity.model_copy(update={"name": "other", "fingerprint": "x"})
    with pytest.raises(StartError, match=r"tiny .* other"):
        opened.record_model(record(identity=other))
    assert opened.model() == record(max_model_len=99)


def test_a_newer_format_is_refused(store):
    Bucket(store).replace("format.json", json.dumps({"format": 2}).encode())
    with pytest.raises(StartError, match="has format 2"):
        Store(store)


async def test_a_store_of_format_1_opens_whole(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    assert Store(str(tmp_path)).model() == RECORD
    async with cluster(tmp_path, recorded=False) as (fleet, _):
        (policy,) = (await fleet.call("ListPolicies")).policies
        assert [(info.version, info.metadata) for info in policy.versions] == [(3, {"step": 7})]
        assert await fetch(fleet, 3) == weights()
        assert (await fleet.push(weights(), idempotency_key="third")).version == 3
        assert [(pin.pin_id, pin.version) for pin in (await fleet.call("ListPins")).pins] == [
            ("best", 3)
        ]
        assert [each.replicas for each in (await fleet.call("ListReservations")).reservations] == [
            2
        ]
        assert (await fleet.status()).pause.mode == "keep"


async def test_only_its_owner_may_read_a_folder(tmp_path):
    async with cluster(store := tmp_path / "store") as (fleet, _):
        await fleet.publish(1)
        await fleet.call("AddPin", policy="p@1")
        paths = [store, *store.rglob("*")]
        assert {"policies", "weights", "pins", "reserve"} <= {each.name for each in paths}
        assert [each for each in paths if each.exists() and each.stat().st_mode & 0o77] == []


async def test_a_corrupt_manifest_costs_its_own_policy_alone(tmp_path):
    async with cluster(tmp_path) as (fleet, _):
        for name in ("p", "q"):
            await fleet.publish(1, name)
        (tmp_path / "policies/p/0000000001.json").write_text("{")
        fleet.restart_registry()
        assert [each.name for each in (await fleet.call("ListPolicies")).policies] == ["q"]
        with pytest.raises(RollserveError, match=r"0000000001\.json"):
            await fleet.call("GetPolicy", name="p")
        assert (await fleet.push(weights(), expected_version=1)).version == 2


async def test_weights_are_freed_though_one_delete_fails(store, monkeypatch):
    delete, failures = Bucket.delete, [UnavailableError("not now")]

    def fail_once(self, key):
        if key.startswith("weights") and failures:
            raise failures.pop()
        delete(self, key)

    monkeypatch.setattr(Bucket, "delete", fail_once)
    async with cluster(store) as (fleet, _):
        await fleet.publish(1)
        await fleet.call("DeletePolicy", name="p")
        await until(lambda: not stored_weights(store))
    assert not failures


async def test_a_version_stays_held_through_a_restart_of_the_registry(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr("rollserve.store.holds._USE_SECONDS", 0.01)
    async with cluster(tmp_path, **QUICK_RETENTION) as (fleet, ingress):
        await fleet.publish(1)
        await ingress.run(request(policy="p", hold_seconds=3600))
        await fleet.registry.retention.sweep()
        fleet.restart_registry()
        for mark in (2, 3):
            await fleet.publish(mark)
        await until(lambda: len(stored_weights(str(tmp_path))) < 3)
        assert await kept(fleet) == [1, 3]


async def test_a_deleted_policy_is_freed_whatever_its_rollouts_asked_to_hold(store):
    async with cluster(store) as (fleet, ingress):
        await fleet.publish(1)
        await ingress.run(request(policy="p", hold_seconds=86_400))
        await fleet.call("DeletePolicy", name="p")
        await until(lambda: not stored_weights(store) and not Bucket(store).entries("parts"))


def test_a_bucket_in_another_region_and_a_profile_are_named(monkeypatch):
    class Elsewhere(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(301)
            self.send_header("x-amz-bucket-region", "eu-west-1")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Elsewhere) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        given = {"ENDPOINT": f"http://127.0.0.1:{server.server_port}", "ALLOW_HTTP": "true"}
        for name, value in (given | {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        with pytest.raises(UnavailableError, match="set AWS_REGION"):
            Store("s3://bucket/store")
        server.shutdown()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_PROFILE", "training")
    with pytest.raises(StartError, match="AWS_PROFILE is not read"):
        Bucket("s3://bucket/store")
