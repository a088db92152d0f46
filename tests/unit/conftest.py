import asyncio
import inspect

import pytest

from rollserve.api import drawing, liaison, rollouts, tokenizer
from rollserve.client import retry
from rollserve.core import routing
from rollserve.engine import groups, updating
from rollserve.registry import registry, roster


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test):
        pyfuncitem.obj = lambda **given: asyncio.run(asyncio.wait_for(test(**given), 60))
    return (yield)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for module, name, seconds in (
        (drawing, "_RETRY_SECONDS", 0.005),
        (drawing, "_NEWS_SECONDS", 0.005),
        (routing, "_NEWCOMER_SECONDS", 0.01),
        (updating, "_RETRY_SECONDS", 0.3),
        (registry, "_GLANCE_SECONDS", 0.01),
        (groups, "_SEND_SECONDS", 0.005),
        (liaison, "_PAUSED_REPORT_SECONDS", 0.01),
        (liaison, "_REPORT_SECONDS", 0.02),
        (registry, "_POLL_SECONDS", 0.05),
        (registry, "_SWEEP_SECONDS", 0.02),
        (retry, "_FIRST_WAIT_SECONDS", 0),
        (rollouts, "_GLANCE_SECONDS", 0.02),
        (roster, "_ROLL_CALL_SECONDS", 0.1),
    ):
        monkeypatch.setattr(module, name, seconds)
    monkeypatch.setattr(tokenizer, "_tokenizer_class", lambda: None)
