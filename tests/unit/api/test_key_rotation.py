"""The API key and the admin key, from files that change."""

import asyncio

import pytest

from rollserve.api.auth import Auth
from rollserve.errors import StartError, UnauthorizedError
from rollserve.settings import Settings


def open_auth(folder):
    files = {f"{name}_key_file": str(folder / name) for name in ("api", "admin")}
    return Auth(Settings(model="m", admin_key="from-a-variable", **files))


@pytest.fixture
def auth(tmp_path):
    (tmp_path / "api").write_text("sampling")
    (tmp_path / "admin").write_text("old\n")
    return open_auth(tmp_path)


def settle(auth):
    return set().union(*(asyncio.run(auth.reload()) for _ in range(2)))


def opens(auth, key):
    try:
        return auth.check(f"Bearer {key}").role
    except UnauthorizedError:
        return None


@pytest.mark.parametrize("saved", [b"new", b"new\r\n", b"\xef\xbb\xbfnew\n"])
def test_a_new_key_replaces_the_old_and_aborts_nothing(auth, tmp_path, saved):
    assert [opens(auth, key) for key in ("old", "from-a-variable")] == ["admin", None]
    (tmp_path / "admin").write_bytes(saved)
    assert settle(auth) == set()
    assert [opens(auth, key) for key in ("old", "new", "sampling")] == [None, "admin", "sampler"]


@pytest.mark.parametrize(
    ("saved", "named"),
    [("", "printable"), ("two keys", "printable"), (None, "cannot be read"), ("sampling", "same")],
)
def test_a_fault_opens_nothing_and_fails_a_start(auth, tmp_path, saved, named):
    (tmp_path / "admin").unlink()
    if saved is not None:
        (tmp_path / "admin").write_text(saved)
    assert "admin" in settle(auth)
    assert named in auth.fault
    assert "admin" not in {opens(auth, key) for key in ("old", "", "sampling", "from-a-variable")}
    with pytest.raises(StartError, match=named):
        open_auth(tmp_path)
    (tmp_path / "admin").write_text("mended")
    settle(auth)
    assert (auth.fault, opens(auth, "mended")) == (None, "admin")
