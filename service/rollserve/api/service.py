"""What the protocols share."""

import asyncio
from typing import Any

from rollserve import logs
from rollserve.api.auth import Auth
from rollserve.core import calls
from rollserve.core.caller import Caller
from rollserve.core.schema import Output
from rollserve.core.tasks import uninterrupted
from rollserve.ingress.episodes import Episodes
from rollserve.ingress.ingress import Fleet, Ingress
from rollserve.ingress.receiver import Receiver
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
        self.registry = registry
        self.episodes = Episodes(registry)
        self._receiver = Receiver(settings, registry, node)

    async def answer(self, call: calls.Call[Any], caller: Caller) -> Any:
        """`auth` has held the caller to the call's role."""
        match call:
            case calls.Abort():
                return await self.ingress.abort(call.request_id, caller)
            case calls.CloseEpisode():
                return await uninterrupted(self.episodes.close(call, caller))
            case calls.GetEpisode():
                return await self.episodes.get(call, caller)
            case calls.DeleteEpisode():
                return await self.episodes.delete(call, caller)
            case calls.Push():
                return await self._receiver.push(call, caller)
            case calls.BeginUpload():
                return await self._receiver.begin(call, caller)
            case calls.PutPart():
                await self._receiver.put_part(call.upload_id, call.index, call.data, caller)
                return Output()
            case calls.CommitUpload():
                return await self._receiver.commit(call.upload_id, caller)
            case calls.GetWeights():
                return await self._receiver.read_part(call, caller)
        return await self.registry.admin.answer(call, caller)

    async def keep_up(self) -> None:
        await asyncio.gather(self.ingress.keep_up(), logs.repeat(self._follow_keys, _KEYS_SECONDS))

    async def _follow_keys(self) -> None:
        self.ingress.revoke(await self.auth.reload())
        self.ingress.keys_fault = self.auth.fault
