import json
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import rollserve
from rollserve import keys
from rollserve.proto import rollserve_pb2 as pb
from rollserve.proto.convert import METHODS
from tests.support.models import CONTEXT, EOS, VOCAB

JSON = {"Content-Type": "application/json"}
OPEN_ROUTES = ["/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"]

pytestmark = pytest.mark.usefixtures("engines_live")


def assert_error(reply, status, named):
    assert reply.status_code == status, reply.text
    assert reply.json().keys() == {"error"}
    assert reply.json()["error"].keys() == {"code", "message"}
    assert named in reply.json()["error"]["message"]
    assert "Traceback" not in reply.text


def call(service, method, message, key="admin_key"):
    """A raw RPC, past the SDK's own checks. Returns the status code and its details."""
    path = f"/{METHODS[method].containing_service.full_name}/{method}"
    metadata = [("authorization", f"Bearer {keys.find(key) or key}")] if key else []
    with grpc.insecure_channel(service.grpc_address) as channel:
        replies = channel.unary_stream(path)(message, metadata=metadata, timeout=60)
        try:
            list(replies)
        except grpc.RpcError as error:
            return error.code(), error.details()
    return grpc.StatusCode.OK, ""


def test_a_prompt_may_fill_the_context_but_for_one_token(each_client):
    (sample,) = each_client.rollout([[7] * (CONTEXT - 1)], max_tokens=9, ignore_eos=True)[0].samples
    assert (len(sample.token_ids), sample.finish_reason) == (1, "length")
    for prompt in ([7] * CONTEXT, [7] * (CONTEXT + 1), "z" * CONTEXT, "z" * 10**6):
        with pytest.raises(rollserve.ContextLengthError, match="context length"):
            each_client.rollout([prompt])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"prompts": [{"token_ids": [7] * CONTEXT}]}, "context length"),
        ({"prompts": [{"token_ids": [5, -1]}]}, "token id -1"),
        ({"prompts": [{"token_ids": [VOCAB]}]}, f"token id {VOCAB}"),
        ({"prompts": [{"token_ids": [2**70]}]}, "token_ids"),
        ({"prompts": [{"token_ids": [1.5]}]}, "token_ids"),
        ({"prompts": [{"token_ids": []}]}, "empty"),
        ({"prompts": [{"text": ""}]}, "empty"),
        ({"prompts": [{"text": "a", "token_ids": [1]}]}, "exactly one"),
        ({"prompts": [{"messages": [{"content": "a"}]}]}, "role"),
        (
            {"prompts": [{"messages": [{"role": "user", "content": [{"type": "image"}]}]}]},
            "text and image_url parts",
        ),
        (
            {
                "prompts": [
                    {"messages": [{"role": "a"}], "chat_template_kwargs": {"chat_template": ""}}
                ]
            },
            "cannot set",
        ),
        ({"prompts": []}, "prompts"),
        ({"n": 0}, "n:"),
        ({"n": 10**6}, "n:"),
        ({"on_update": "ignore"}, "on_update"),
        ({"request_id": "a/b"}, "not a valid id"),
        ({"model": "x"}, "model: unknown"),
        ({"sampling": {"best_of": 2}}, "sampling.best_of: unknown"),
        ({"sampling": {"temperature": 0.001}}, "at least 0.01"),
        ({"sampling": {"seed": 2**64}}, "seed"),
        ({"sampling": {"logprobs": 21}}, "logprobs"),
        ({"sampling": {"stop": [""]}}, "stop"),
        ({"sampling": {"stop_token_ids": [VOCAB], "min_tokens": 1}}, "stop_token_ids"),
        ({"sampling": {"logit_bias": {str(VOCAB): 1}}}, "logit_bias"),
        ({"sampling": {"allowed_token_ids": [-1]}}, "allowed_token_ids"),
        ({"sampling": {"allowed_token_ids": [EOS], "min_tokens": 1}}, "forbids every token"),
        ({"sampling": {"min_tokens": 3, "max_tokens": 2}}, "min_tokens"),
        (
            {"sampling": {"structured_outputs": {"regex": "a"}, "min_tokens": 5}},
            "cannot be combined",
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_rollout_is_a_400_naming_the_cause(http, change, named, stream):
    body = {"prompts": [{"token_ids": [5]}], "stream": stream} | change
    assert_error(http.post("/v1/rollouts", json=body), 400, named)


@pytest.mark.parametrize(
    "grammar",
    [
        {"regex": "(a"},
        {"grammar": "root ::= missing"},
        {"json": "{"},
        {"json": {"type": "nope"}},
        {"grammar": " "},
    ],
    ids=str,
)
def test_a_bad_grammar_is_a_400(each_client, grammar):
    with pytest.raises(rollserve.BadRequestError, match="cannot be enforced"):
        each_client.rollout([[5]], n=2, max_tokens=4, structured_outputs=grammar)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"prompts": [{"text": "\\ud800"}]}', "not valid JSON"),
        (b'{"prompts": [{"text": "a"}], "sampling": {"temperature": NaN}}', "not valid JSON"),
        (b'{"prompts": [{"text": "a"}], "sampling": {"top_p": 1e999}}', "top_p"),
        (b"[]", "body"),
        (b"", "body"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_malformed_body_is_a_400(http, body, named):
    assert_error(http.post("/v1/rollouts", content=body, headers=JSON), 400, named)


def test_other_mistakes_have_the_same_shape(http):
    assert_error(http.post("/v1/rollouts", content=b"{}"), 400, "Content-Type")
    assert_error(http.get("/v1/nothing"), 404, "no such route")
    assert_error(http.get("/v1/rollouts"), 405, "Not Allowed")
    assert_error(
        http.post("/v1/rollouts", content=b" " * (65 * 2**20), headers=JSON), 413, "64 MiB"
    )
    assert_error(http.put("/admin/uploads/none/parts/x"), 400, "index")
    assert_error(http.put("/admin/uploads/none/parts/0"), 404, "no upload")
    upload = {"policy": "a", "config": {"r": 1, "lora_alpha": 1}, "size": 2**40}
    assert_error(http.post("/admin/uploads", json=upload), 413, "no adapter for this model")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"config": b"{}"}, "weights is missing"),
        ({"config": b"{", "weights": b""}, "config is not valid JSON"),
        (
            {"config": b'{"r": 1, "lora_alpha": 1}', "weights": b"\x80\x04pickle"},
            "not a safetensors file",
        ),
        ({"config": b"{}", "weights": b"", "metadata": b"[" * 99 + b"]" * 99}, "metadata"),
        ({"config": b"{}", "weights": b"", "policy": b'"other"'}, "policy"),
    ],
)
def test_a_malformed_push_is_a_400(http, files, named):
    assert_error(http.post("/admin/policies/a/versions", files=files), 400, named)


