import asyncio
from types import SimpleNamespace

import pytest

from rollserve.errors import BadRequestError
from tests.support.adapters import weights
from tests.support.in_process import cluster, until
from tests.support.verl_stub import plug_in, run_with


@pytest.mark.parametrize(("mode", "saved"), [("auto", True), ("auto", False), ("disable", True)])
def test_each_run_has_its_own_policy_and_a_resumed_one_keeps_it(tmp_path, mode, saved):
    new_run, trainer = plug_in("run").new_run, {"default_local_dir": tmp_path, "resume_mode": mode}
    first = new_run(None, trainer)
    if saved:
        (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    second = new_run({"other": 1}, trainer)
    assert (second.policy == first.policy) == (saved and mode == "auto")
    assert second.name != first.name
    assert new_run({"policy": "mine"}, trainer).policy == "mine"


async def test_a_bad_value_fails_only_its_own_call(tmp_path):
    config = SimpleNamespace(
        prompt_length=8, response_length=8, ignore_eos=True, enable_rollout_routing_replay=False
    )
    async with cluster(tmp_path) as (fleet, door):
        await fleet.push(weights(), metadata={"run": "run", "global_steps": 0})
        await until(lambda: door.service.ingress.ready)
        server = plug_in("server").Server(run_with(door.client()), config)
        calls = [server.generate("", [5], {"top_p": each}) for each in (1, 7, 0.5)]
        first, bad, last = await asyncio.gather(*calls, return_exceptions=True)
    assert (len(first.token_ids), type(bad), len(last.token_ids)) == (8, BadRequestError, 8)
