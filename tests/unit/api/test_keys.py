"""Named keys: every route and RPC against every role, and what keys may not share."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import pytest
from google.protobuf.message_factory import GetMessageClass

from rollserve.api import metrics
from rollserve.api.grpc import GrpcMethods
from rollserve.api.rest import create_app
from rollserve.core import calls
from rollserve.core.caller import API, Caller
from rollserve.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    OverloadedError,
    UnauthorizedError,
)
from rollserve.proto.convert import ERROR_CODE_KEY, METHODS, to_message
from tests.support.adapters import CONFIG, weights
from tests.support.in_process import app_of, cluster, request, samples, until

ROLES = ["sampler", "trainer", "admin"]
KEYS = [
    {"name": f"{role}-1", "key": role * 4, "role": role, "policies": ["own*"]} for role in ROLES
]
ANY, TRAINER, ADMIN = ROLES
CHAT = {"messages": [{"role": "user", "content": "a"}]}
# By RPC: the least role that may make it, and its request about the policy P.
RPCS = {
    "Rollout": (
        ANY,
        {"policy": "P", "prompts": [{"token_ids": [1]}], "sampling": {"max_tokens": 1}},
    ),
    "StreamRollout": (
        ANY,
        {"policy": "P", "prompts": [{"token_ids": [1]}], "sampling": {"max_tokens": 1}},
    ),
    "Score": (ANY, {"policy": "P", "sequences": [{"token_ids": [1]}]}),
    "GetVersion": (TRAINER, {"name": "P", "version": 1}),
    "GetWeights": (TRAINER, {"name": "P", "version": 1, "part": 0}),
    "OpenEpisode": (ANY, {"policy": "P"}),
    "ListEpisodes": (ANY, {}),
    **dict.fromkeys(["CloseEpisode", "GetEpisode", "DeleteEpisode"], (ANY, {"episode_id": "P"})),
    "Abort": (ANY, {"request_id": "P"}),
    "Push": (TRAINER, {"policy": "P", "config": CONFIG}),
    "BeginUpload": (TRAINER, {"policy": "P", "config": CONFIG, "size": 9}),
    "PutPart": (TRAINER, {"upload_id": "P", "index": 0}),
    "CommitUpload": (TRAINER, {"upload_id": "P"}),
    "CancelUpload": (TRAINER, {"upload_id": "P"}),
    "GetPolicy": (TRAINER, {"name": "P"}),
    "DeletePolicy": (TRAINER, {"name": "P"}),
    "Rollback": (TRAINER, {"name": "P", "version": 1}),
    "AddPin": (TRAINER, {"policy": "P"}),
    "DeletePin": (TRAINER, {"pin_id": "P"}),
    **dict.fromkeys(
        ["ListUploads", "ListPolicies", "ListPins", "ListRollouts", "GetStatus"], (TRAINER, {})
    ),
    **dict.fromkeys(["PauseFleet", "ResumeFleet", "ListReservations"], (ADMIN, {})),
    "AddReservation": (ADMIN, {"replicas": 1}),
    "DeleteReservation": (ADMIN, {"reservation_id": "r"}),
}
DIALECTS = {
    "POST /v1/completions": {"model": "P", "prompt": [1]},
    "POST /v1/chat/completions": {"model": "P", "max_tokens": 1} | CHAT,
    "POST /inference/v1/generate": {
        "model": "P",
        "token_ids": [1],
        "sampling_params": {"max_tokens": 1},
    },
    "POST /v1/responses": {"model": "P", "input": "a", "max_output_tokens": 1},
    "POST /v1/messages": {"model": "P", "max_tokens": 1} | CHAT,
    "POST /v1/messages/count_tokens": CHAT,
    "POST /tokenize": CHAT,
    "POST /detokenize": {"tokens": [1]},
    "GET /v1/models": {},
    "GET /v1/models/{model}": {"model": "P"},
}


@asynccontextmanager
async def shared(tmp_path, keys=KEYS):
    (path := tmp_path / "keys.yaml").write_text(json.dumps({"keys": keys}))
    settings = {"auth": True, "admin_key": "root", "api_key": "old", "keys_file": str(path)}
    async with cluster(tmp_path / "store", **settings) as (fleet, door):
        door.service.ingress.tokenizer._tokenizer = SimpleNamespace(
            chat_template="yes",
            apply_chat_template=lambda messages, **_: str(messages),
            encode=lambda text, **_: [1],
            decode=lambda ids, **_: "a" * len(ids),
        )
        yield fleet, door


async def over_rest(service, key, route, body):
    (method, path), more = route.split(), {}
    if path.endswith("/versions"):
        more = {"data": {"config": json.dumps(CONFIG)}, "files": {"weights": weights()}}
    elif method == "POST":
        more["json"] = {name: value for name, value in body.items() if f"{{{name}}}" not in path}
    transport = httpx.ASGITransport(app_of(service))
    async with httpx.AsyncClient(transport=transport, base_url="http://here") as http:
        headers = {"authorization": f"Bearer {key}"}
        reply = await http.request(method, path.format(**body), headers=headers, **more)
    return reply.status_code, reply.text


async def over_grpc(service, key, name, body):
    (methods := GrpcMethods()).service, trailers = service, {}
    context = SimpleNamespace(
        peer=lambda: "ipv4:127.0.0.1:1",
        invocation_metadata=lambda: [("authorization", f"Bearer {key}")],
        set_code=id,
        set_details=id,
        set_trailing_metadata=trailers.update,
    )
    data = to_message(GetMessageClass(METHODS[name].input_type), body).SerializeToString()
    call = getattr(methods, name)(data, context)
    replies = [each async for each in call] if name == "StreamRollout" else [await call]
    statuses = {"unauthorized": 401, "forbidden": 403, "not_found": 404, "internal": 500}
    return statuses.get(trailers.get(ERROR_CODE_KEY), 200), str(replies)


def rest_route(name):
    if kind := calls.BY_NAME.get(name):
        return f"{kind.method} {kind.path}" + "?part=0" * (name == "GetWeights")
    return "POST /v1/scores" if name == "Score" else "POST /v1/rollouts"


CALLS = [(over_grpc, name, *RPCS[name]) for name in RPCS]
CALLS += [(over_rest, rest_route(name), *RPCS[name]) for name in RPCS if name != "StreamRollout"]
CALLS += [(over_rest, route, ANY, body) for route, body in DIALECTS.items()]


async def test_the_table_has_every_route_and_rpc(tmp_path):
    async with shared(tmp_path) as (_, door):
        paths = create_app(door.service).openapi()["paths"]
    routes = {f"{verb.upper()} {path}" for path, verbs in paths.items() for verb in verbs}
    listed = {route.partition("?")[0] for _, route, *_ in CALLS}
    assert (routes | METHODS.keys()) - listed == {"GET /healthz", "GET /readyz", "GET /metrics"}


@pytest.mark.parametrize(("send", "route", "least", "body"), CALLS, ids=[each[1] for each in CALLS])
async def test_a_call_opens_to_its_roles_and_shows_no_foreign_policy(
    tmp_path, send, route, least, body
):
    for role in ROLES:
        (tmp_path / role).mkdir()
        async with shared(tmp_path / role) as (fleet, door):
            uploads, opened, caller = {}, {}, door.service.auth.check(f"Bearer {role * 4}")
            for policy, owner in (("own", caller), ("foreign", Caller(name="other"))):
                await fleet.publish(1, policy)
                await fleet.call("AddPin", policy=policy, pin_id=policy)
                begun = await fleet.call("BeginUpload", policy=policy, config=CONFIG, size=9)
                uploads[policy] = begun.upload_id
                opening = calls.OpenEpisode(policy=policy)
                opened[policy] = (await door.service.answer(opening, owner)).episode_id
                events = door.open(
                    request(policy=policy, request_id=policy, max_tokens=9999), owner
                ).events()
                uploads[owner.name] = events, await anext(events)
            assert (await send(door.service, "wrong", route, body))[0] == 401
            for policy in ("foreign", "own"):
                asked = {name: policy if value == "P" else value for name, value in body.items()}
                asked |= {"upload_id": uploads[policy]} if "upload_id" in body else {}
                asked |= {"episode_id": opened[policy]} if "episode_id" in body else {}
                if "pause" in route.lower():
                    await door.abort("own"), await door.abort("foreign")
                status, text = await send(door.service, role * 4, route, asked)
                foreign = policy == "foreign" and "P" in body.values() and role != ADMIN
                if ROLES.index(role) < ROLES.index(least):
                    assert status == 403
                elif foreign and route.startswith(("CancelUpload", "DELETE /admin/uploads")):
                    assert len((await fleet.call("ListUploads")).uploads) == 2
                elif foreign:
                    assert status in (403, 404)
                else:
                    assert status in ((200, 404) if "eservation" in route else (200, 204, 400)), (
                        text
                    )
                    assert role == ADMIN or "foreign" not in text
                if "pause" in route.lower():
                    break


async def test_keys_have_their_own_ids_and_caches(tmp_path):
    one, other = Caller(name="one"), Caller(name="other")
    async with shared(tmp_path) as (fleet, door):
        asked = [
            request(request_id="same", max_tokens=9999, cache_salt=salt)
            for salt in (None, None, "one/")
        ]
        runs = [
            asyncio.create_task(door.run(*each))
            for each in zip(asked, (one, other, API), strict=True)
        ]
        await until(lambda: len(fleet.jobs) == 3)
        assert len({job.terms.cache_salt for job in fleet.jobs}) == 3
        with pytest.raises(NotFoundError):
            await door.abort("same", Caller(name="third"))
        for caller, run in ((one, runs[0]), (API, runs[2])):
            await door.abort("same", caller)
            assert (await run).request_id == "same"
        assert not runs[1].done()
        await door.abort("same")
        assert samples(await runs[1])[0].stop_reason == "aborted"


async def test_an_admin_aborts_one_keys_rollout(tmp_path):
    one, other = Caller(name="one"), Caller(name="other")
    async with shared(tmp_path) as (fleet, door):
        asked = request(request_id="step-1", max_tokens=99_999)
        runs = [asyncio.create_task(door.run(asked, each)) for each in (one, other, API)]
        await until(lambda: len(fleet.jobs) == 3)
        listed = (await fleet.call("ListRollouts")).rollouts
        assert {each.request_id for each in listed} == {"step-1", "step-1/one", "step-1/other"}
        (own,) = (await door.service.answer(calls.ListRollouts(), one)).rollouts
        assert own.request_id == "step-1"
        await door.abort("step-1")
        await runs[2]
        await until(lambda: len(fleet.registry._leases) == 2)
        with pytest.raises(ConflictError, match="as in 'step-1/one'"):
            await door.abort("step-1")
        with pytest.raises(ForbiddenError):
            await door.abort("step-1/other", one)
        assert await door.client(admin_key="root").abort("step-1/one")
        assert samples(await runs[0])[0].stop_reason == "aborted"
        assert not runs[1].done()
        runs[1].cancel()


async def test_metrics_name_policies_and_keys_only_to_the_services_own_keys(tmp_path):
    async with shared(tmp_path) as (fleet, door):
        for name in ("secret-a", "secret-b"):
            await fleet.publish(1, name)
            await door.run(request(policy=name, n=2), Caller(name=name.replace("secret", "team")))
        app = httpx.ASGITransport(create_app(door.service))
        async with httpx.AsyncClient(transport=app, base_url="http://here") as http:

            def scrape(key):
                return http.get(
                    "/metrics", headers={"Authorization": f"Bearer {key}"} if key else {}
                )

            while 'samples_total{caller="team-b"' not in (await scrape("old")).text:
                await asyncio.sleep(0.01)
            assert 'policy_version{model="tiny",policy="secret-a"}' in (await scrape("root")).text
            assert (await scrape("wrong")).status_code == 401
            for key in (None, ANY * 4):
                assert not re.search("secret|team", text := (await scrape(key)).text)
                assert 'samples_total{finish_reason="length",model="tiny"} 4.0' in text


async def test_a_key_has_its_limits(tmp_path):
    caller = Caller(name="one", min_priority=5, max_open_samples=3)
    async with shared(tmp_path) as (fleet, door):
        with pytest.raises(ForbiddenError, match="below 5"):
            await door.run(request(priority=4), caller)
        running = asyncio.create_task(door.run(request(n=2, max_tokens=9999), caller))
        await until(lambda: fleet.jobs)
        assert fleet.jobs[0].terms.flow.priority == 5
        with pytest.raises(OverloadedError, match="max_open_samples is 3"):
            await fleet.add_ingress().run(request(n=2), caller)
        assert samples(await door.run(request(n=1), caller))
        assert samples(await door.run(request(n=9)))
        running.cancel()


async def test_a_removed_key_stops_beside_a_typo_and_the_status_tells(tmp_path):
    async with shared(tmp_path) as (fleet, door):
        auth, key = door.service.auth, f"Bearer {ANY * 4}"
        running = asyncio.create_task(door.run(request(max_tokens=99_999), auth.check(key)))
        await until(lambda: fleet.jobs)
        kept = [KEYS[1] | {"rol": "admin"}, *KEYS[2:]]
        (tmp_path / "keys.yaml").write_text(json.dumps({"keys": kept}))
        with pytest.raises(UnauthorizedError, match="revoked"):
            await running
        with pytest.raises(UnauthorizedError):
            auth.check(key)
        assert auth.check(f"Bearer {KEYS[1]['key']}").name == KEYS[1]["name"]
        assert auth.check("Bearer old") is API
        while not (fault := (await fleet.status()).keys_fault):
            await asyncio.sleep(0.01)
        assert "keys.0.rol" in fault
        text = metrics.render(*await fleet.metrics(), names=False)
        assert re.search(rb"keys_file_damaged\S+ 1.0", text)
