"""A body gives the same request or the same error, whichever way its size sends it."""

import json
import os
from functools import partial

import psutil
import pytest

from rollserve.api import parsing
from rollserve.core import limits
from rollserve.core.requests import RolloutRequest
from rollserve.core.schema import parse_json
from rollserve.core.sharing import FairThreads
from rollserve.errors import BadRequestError, TooLargeError

PADDINGS = [0, 10_000, 2 * limits.MIB]


def parse(body, padding=0):
    data = json.dumps(body).encode() + b" " * padding
    return parsing.parse_body(RolloutRequest, partial(parse_json, what="the body"), data)


@pytest.mark.parametrize("padding", PADDINGS)
async def test_size_changes_neither_a_request_nor_an_error(padding):
    body = {"prompts": [{"token_ids": [1, 2]}, {"messages": [{"role": "é"}]}], "n": 3}
    found = await parse(body, padding)
    assert (found.model_dump(exclude_unset=True), found.samples) == (body, 6)
    with pytest.raises(BadRequestError, match=r"^prompts\.0\.token_ids\.1: "):
        await parse({"prompts": [{"token_ids": [1, 2**31]}]}, padding)


async def test_a_request_has_a_limit_of_objects_and_lists():
    message = {"role": "user", "more": [[]] * limits.REQUEST_CONTAINERS}
    with pytest.raises(TooLargeError, match="objects and lists"):
        await parse({"prompts": [{"messages": [message]}]})


async def test_a_helper_that_has_died_is_replaced(monkeypatch):
    monkeypatch.setattr(parsing, "_threads", FairThreads(1, "one"))
    for _ in range(2):
        assert (await parse({"prompts": [{"text": "a"}]}, PADDINGS[-1])).samples == 1
        helper = psutil.Process(await parsing._threads.run(lambda: parsing._own.helper.pid))
        helper.kill()
        os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOWAIT)  # For all of its threads.
