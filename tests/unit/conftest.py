import pytest

from rollserve import logs
from rollserve.client import retry
from rollserve.ingress import (
    dispatcher,
    episode_turn,
    ingress,
    lease,
    registry_client,
    scheduler,
    tokenizer,
)
from rollserve.registry import members, registry
from rollserve.replica import full_weight_runner, group_runner


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for module, name, seconds in (
        (dispatcher, "_RETRY_SECONDS", 0.005),
        (episode_turn, "_RETRY_SECONDS", 0.005),
        (registry, "_EPISODE_SWEEP_SECONDS", 0.1),
        (dispatcher, "_MOVED_SECONDS", 0.005),
        (lease, "_RETRY_SECONDS", 0.005),
        (logs, "_RETRY_SECONDS", 0.005),
        (scheduler, "_REVIEW_SECONDS", 0.01),
        (full_weight_runner, "_RETRY_SECONDS", 0.3),
        (registry, "_GLANCE_SECONDS", 0.01),
        (group_runner, "_SEND_SECONDS", 0.005),
        (group_runner, "_SLOWEST_SEND_SECONDS", 0.01),
        (registry_client, "_PAUSED_REPORT_SECONDS", 0.01),
        (registry_client, "_REPORT_SECONDS", 0.02),
        (registry, "_POLL_SECONDS", 0.05),
        (registry, "_SWEEP_SECONDS", 0.02),
        (retry, "_FIRST_WAIT_SECONDS", 0),
        (ingress, "_GLANCE_SECONDS", 0.02),
        (members, "_ROLL_CALL_SECONDS", 0.1),
    ):
        monkeypatch.setattr(module, name, seconds)
    monkeypatch.setattr(tokenizer, "_tokenizer_class", lambda: None)