def test_one_bad_prompt_does_not_sink_the_rest(each_client):
    bad_grammar = {"token_ids": [5], "sampling": {"structured_outputs": {"regex": "(a"}}}
    groups = each_client.rollout([[5], [VOCAB], [7] * CONTEXT, bad_grammar, [6]], max_tokens=2)
    codes = [group.error and group.error.code for group in groups]
    assert codes == [None, "bad_request", "context_length", "bad_request", None]
    assert [len(group.samples) for group in groups] == [1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "bad", ["..", "../x", "a/b", "a..b", 'a"b', "a'b", "a\nb", "a\n", "é", "a" * 129]
)
def test_a_name_that_could_be_a_path_or_label_is_a_400(service, http, bad):
    escaped = "".join(f"%{byte:02X}" for byte in bad.encode())
    files = {"config": b"{}", "weights": b""}
    for reply in (
        http.post("/v1/rollouts", json={"policy": bad, "prompts": [{"token_ids": [5]}]}),
        http.post(f"/admin/policies/{escaped}/versions", files=files),
        http.post("/admin/uploads", json={"policy": bad, "config": {}, "size": 1}),
        http.get(f"/admin/policies/{escaped}"),
        http.delete(f"/admin/policies/{escaped}"),
    ):
        assert_error(reply, 400, "not a policy name")
    for method, message in (
        ("Push", pb.PushRequest(policy=bad, config_json="{}")),
        ("DeletePolicy", pb.PolicyName(name=bad)),
    ):
        code, details = call(service, method, message.SerializeToString())
        assert (code, "not a policy name" in details) == (grpc.StatusCode.INVALID_ARGUMENT, True)


@pytest.mark.parametrize("method", ["Rollout", "StreamRollout"])
def test_grpc_maps_errors_to_status_codes(service, method):
    def send(extra=b"", **fields):
        message = pb.RolloutRequest(**{"prompts": [{"token_ids": [5]}]} | fields)
        return call(service, method, message.SerializeToString() + extra)

    assert send(policy="nobody") == (grpc.StatusCode.NOT_FOUND, "there is no policy 'nobody'")
    assert send(prompts=[{"token_ids": [-1]}])[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert send(prompts=[{"messages_json": "["}])[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert send(sampling={"temperature": float("nan")})[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert send(extra=b"\x78\x01") == (
        grpc.StatusCode.INVALID_ARGUMENT,
        "RolloutRequest has no field number 15",
    )


def test_every_route_checks_its_key(service):
    with service.http(None) as nobody, service.http("api_key") as sampler:
        assert [nobody.get(path).status_code for path in OPEN_ROUTES] == [200] * len(OPEN_ROUTES)
        paths = nobody.get("/openapi.json").json()["paths"]
        routes = [
            (method, path) for path in paths if path not in OPEN_ROUTES for method in paths[path]
        ]
        assert len(routes) > 10
        for method, path in routes:
            url = re.sub(r"{\w+}", "0", path)
            for headers in ({}, {"Authorization": b"Bearer \xe9"}):
                refusal = nobody.request(method, url, headers=headers)
                error = refusal.json()["error"]
                named = error.get("code") or error["type"]  # Anthropic's errors have no code.
                assert refusal.status_code == 401
                assert named == ("authentication_error" if "/messages" in path else "unauthorized")
            assert (sampler.request(method, url).status_code == 403) == path.startswith("/admin")


@pytest.mark.parametrize("method", METHODS)
def test_every_rpc_checks_its_key(service, method):
    for key in (None, "wrong"):
        assert call(service, method, b"", key)[0] == grpc.StatusCode.UNAUTHENTICATED
    assert (call(service, method, b"", "api_key")[0] == grpc.StatusCode.PERMISSION_DENIED) == (
        METHODS[method].containing_service.name == "Admin"
    )


def test_grpc_answers_standard_health_checks(service):
    serving = health_pb2.HealthCheckResponse.SERVING
    with grpc.insecure_channel(service.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        for name in ("", "rollserve.v1.Rollouts"):
            assert health.Check(health_pb2.HealthCheckRequest(service=name)).status == serving
        assert next(health.Watch(health_pb2.HealthCheckRequest())).status == serving
        with pytest.raises(grpc.RpcError) as caught:
            health.Check(health_pb2.HealthCheckRequest(service="other"))
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_the_openapi_document_has_no_dangling_reference(http):
    document = http.get("/openapi.json").json()
    text = json.dumps(document)
    used = {part.partition('"')[0] for part in text.split("#/components/schemas/")[1:]}
    assert {"RolloutRequest", "RolloutResult"} <= used <= document["components"]["schemas"].keys()
