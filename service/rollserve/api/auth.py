"""Checks keys, and tells whose a call is."""

import asyncio
import hashlib
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import Field

from rollserve import logs
from rollserve.core import limits
from rollserve.core.caller import ADMIN, ANYONE, API, Caller
from rollserve.core.schema import Input, parse
from rollserve.errors import BadRequestError, ForbiddenError, StartError, UnauthorizedError
from rollserve.settings import Settings


class _NamedKey(Caller):
    key: Annotated[str, Field(pattern=r"^[!-~]{16,}$")]


class _KeysFile(Input):
    keys: Annotated[list[_NamedKey], Field(max_length=limits.KEYS)] = []


def _digest(key: str) -> bytes:
    """The time that looking this up takes tells nothing of the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Auth:
    def __init__(self, settings: Settings) -> None:
        if settings.auth and settings.admin_key is None:
            raise StartError("set ROLLSERVE_ADMIN_KEY, or switch checks off with --no-auth")
        self._settings = settings
        given = ((settings.api_key, API), (settings.admin_key, ADMIN))
        self._built_in = {_digest(key.get_secret_value()): caller for key, caller in given if key}
        self._callers = self._built_in
        self._seen: bytes | None = None
        self._glimpsed: bytes | None = None
        self._read()

    def check(self, authorization: str | None, admin: bool) -> Caller:
        """With `admin`, the call is one that no sampler may make."""
        if not self._settings.auth:
            return ANYONE
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError("send a key as the header 'Authorization: Bearer KEY'")
        if (caller := self._callers.get(_digest(token.strip()))) is None:
            raise UnauthorizedError("the key is not one of this service's")
        if admin and caller.role == "sampler":
            raise ForbiddenError("this call needs the admin key, or a trainer's")
        return caller

    async def reload(self) -> set[str]:
        """Gives the names whose key has gone. A damaged file changes nothing."""
        before = self._callers
        try:
            await asyncio.to_thread(self._read)
        except StartError as error:
            logs.warn("keys are unchanged", error=error)
        return {before[each].name for each in before.keys() - self._callers.keys()} - {
            each.name for each in self._callers.values()
        }

    def _read(self) -> None:
        if (path := self._settings.keys_file) is None:
            return
        try:
            data = Path(path).expanduser().read_bytes()
            # One that is being written in place would revoke the keys that it lacks so far.
            settled, self._glimpsed = data and data == self._glimpsed, data
            if self._seen is not None and (data == self._seen or not settled):
                return
            self._seen = data
            named = parse(_KeysFile, yaml.safe_load(data) or {}).keys
        except OSError as error:
            raise StartError(f"cannot read {path}: {error.strerror}") from None
        except (yaml.YAMLError, RecursionError, ValueError) as error:  # Its text would show a key.
            mark = getattr(error, "problem_mark", None)
            raise StartError(
                f"{path} is not YAML{f' at line {mark.line + 1}' if mark else ''}"
            ) from None
        except BadRequestError as error:
            raise StartError(f"{path}: {error}") from None
        callers, names = dict(self._built_in), {ADMIN.name, API.name, ANYONE.name}
        for each in named:
            if each.name in names or _digest(each.key) in callers:
                raise StartError(f"{path}: the name or the key of {each.name!r} is taken")
            names.add(each.name)
            callers[_digest(each.key)] = Caller(**each.model_dump(exclude={"key"}))
        self._callers = callers
        logs.tell("keys read", count=len(named))
