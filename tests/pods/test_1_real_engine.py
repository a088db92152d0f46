"""From install to uninstall, in this order, with real vLLM on the CPU."""

import itertools
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import rollserve
from tests.pods.release import ASSIGNED, Release
from tests.support.chart import EXAMPLES
from tests.support.models import assert_exact, with_adapter

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
ASSIGNS_USERS = False


def install(release, **changes):
    """As examples/cpu.yaml does, with its limits on memory, but with the tiny model."""
    for role in ("head", "worker"):
        requests = release.values[role]["resources"]["requests"]
        own = EXAMPLES["cpu"][role]
        changes[role] = own | {"resources": own["resources"] | {"requests": requests}}
    release.deploy(**changes)
    release.wait_until_ready()


@contextmanager
def long_batch(release, base, policy, **options):
    """It has begun on entry, and is whole and exact on exit."""
    with release.client(**options) as client, ThreadPoolExecutor(1) as pool:
        version = client.push(policy, model := with_adapter(base, seed=len(policy)))
        sampling = {"policy": policy, "n": 2, "max_tokens": 1000, "ignore_eos": True}
        running = pool.submit(client.rollout, [[5], [6], [7], [8]], **sampling)
        yield client
        assert_exact(model, groups := running.result(), version)
        assert [len(each.token_ids) for group in groups for each in group.samples] == [1000] * 8


@pytest.fixture(scope="module", autouse=True)
def installed(release):
    install(release, engineArgs={"max_num_seqs": 4}, longestRolloutSeconds=300)


def test_helm_test_and_a_trainers_job_pass(release):
    assert "Succeeded" in release.helm("test")
    release.run_trainers_job()
    (pod,) = release.pods("gpu")
    assert "Initializing a V1 LLM engine" in pod.log()
    assert '"phase": "loading and compiling the model"' in pod.log()


def test_load_takes_it_from_no_pod_to_two_and_back(release, base):
    release.deploy(minReplicas=0, maxReplicas=2, sequencesPerReplica=4)
    release.wait("it has no GPU pod", lambda: not release.pods("gpu"))
    with long_batch(release, base, "load") as client:
        release.wait("it has two", lambda: len(release.pods("gpu")) == 2)
        client.reserve(2, seconds=1800, reservation_id="both")  # The first may finish the batch.
        release.wait("both serve", lambda: len(release.replicas()) == 2)
        client.unreserve("both")
    release.wait("it has none again", lambda: not release.pods("gpu"))
    release.deploy(minReplicas=1, maxReplicas=1)
    release.wait("one serves", release.replicas)


def test_a_key_rotates_without_a_restart(release):
    def is_taken(key):
        with release.client(admin_key=key) as client:
            try:
                return client.status()
            except rollserve.UnauthorizedError:
                return None

    before, old = (release.pods("head"), release.pods("gpu")), release.key()
    release.deploy(adminKey=(new := secrets.token_hex(32)))
    release.wait("the new key is taken", lambda: is_taken(new))
    assert not is_taken(old)
    assert (release.pods("head"), release.pods("gpu")) == before


def test_an_evicted_pod_loses_no_token(release, base):
    (pod,) = release.pods("gpu")
    with long_batch(release, base, "evicted", retry_seconds=0):
        release.wait("it runs", lambda: release.replicas()[0].running_samples)
        release.evict(pod)
    # It stays for as long as a reply goes through its proxy.
    release.wait("the pod has gone", lambda: pod.name not in release.all_pods(), 90)
    release.wait("it is idle", lambda: not release.replicas()[0].running_samples)
    assert 0 < release.replicas()[0].generated_tokens < 8000


def test_the_heads_death_loses_no_version_and_no_rollout(release, base):
    (head,) = release.pods("head")
    with long_batch(release, base, "headless", retry_seconds=1200) as client:
        release.wait("it runs", lambda: release.replicas()[0].running_samples)
        head.processes()[0].kill()
        release.wait_for_another_head(head)
        (group,) = client.rollout([[5, 6]], policy="headless", max_tokens=4)
        assert_exact(with_adapter(base, seed=len("headless")), [group], 1)


def test_it_upgrades_under_two_trainers_and_uninstalls(release, base):
    trained = itertools.cycle([with_adapter(base, seed) for seed in range(3)])

    def step(client, policy):
        version = client.push(policy, model := next(trained))
        assert_exact(model, client.rollout([[5, 6]], policy=policy, max_tokens=3), version)

    release.replace_cluster(step, env=[{"name": "CHANGED", "value": "1"}])
    release.uninstall()


def test_a_user_that_the_platform_assigns_can_serve(kubernetes, shown, base):
    install(release := Release(kubernetes, shown, assigns_users=True))
    assert "Succeeded" in release.helm("test")
    release.run_trainers_job()
    for pod in release.pods("head") + release.pods("gpu"):
        assert {each.uids().real for each in pod.processes()} == {ASSIGNED}
    release.uninstall()
