"""One replica of two ranks, which also listens on IPv6."""

import pytest

from tests.support.models import assert_exact, with_adapter
from tests.support.service import Service

PROMPTS = [[5, 9, 77], list(range(3, 200))]


@pytest.fixture(scope="module")
def service(base, model_folder, tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    with Service(model_folder, store, "--tensor-parallel-size", 2, host="[::1]") as started:
        yield started.wait_until_ready()


@pytest.mark.parametrize("protocol", ["rest", "grpc"])
def test_the_base_model_and_three_pushes_match_peft(service, base, name, protocol):
    assert sum("Worker" in process.name() for process in service.processes()) == 2
    options = {"n": 2, "max_tokens": 36, "ignore_eos": True}
    with service.client(protocol) as client:
        assert_exact(base, client.rollout(PROMPTS, **options), 0)
        # The ranks split an adapter's rank between them, evenly or not.
        for version, rank in enumerate([32, 3, 20], start=1):
            model = with_adapter(base, seed=version, r=rank)
            client.push(name, model)
            assert_exact(model, client.rollout(PROMPTS, policy=name, **options), version)


def test_ipv6_urls_have_brackets(service):
    assert f"http://[::1]:{service.port}\n" in service.output()
    assert f"grpc://[::1]:{service.grpc_port}\n" in service.output()
