"""Checks keys, and tells whose a call is."""

import hmac

from rollserve.core.caller import Caller
from rollserve.errors import ForbiddenError, StartError, UnauthorizedError
from rollserve.settings import Settings


class Auth:
    def __init__(self, settings: Settings) -> None:
        if settings.auth and settings.admin_key is None:
            raise StartError("set ROLLSERVE_ADMIN_KEY, or switch checks off with --no-auth")
        self._settings = settings

    def check(self, authorization: str | None, admin: bool) -> Caller:
        if not self._settings.auth:
            return Caller("anyone", admin=True)
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError("send a key as the header 'Authorization: Bearer KEY'")
        is_admin, is_sampler = (
            key is not None
            and hmac.compare_digest(token.strip().encode(), key.get_secret_value().encode())
            for key in (self._settings.admin_key, self._settings.api_key)
        )
        if not (is_admin or is_sampler):
            raise UnauthorizedError("the key is not one of this service's")
        if admin and not is_admin:
            raise ForbiddenError("this call needs the admin key")
        return Caller("admin" if is_admin else "api", is_admin)
