"""One service with two replicas, for all the tests in this folder."""

import pytest

from tests.support.service import Service


@pytest.fixture(scope="package")
def service(base, model_folder, tmp_path_factory):
    flags = ["--replicas", 2, "--max-lora-rank", 12, "--max-loras", 2]
    flags += ["--keep-versions", 3, "--keep-idle-seconds", 1]
    with Service(model_folder, tmp_path_factory.mktemp("fleet") / "store", *flags) as started:
        yield started.wait_until_ready()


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
