"""Checks keys, and tells whose a call is."""

import asyncio
import hashlib

from rollserve import logs
from rollserve.api.keys_file import KeysFile
from rollserve.core.caller import ADMIN, ANYONE, API, Caller, Role
from rollserve.errors import StartError, UnauthorizedError
from rollserve.settings import Settings


def _digest(key: str) -> bytes:
    """The time that looking this up takes tells nothing of the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Auth:
    def __init__(self, settings: Settings) -> None:
        if settings.auth and settings.admin_key is None:
            raise StartError("set ROLLSERVE_ADMIN_KEY, or switch checks off with --no-auth")
        self._settings = settings
        given = ((settings.api_key, API), (settings.admin_key, ADMIN))
        self._built_in = {key.get_secret_value(): caller for key, caller in given if key}
        self._file = KeysFile(settings.keys_file, self._built_in) if settings.keys_file else None
        if self.fault:
            raise StartError(self.fault)
        self._list_callers()

    @property
    def fault(self) -> str | None:
        """What is wrong with the file of named keys."""
        return self._file.fault if self._file else None

    def check(self, authorization: str | None, role: Role = "sampler") -> Caller:
        """`role` is the weakest that may make the call."""
        if not self._settings.auth:
            return ANYONE
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError("send a key as the header 'Authorization: Bearer KEY'")
        if (caller := self._callers.get(_digest(token.strip()))) is None:
            raise UnauthorizedError("the key is not one of this service's")
        caller.check_role(role)
        return caller

    def named(self, name: str) -> Caller:
        """An episode has the rights that the key which opened it has now."""
        if not self._settings.auth:
            return ANYONE
        if name not in self._by_name:
            raise UnauthorizedError("the key that opened this episode has been revoked")
        return self._by_name[name]

    async def reload(self) -> set[str]:
        """Gives the names whose key has gone."""
        if self._file is None or not await asyncio.to_thread(self._file.follow):
            return set()
        before = self._by_name
        self._list_callers()
        if self.fault:
            logs.warn("keys file is damaged", error=self.fault, count=len(self._file.keys))
        else:
            logs.tell("keys read", count=len(self._file.keys))
        return before.keys() - self._by_name.keys()

    def _list_callers(self) -> None:
        named = self._file.keys if self._file else []
        callers = {each.key: Caller(**each.model_dump(exclude={"key"})) for each in named}
        self._callers = {_digest(key): each for key, each in (callers | self._built_in).items()}
        self._by_name = {each.name: each for each in self._callers.values()}
