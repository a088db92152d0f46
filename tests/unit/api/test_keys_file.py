"""The file of named keys, as people edit it."""

import asyncio
import itertools
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.api.auth import Auth
from rollserve.errors import StartError, UnauthorizedError
from rollserve.settings import Settings

GUEST, TEAM, CHAT = KEYS = [f"secret-secret-{name}" for name in ("guest", "team", "chat")]
FILE = f"""\
keys:
  - name: guest
    key: {GUEST}
    role: trainer
    policies:
      - play-*
  - name: team
    key: "{TEAM}"
    role: trainer
    policies: [a-*, prod]  # It compares with production.
    pushes:
      - a-*
  - {{name: chat, key: {CHAT}, policies: [prod]}}
"""


def open_auth(path, text):
    path.write_text(text)
    return Auth(Settings(model="m", admin_key="root", keys_file=str(path)))


def settle(auth):
    return [asyncio.run(auth.reload()) for _ in range(2)]


def rights(auth):
    found = set()
    for key in KEYS:
        with suppress(UnauthorizedError):
            caller = auth.check(f"Bearer {key}")
            found.add((key, "samples", "the base"))
            for policy in ("play-1", "a-1", "prod", "other"):
                found |= {(key, "uses", policy)} if caller.may_use(policy) else set()
                found |= {(key, "pushes", policy)} if caller.may_push(policy) else set()
    return found


def edit(text, draw):
    """None of these edits is meant to grant anything."""
    lines = text.splitlines(keepends=True) or [""]
    first = draw(st.integers(0, len(lines) - 1))
    last = first + 1
    if lines[first].startswith(("keys", "  - ")) and draw(st.booleans()):  # With all below it.
        below = itertools.takewhile(lambda line: line.startswith("    "), lines[last:])
        last += len(lines[last:] if first == 0 else list(below))
    chosen, place = lines[first:last], draw(st.integers(0, len(lines[first])))
    match draw(st.sampled_from(["comment", "delete", "empty", "misspell", "duplicate", "cut"])):
        case "comment":
            chosen = [f"# {line}" for line in chosen]
        case "delete":
            chosen = []
        case "empty":
            chosen[0] = chosen[0].partition(":")[0] + ":\n"
        case "misspell":
            chosen[0] = chosen[0][:place] + draw(st.sampled_from("x :\t")) + chosen[0][place + 1 :]
        case "duplicate":
            chosen *= 2
        case "cut":
            return "".join(lines[:first]) + lines[first][:place]
    return "".join([*lines[:first], *chosen, *lines[last:]])


@given(st.data())
def test_no_slip_gives_a_key_a_right_and_no_removed_key_works(tmp_path_factory, data):
    auth = open_auth(path := tmp_path_factory.getbasetemp() / "edited.yaml", text := FILE)
    intended = rights(auth)
    for _ in range(3):
        path.write_text(text := edit(text, data.draw))
        settle(auth)
        present = [line.partition("# ")[0] for line in text.splitlines()]
        assert rights(auth) <= {each for each in intended if any(each[0] in own for own in present)}
    path.write_text(FILE)
    settle(auth)
    assert (rights(auth), auth.fault) == (intended, None)


def test_a_list_whose_last_item_is_commented_out_opens_nothing(tmp_path):
    auth = open_auth(tmp_path / "keys.yaml", FILE.replace("      - ", "      # - "))
    assert {each[1:] for each in rights(auth) if each[0] == GUEST} == {("samples", "the base")}
    assert not any(right == "pushes" for _, right, _ in rights(auth))


@pytest.mark.parametrize(
    ("text", "named", "left"),
    [
        (None, "cannot be read", 0),
        ("# keys:\n", "only comments", 0),
        (FILE + "keys: []\n", "line 14 repeats", 3),
        (FILE.replace(", policies: [prod]", ""), "'chat' has lost its policies", 3),
        (FILE.replace(CHAT, f"{CHAT}2") + "[", "not YAML", 2),
    ],
)
def test_a_later_fault_is_named_and_keeps_only_the_keys_that_are_there(tmp_path, text, named, left):
    auth = open_auth(path := tmp_path / "keys.yaml", FILE)
    path.unlink() if text is None else path.write_text(text)
    assert list(map(len, settle(auth))) == [0, 3 - left]
    assert named in auth.fault
    assert len({key for key, *_ in rights(auth)}) == left


def test_a_file_that_is_being_written_revokes_nothing(tmp_path):
    auth = open_auth(path := tmp_path / "keys.yaml", FILE)
    for text in ("", FILE[:90], FILE, FILE):
        path.write_text(text)
        assert (asyncio.run(auth.reload()), auth.fault) == (set(), None)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("keys:\n- {name: a, key: secret-secret-secret", "not YAML at line 2"),
        ("keys: [{name: a, key: secret}]", "keys.0.key"),
        ("keys: [{name: a, key: secret-secret-secret, rol: admin}]", "keys.0.rol"),
        ("keys: [{name: admin, key: secret-secret-secret}]", "'admin' is taken"),
        ("keys: [{name: a/b, key: secret-secret-secret}]", "keys.0.name"),
        ("keys: [{name: a, key:secret-secret-secret}]", "keys.0"),
        ("keys: [{name: a, key: secret-secret-secret, role: sampler, role: admin}]", "repeats"),
        ("", "keys: \\[\\]"),
    ],
)
def test_a_fault_at_the_start_is_named_without_showing_a_key(tmp_path, text, named):
    with pytest.raises(StartError, match=named) as refusal:
        open_auth(tmp_path / "keys.yaml", text)
    assert "secret" not in str(refusal.value)
