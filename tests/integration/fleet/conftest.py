"""One service with two replicas and two ingresses, for all the tests in this folder."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.service import Service


@pytest.fixture(scope="package")
def service(base, model_folder, tmp_path_factory):
    flags = ["--replicas", 2, "--max-lora-rank", 12, "--max-loras", 2]
    flags += ["--keep-versions", 3, "--keep-idle-seconds", 1]
    flags += ["--ingress-replicas", 2, "--tool-call-parser", "hermes", "--max-queued-samples", 4096]
    store = tmp_path_factory.mktemp("fleet") / "store"
    with Service(model_folder, store, *flags, altered="slowable") as started:
        yield started.wait_until_ready()


@pytest.fixture(scope="package", autouse=True)
def first_draw(service):
    """The first thing that the replicas ever sample, and their status afterwards."""
    with service.client() as client:
        groups = client.rollout([[7, 8, 9]] * 2, max_tokens=12, ignore_eos=True)
    return groups, service.wait_until_idle().replicas


@pytest.fixture
def client(service):
    with service.client() as opened:
        yield opened


@pytest.fixture(params=["rest", "grpc"])
def each_client(service, request):
    with service.client(request.param) as opened:
        yield opened


@pytest.fixture
def http(service):
    with service.http() as opened:
        yield opened


@pytest.fixture
def slowed(service):
    with service.slowed():
        yield


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


@pytest.fixture(scope="module")
def engines_live(service):
    before = [replica.pid for replica in service.status().replicas]
    yield
    assert [replica.pid for replica in service.wait_until_idle().replicas] == before
    with service.client() as client:
        assert all(group.samples for group in client.rollout([[5]] * 8, max_tokens=1))
