"""What the protocols share."""

import asyncio
from typing import cast

from rollserve import logs
from rollserve.api.auth import Auth
from rollserve.api.pushes import DirectRegistry
from rollserve.api.rights import LimitedRegistry
from rollserve.core.caller import Caller
from rollserve.ingress.ingress import Fleet, Ingress
from rollserve.registry.registry import Registry
from rollserve.settings import Settings

_KEYS_SECONDS = 2.0


class Service:
    def __init__(
        self, settings: Settings, registry: Registry, fleet: Fleet, node: str = "127.0.0.1"
    ) -> None:
        self.settings = settings
        self.auth = Auth(settings)
        self.ingress = Ingress(settings, registry, fleet)
        self.metrics = lambda: registry.metrics()
        self._registry = cast(Registry, DirectRegistry(settings, registry, node))

    def registry(self, caller: Caller) -> Registry:
        if caller.role == "admin":
            return self._registry
        return cast(Registry, LimitedRegistry(self._registry, caller))

    async def keep_up(self) -> None:
        await asyncio.gather(self.ingress.keep_up(), logs.repeat(self._follow_keys, _KEYS_SECONDS))

    async def _follow_keys(self) -> None:
        self.ingress.revoke(await self.auth.reload())
        self.ingress.keys_fault = self.auth.fault
