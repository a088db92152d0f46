"""Generated requests and damaged adapters. None may give a 5xx or kill an engine."""

import json
import random

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from peft import get_peft_model_state_dict
from safetensors.torch import save
from schemathesis import GenerationMode

from tests.support.models import with_adapter

pytestmark = pytest.mark.usefixtures("engines_live")

DRAWING = ("/v1/rollouts", "/v1/completions", "/v1/chat/completions", "/inference/v1/generate")
ODD_VALUES = [None, True, -1, 0, 1e-300, 1e300, 2**70, "", "(a+)+$", [], [[]], {}, {"q_proj": 1e9}]


@pytest.mark.parametrize(
    "mode", [GenerationMode.NEGATIVE, pytest.param(GenerationMode.POSITIVE, marks=pytest.mark.long)]
)
def test_schemathesis_finds_no_5xx(service, http, mode):
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    statuses = []
    for operation in (result.ok() for result in schema.get_all_operations()):
        if mode is GenerationMode.NEGATIVE and not (operation.body or operation.path_parameters):
            continue

        @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def call(case):
            if case.path in DRAWING and isinstance(case.body, dict):
                case.body["timeout_seconds"] = 0.3
            key = {"Authorization": http.headers["authorization"]}
            reply = case.call(base_url=service.url, headers=key, proxies={"all": ""}, timeout=120)
            if case.path == "/admin/pause":
                http.post("/admin/resume")
            statuses.append(reply.status_code)
            assert reply.status_code < 500, reply.text
            assert "Traceback" not in reply.text

        try:
            call()
        except Unsatisfiable:  # Any text is a valid name to the schema.
            assert mode is GenerationMode.NEGATIVE
    assert len(statuses) > 150
    assert {400, 404} <= set(statuses)


def test_a_damaged_adapter_is_refused_or_served(client, http, base, name):
    model, chance = with_adapter(base, seed=1, r=2), random.Random(0)
    config = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=list))
    weights = save(get_peft_model_state_dict(model))
    header, outcomes = 8 + int.from_bytes(weights[:8], "little"), []
    for _ in range(150):
        damaged, changed = bytearray(weights), dict(config)
        match chance.randrange(4):
            case 0:
                changed[chance.choice(sorted(config))] = chance.choice(ODD_VALUES)
            case 1:
                damaged[chance.randrange(header)] = chance.choice(b'0123456789AB"[]{}-.\0\xff')
            case 2:
                damaged[chance.randrange(header, len(weights))] = chance.randrange(256)
            case 3:
                damaged[chance.randrange(len(weights)) :] = chance.randbytes(chance.randrange(9))
        files = {"config": json.dumps(changed).encode(), "weights": bytes(damaged)}
        outcomes.append(
            status := http.post(f"/admin/policies/{name}/versions", files=files).status_code
        )
        if status == 200:
            assert client.rollout([[5]], policy=name, max_tokens=1)[0].samples
    assert set(outcomes) == {200, 400}
