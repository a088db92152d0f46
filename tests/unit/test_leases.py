from types import SimpleNamespace

import pytest

from rollserve.core import limits
from rollserve.core.leases import LEASE_SECONDS, Leases
from rollserve.core.policies import UploadRequest, VersionId
from rollserve.errors import BadRequestError, ConflictError, NotFoundError, OverloadedError
from rollserve.store.uploads import Uploads

VERSION = VersionId("p", 1)


@pytest.fixture
def time():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def leases(time):
    return Leases(lambda: time.now)


def test_an_id_is_taken_across_ingresses_until_it_ends(leases):
    leases.begin("a", "run", None)
    leases.end("b", "run")
    with pytest.raises(ConflictError):
        leases.begin("b", "run", None)
    leases.end("a", "run")
    leases.begin("b", "run", None)


def test_an_abort_goes_once_to_the_ingress_that_runs_it(leases):
    leases.begin("a", "run", None)
    leases.abort("run")
    assert [leases.take_aborts(ingress) for ingress in "baa"] == [[], ["run"], []]
    with pytest.raises(NotFoundError):
        leases.abort("other")


def test_a_version_is_held_while_its_ingress_renews(leases, time):
    leases.begin("a", "run", VERSION)
    for _ in range(5):
        time.now += LEASE_SECONDS
        leases.drop_stale()
        leases.renew("a", {"run": VERSION})
        assert leases.idle_seconds(VERSION) == 0
    time.now += LEASE_SECONDS + 1
    leases.drop_stale()
    time.now += 7
    assert (len(leases), leases.idle_seconds(VERSION)) == (0, 7)


def test_a_new_registry_waits_to_hear_what_is_in_use(leases, time):
    time.now = LEASE_SECONDS - 1
    assert leases.idle_seconds(VERSION) == 0
    leases.renew("a", {"run": VERSION})
    time.now += 5
    assert (leases.idle_seconds(VERSION), leases.idle_seconds(VersionId("p", 2))) == (0, 4)


def test_parts_come_in_any_order_and_must_have_their_size(time):
    uploads = Uploads(lambda: time.now)
    upload = uploads.begin(UploadRequest(policy="p", config={}, size=limits.PART_BYTES + 2))
    for index, data in ((1, b"a"), (2, b""), (-1, b"ab")):
        with pytest.raises(BadRequestError):
            uploads.put(upload.upload_id, index, data)
    uploads.put(upload.upload_id, 1, b"ab")
    uploads.put(upload.upload_id, 0, bytes(upload.part_size))
    assert uploads.take(upload.upload_id)[1] == [bytes(upload.part_size), b"ab"]


def test_abandoned_uploads_make_room_in_time_and_a_retry_needs_none(time):
    uploads = Uploads(lambda: time.now)
    *requests, late = (
        UploadRequest(policy="p", config={}, size=1) for _ in range(limits.UPLOADS + 1)
    )
    for request in [*requests, requests[0]]:
        uploads.begin(request)
    with pytest.raises(OverloadedError):
        uploads.begin(late)
    time.now += limits.UPLOAD_IDLE_SECONDS + 1
    uploads.drop_stale()
    uploads.begin(late)
