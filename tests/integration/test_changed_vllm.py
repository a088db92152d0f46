"""vLLM with a fault that would show in no error."""

import pytest

from tests.support.service import Service

pytestmark = pytest.mark.long


def test_an_engine_that_ignores_adapters_takes_no_traffic(base, model_folder, tmp_path):
    with Service(model_folder, tmp_path / "store", altered="ignoring") as service:
        assert "the self-check failed: a probe's weights moved logprobs by 0," in service.failure()
