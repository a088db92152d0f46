"""REST, gRPC and the SDK describe the same data."""

import asyncio
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rollserve
from rollserve.client.rest import _read_events
from rollserve.client.rollout import RolloutOptions, build_batch
from rollserve.core import calls, episodes, holds, policies, requests, results, status
from rollserve.core.schema import Input, Output
from rollserve.proto import rollserve_pb2 as pb
from rollserve.proto.convert import METHODS, from_message, to_message

SERVICE = Path(__file__).parents[3] / "service"
MODELS = {
    name: kind
    for module in (episodes, holds, policies, requests, results, status)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Input | Output) and hasattr(pb, name)
}


@pytest.mark.parametrize("name", MODELS)
def test_messages_have_the_fields_of_their_models(name):
    assert_same_fields(getattr(pb, name).DESCRIPTOR, MODELS[name])


@pytest.mark.parametrize("name", calls.BY_NAME)
def test_a_call_has_the_request_and_the_reply_of_its_rpc(name):
    assert_same_fields(METHODS[name].input_type, calls.BY_NAME[name])
    assert_same_fields(METHODS[name].output_type, calls.BY_NAME[name].reply)


def assert_same_fields(message, model):
    in_proto = {
        field.containing_oneof.name
        if field.containing_oneof and len(field.containing_oneof.fields) > 1
        else field.name.removesuffix("_json")
        for field in message.fields
    }
    names = (
        getattr(field.validation_alias, "choices", [field.alias or key])
        for key, field in model.model_fields.items()
    )
    assert in_proto == set().union(*names) - {"stream"}


def test_the_generated_module_is_current(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{SERVICE}", f"--python_out={tmp_path}"]
    subprocess.run([*protoc, SERVICE / "rollserve/proto/rollserve.proto"], check=True)
    assert (tmp_path / "rollserve/proto/rollserve_pb2.py").read_text() == Path(
        pb.__file__
    ).read_text()


@pytest.mark.parametrize("stop_reason", [None, 0, "", "7"])
def test_a_group_survives_protobuf(stop_reason):
    sample = results.Sample(
        token_ids=[0], logprobs=[0.0], finish_reason="stop", stop_reason=stop_reason, text=""
    )
    group = results.Group(index=0, samples=[sample], prompt_logprobs=[None, -0.5])
    assert results.Group(**from_message(to_message(pb.Group, group.wire()))) == group


def test_a_zero_in_a_prompt_overrides_the_request_on_grpc_too():
    prompt = {"token_ids": [0], "sampling": {"temperature": 0, "ignore_eos": False}}
    asked = build_batch(
        [prompt], {"temperature": 0.5, "ignore_eos": True, "seed": 0, "logit_bias": {3: 1}}
    )
    message = to_message(pb.RolloutRequest, asked.model_dump(exclude_unset=True, by_alias=True))
    received = requests.RolloutRequest(**from_message(message))
    sampling = received.sampling_for(received.prompts[0])
    assert (sampling.temperature, sampling.ignore_eos, sampling.seed, sampling.logit_bias) == (
        0,
        False,
        0,
        {3: 1},
    )


def test_the_sdk_offers_every_field():
    fields = requests.Sampling.model_fields.keys() | requests.RolloutRequest.model_fields.keys()
    assert RolloutOptions.__annotations__.keys() == fields - {
        "prompts",
        "sampling",
        "stream",
        "part",
        "pack_routed_experts",  # It always asks for that.
    }


def test_both_clients_take_the_same_arguments():
    def methods(kind):
        names = [name for name in vars(kind) if name == "__init__" or not name.startswith("_")]
        return {name: inspect.signature(getattr(kind, name)).parameters for name in names}

    assert methods(rollserve.Client) == methods(rollserve.AsyncClient)


@pytest.mark.parametrize(
    "prompts",
    [
        torch.tensor([[1, 2]]),
        np.array([[1, 2]]),
        [[np.int64(1), 2]],
        [(1, 2)],
        [{"token_ids": np.array([1, 2])}],
    ],
)
def test_token_ids_come_in_any_container(prompts):
    assert [list(prompt.token_ids) for prompt in build_batch(prompts, {}).prompts] == [[1, 2]]


@pytest.mark.parametrize("prompts", ["text", [1, 2], [[True]]])
def test_a_lone_prompt_is_not_taken_for_a_list_of_them(prompts):
    with pytest.raises(rollserve.BadRequestError):
        build_batch(prompts, {})


@given(st.integers(1, 60))
def test_events_are_read_however_they_are_cut(size):
    data = '{"text": "a\u2028b: é"}'.encode()
    body = b"event: group\ndata: " + data + b"\n\n: heartbeat\n\nevent: done\ndata: {}\n\n"

    async def chunks():
        for start in range(0, len(body), size):
            yield body[start : start + size]

    async def read():
        return [(name, value.strip()) async for name, value in _read_events(chunks())]

    assert asyncio.run(read()) == [(b"group", data), (b"done", b"{}")]
