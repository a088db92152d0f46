"""A program written against the first release. Takes a URL, a policy and an adapter's folder.

Prints its groups as JSON, for the test to hold against the reference.
"""

import json
import sys

import rollserve

url, name, folder = sys.argv[1:]
assert not hasattr(rollserve.Client, "rollouts"), "this is not the released SDK"
with rollserve.Client(url, retry_seconds=0) as client:
    assert client.push(name, folder, metadata={"step": 1}, expected_version=0) == 1
    chat = [{"role": "user", "content": "Hi"}]
    options = {"policy": name, "n": 2, "max_tokens": 4, "logprobs": 2, "prompt_logprobs": 1}
    groups = client.rollout([[5, 6], "The quick", chat, [-1]], seed=1, **options)
    assert (groups.metadata, groups.pop().error.code) == ({1: {"step": 1}}, "bad_request")
    groups += client.stream([[7]], **options)
    talk = rollserve.Conversation(client, policy=name, max_tokens=3)
    for said in ("One", "Two"):
        assert talk.reply(said)["role"] == "assistant"
    assert set(talk.trajectory.versions) == {None, 1}

    assert client.rollback(name, 1) == 2
    assert [each.version for each in client.policy(name).versions] == [1, 2]
    pin, reservation = client.pin(f"{name}@1"), client.reserve(1)
    assert pin in client.pins()
    assert reservation in client.reservations()
    assert client.unpin(pin.pin_id)
    assert client.unreserve(reservation.reservation_id)
    client.pause()
    assert client.status().pause.mode == "wait"
    client.resume()
    assert not client.abort("never-ran")
    client.delete_policy(name)
    assert name not in [policy.name for policy in client.policies()]
    try:
        client.rollout([[5]], policy=name)
    except rollserve.NotFoundError:
        print(json.dumps([group.model_dump() for group in groups]))
