"""The registry as the protocols have it. Weights' bytes go around it wherever they can."""

import asyncio
from collections.abc import Iterable
from typing import Any

from rollserve import logs
from rollserve.core import addresses, limits
from rollserve.core.data_port import DataPort
from rollserve.core.policies import Published, Push, Upload, UploadRequest
from rollserve.errors import BadRequestError
from rollserve.registry.registry import Registry
from rollserve.settings import Settings
from rollserve.store.layout import reach
from rollserve.store.receiver import Receiver


class DirectRegistry:
    def __init__(self, settings: Settings, registry: Registry, node: str) -> None:
        self._settings = settings
        self._registry = registry
        self._node = node
        self._found: Receiver | Registry | None = None
        self._port: DataPort | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._registry, name)

    async def push(self, push: Push, weights: bytes) -> Published:
        return await (await self._receiver()).push(push, weights)

    async def begin_upload(self, request: UploadRequest) -> Upload:
        upload = await self._registry.begin_upload(request)
        if request.header is not None and (port := self._port or self._open_port()):
            self._port, access = port, port.access(self._node, upload.upload_id)
            upload.data_host = None if addresses.is_loopback(self._node) else self._node
            upload.data_port, upload.data_token = access.port, access.token
        return upload

    async def put_part(self, upload_id: str, index: int, data: Any) -> None:
        await (await self._receiver()).put_part(upload_id, index, data)

    async def commit_upload(self, upload_id: str) -> Published:
        return await (await self._receiver()).commit_upload(upload_id)

    async def read_part(self, name: str, number: int, index: int) -> bytes:
        return await (await self._receiver()).read_part(name, number, index)

    async def _receiver(self) -> Receiver | Registry:
        if self._found is None:
            bucket = await asyncio.to_thread(reach, *await self._registry.find_store())
            if self._found is None:
                self._found = Receiver(self._registry, bucket) if bucket else self._registry
        return self._found

    def _open_port(self) -> DataPort | None:
        loop, first = asyncio.get_running_loop(), self._settings.data_port

        def take(upload_id: str, name: str, body: memoryview) -> bytes:
            if not (name.isdecimal() and len(name) < 10):
                raise BadRequestError("a part's name is its index")
            asyncio.run_coroutine_threadsafe(
                self.put_part(upload_id, int(name), body), loop
            ).result()
            return b""

        ports: Iterable[int] = range(first, first + limits.DATA_PORTS) if first else [0]
        try:
            return DataPort(self._settings.host, ports, take)
        except OSError as error:
            logs.warn("no data port", error=error)
            return None
