"""Checks keys, and tells whose a call is."""

import asyncio
import hashlib
from collections import Counter

from pydantic import SecretStr

from rollserve import logs
from rollserve.api.followed_file import FollowedFile
from rollserve.api.keys_file import KeysFile
from rollserve.core.caller import ADMIN, ANYONE, API, Caller, Role
from rollserve.errors import StartError, UnauthorizedError
from rollserve.settings import Settings, read_key


def _digest(key: str) -> bytes:
    """The time that looking this up takes tells nothing of the key."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Auth:
    def __init__(self, settings: Settings) -> None:
        if settings.auth and not (settings.admin_key or settings.admin_key_file):
            raise StartError("set ROLLSERVE_ADMIN_KEY, or switch checks off with --no-auth")
        self._settings = settings
        given = (
            (API, settings.api_key, settings.api_key_file),
            (ADMIN, settings.admin_key, settings.admin_key_file),
        )
        self._built_in: list[tuple[Caller, FollowedFile | SecretStr]] = [
            (caller, source)
            for caller, key, path in given
            if (source := FollowedFile(path) if path else key)
        ]
        self._named = KeysFile(settings.keys_file) if settings.keys_file else None
        self.fault: str | None = None
        """What is wrong with a file of keys."""
        self._list_callers()
        if self.fault:
            raise StartError(self.fault)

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
        sources = (*(source for _, source in self._built_in), self._named)
        files = [each for each in sources if isinstance(each, FollowedFile | KeysFile)]
        if not files or not any(await asyncio.to_thread(lambda: [e.follow() for e in files])):
            return set()
        before = self._by_name
        self._list_callers()
        if self.fault:
            logs.warn("keys file is damaged", error=self.fault, count=len(self._callers))
        else:
            logs.tell("keys read", count=len(self._callers))
        return before.keys() - self._by_name.keys()

    def _list_callers(self) -> None:
        named, self.fault = (self._named.keys, self._named.fault) if self._named else ([], None)
        keys = [(each.key, Caller(**each.model_dump(exclude={"key"}))) for each in named]
        for caller, source in self._built_in:
            if isinstance(source, SecretStr):
                keys.append((source.get_secret_value(), caller))
                continue
            try:
                keys.append((_key_in(source), caller))
            except ValueError as error:
                self.fault = f"{source.path}: {error}"
        counts = Counter(key for key, _ in keys)
        if twins := [repr(caller.name) for key, caller in keys if counts[key] > 1]:
            self.fault = f"{' and '.join(twins)} have the same key, which therefore opens nothing"
        self._callers = {_digest(key): caller for key, caller in keys if counts[key] == 1}
        self._by_name = {each.name: each for each in self._callers.values()}


def _key_in(file: FollowedFile) -> str:
    if isinstance(file.contents, str):
        raise ValueError(file.contents)
    return read_key(file.contents.decode("utf-8-sig", errors="replace"))
