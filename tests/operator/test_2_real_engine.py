"""An upgrade to a new cluster, with real vLLM on the CPU."""

import itertools

import pytest

from tests.support.models import assert_exact, with_adapter

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]


def test_it_upgrades_under_trainers_and_matches_peft(release, base):
    trained = itertools.cycle([with_adapter(base, seed) for seed in range(3)])

    def step(client, policy):
        version = client.push(policy, model := next(trained))
        assert_exact(model, client.rollout([[5, 6]], policy=policy, max_tokens=3), version)

    release.deploy(image={"tag": "today"}, longestRolloutSeconds=60)
    release.wait_until_ready()
    release.replace_cluster(step, env=[{"name": "CHANGED", "value": "1"}])
    release.deploy(maxReplicas=3)
    assert "Succeeded" in release.helm("test")
    (pod,) = release.pods("gpu")
    log = pod.containers["ray"].log.read_text()
    assert "Initializing a V1 LLM engine" in log
    assert '"phase": "loading and compiling the model"' in log
    release.uninstall()
