"""One try at sending weights in parts, side by side, and as patches where those will do."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from rollserve.client.endpoint import Endpoint
from rollserve.client.payload import Payload
from rollserve.client.transport import Transport
from rollserve.core import calls, limits
from rollserve.core.data_port import Access, NoAnswerError
from rollserve.core.policies import NewVersion, Published, Upload
from rollserve.core.schema import parse
from rollserve.errors import ConflictError, NotFoundError, RollserveError, UnavailableError
from rollserve.weights import parts
from rollserve.weights.tensors import LENGTH_BYTES

Progress = Callable[[int, int], None]

_PARTS_IN_FLIGHT = 16
_CANCEL_SECONDS = 2.0


class Part(NamedTuple):
    digest: bytes
    data: memoryview


Baseline = dict[int, Part]
"""The parts last read. If that push broke off, their joint digest is no version's."""


class Uploader:
    def __init__(self, transport: Transport, endpoint: Endpoint) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._unreachable: set[tuple[str, int]] = set()

    async def send(
        self, push: NewVersion, payload: Payload, baseline: Baseline | None, progress: Progress
    ) -> Published:
        request = dict(push) | {
            "size": payload.size,
            "header": payload.header[LENGTH_BYTES:].decode(),
        }
        count, base = limits.part_count(payload.size), {}
        if baseline and baseline.keys() == set(range(count)):
            base["base"] = parts.joint_digest(baseline[index].digest for index in range(count))
        elif baseline:
            baseline.clear()
        upload = await self._transport.call(parse(calls.BeginUpload, request | base))
        try:
            await self._send_parts(upload, payload, baseline, progress)
            await asyncio.to_thread(payload.check_unchanged)
            return await self._transport.call(calls.CommitUpload(upload_id=upload.upload_id))
        except BaseException as error:
            if isinstance(error, NotFoundError):
                raise UnavailableError(f"the service lost the upload: {error}") from error
            with suppress(RollserveError, TimeoutError):
                cancelling = self._transport.call(calls.CancelUpload(upload_id=upload.upload_id))
                await asyncio.wait_for(cancelling, _CANCEL_SECONDS)
            if not (isinstance(error, ConflictError) and upload.turn is not None and baseline):
                raise
            baseline.clear()  # Another version came between, or the last one is damaged.
        return await self.send(push, payload, baseline, progress)

    async def _send_parts(
        self, upload: Upload, payload: Payload, baseline: Baseline | None, progress: Progress
    ) -> None:
        indices, sent = iter(range(limits.part_count(payload.size))), 0
        threads, run = (
            ThreadPoolExecutor(_PARTS_IN_FLIGHT),
            asyncio.get_running_loop().run_in_executor,
        )
        port = await asyncio.to_thread(self._find_port, upload)

        async def put(index: int, frame: list[Any]) -> None:
            nonlocal port
            if port is not None:
                with suppress(NoAnswerError):
                    await run(threads, port.call, str(index), *frame)
                    return
                port = None
            part = calls.PutPart(upload_id=upload.upload_id, index=index, data=b"".join(frame))
            await self._transport.call(part)

        async def send() -> None:
            nonlocal sent
            for index in indices:
                patches = baseline and upload.turn not in (None, index % parts.CHAIN)
                old = baseline[index] if baseline and patches else None
                part, frame = await run(threads, _frame, payload, index, old)
                if baseline is not None:
                    baseline[index] = part
                await put(index, frame)
                progress(sent := sent + len(part.data), payload.size)

        senders = [asyncio.create_task(send()) for _ in range(_PARTS_IN_FLIGHT)]
        try:
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()
            threads.shutdown(wait=False)

    def _find_port(self, upload: Upload) -> Access | None:
        """It has no TLS, so it is not for a caller who asked for that."""
        if not (upload.data_port and upload.data_token) or self._endpoint.scheme.endswith("s"):
            return None
        host = upload.data_host or self._endpoint.address.rpartition(":")[0].strip("[]")
        if (host, upload.data_port) in self._unreachable:
            return None
        access = Access(host, upload.data_port, upload.upload_id, upload.data_token)
        try:
            access.greet()
        except NoAnswerError:
            self._unreachable.add((host, upload.data_port))
            return None
        return access


def _frame(payload: Payload, index: int, old: Part | None) -> tuple[Part, list[Any]]:
    data = payload.read(index * limits.PART_BYTES, limits.PART_BYTES)
    part = Part(parts.digest(data), data)
    if old is None or (changes := parts.diff(old.data, data)) is None:
        return part, [part.digest, data]
    return part, [part.digest, parts.seal(index, old.digest, part.digest, changes), changes]
