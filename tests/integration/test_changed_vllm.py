"""vLLM as a later release might leave it."""

import pytest

from tests.support.families import FAMILIES, save_family
from tests.support.models import assert_exact, with_adapter
from tests.support.service import Service

pytestmark = pytest.mark.long


def test_without_something_that_the_tuned_path_needs_it_falls_back(base, model_folder, tmp_path):
    with (
        Service(model_folder, tmp_path / "store", altered="lacking") as service,
        service.wait_until_ready().client() as client,
    ):
        status = client.status()
        assert not status.tuned
        assert status.replicas[0].engine.fallback.endswith("async_scheduler.AsyncScheduler")
        assert "falling back from the tuned path" in service.log()
        client.push("p", model := with_adapter(base, seed=1))
        assert_exact(model, client.rollout([[5, 6]], policy="p", max_tokens=40), 1)


def test_an_engine_that_ignores_adapters_takes_no_traffic(base, model_folder, tmp_path):
    with Service(model_folder, tmp_path / "store", altered="ignoring") as service:
        assert "the self-check failed: a probe's weights moved logprobs by 0," in service.failure()


def test_an_engine_that_keeps_one_layers_old_weights_takes_no_traffic(tmp_path):
    save_family(FAMILIES["gpt-oss"], folder := tmp_path / "model")
    flags = ["--full-weights", "--dtype", "bfloat16"]
    with Service(folder, tmp_path / "store", *flags, altered="forgetting") as service:
        assert "vLLM does not reload model.layers.0.mlp.experts" in service.failure()
