"""The first release's chart and code, upgraded to today's, with real vLLM on the CPU."""

import itertools

import pytest

from tests.support.chart import HelmError
from tests.support.models import assert_exact, with_adapter

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]


def test_it_upgrades_under_trainers_and_matches_peft(release, shown, base):
    trained = itertools.cycle([with_adapter(base, seed) for seed in range(3)])

    def step(client, policy):
        version = client.push(policy, model := next(trained))
        assert_exact(model, client.rollout([[5, 6]], policy=policy, max_tokens=3), version)

    patient = [{"name": "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT", "value": "120"}]
    old = {"image": {"tag": "released"}, "env": patient, "longestRolloutSeconds": 60}
    release.deploy(chart=shown / "released/helm/rollserve", **old)
    release.wait_until_ready()
    with pytest.raises(HelmError, match="Hand it to Helm"):
        release.deploy(service={"type": "NodePort"})
    release.replace_cluster(step, "--force-conflicts", image={"tag": "today"}, env=[], service={})
    release.deploy(maxReplicas=3)
    assert "Succeeded" in release.helm("test")
    (pod,) = release.pods("gpu")
    log = pod.containers["ray"].log.read_text()
    assert "Initializing a V1 LLM engine" in log
    assert '"phase": "loading and compiling the model"' in log
    release.uninstall()
