"""Sends weights: whole if they are small, else in parts. Retries publish only once."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rollserve.client.payload import Payload
from rollserve.client.retry import RetryBudget
from rollserve.client.transport import Transport
from rollserve.core import limits
from rollserve.core.policies import Published, Push, Upload
from rollserve.errors import NotFoundError, RollserveError, UnavailableError

Progress = Callable[[int, int], None]

_PARTS_IN_FLIGHT = 4
_REPORT_SECONDS = 5.0
_CANCEL_SECONDS = 2.0


def report_when_slow(policy: str) -> Progress:
    reported_at = time.monotonic()

    def report(sent: int, total: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            done = f"{sent // limits.MIB} of {total // limits.MIB} MiB"
            print(f"rollserve: pushing {policy}: {done}", file=sys.stderr, flush=True)

    return report


async def send(
    transport: Transport, push: Push, payload: Payload, progress: Progress, retries: RetryBudget
) -> Published:
    request = push.model_dump(exclude_none=True)
    async for attempt in retries.attempts():
        with attempt:
            if payload.size > limits.PART_BYTES:
                reply = await _upload(transport, request, payload, progress)
            else:
                weights = await asyncio.to_thread(b"".join, payload.parts(limits.PART_BYTES))
                reply = await transport.call("Push", request | {"weights": weights})
                progress(payload.size, payload.size)
    return Published.model_validate(reply)


async def _upload(
    transport: Transport, request: dict[str, Any], payload: Payload, progress: Progress
) -> dict[str, Any]:
    upload = Upload(**await transport.call("BeginUpload", request | {"size": payload.size}))
    target = {"upload_id": upload.upload_id}
    parts, reading = enumerate(payload.parts(upload.part_size)), asyncio.Lock()
    sent = 0

    async def send_parts() -> None:
        nonlocal sent
        while True:
            async with reading:
                part = await asyncio.to_thread(next, parts, None)
            if part is None:
                return
            index, data = part
            await transport.call("PutPart", target | {"index": index, "data": data})
            sent += len(data)
            progress(sent, payload.size)

    senders = [asyncio.create_task(send_parts()) for _ in range(_PARTS_IN_FLIGHT)]
    try:
        await asyncio.gather(*senders)
        return await transport.call("CommitUpload", target)
    except BaseException as error:
        for sender in senders:
            sender.cancel()
        if isinstance(error, NotFoundError):
            raise UnavailableError(f"the service lost the upload: {error}") from error
        with suppress(RollserveError, TimeoutError):
            await asyncio.wait_for(transport.call("CancelUpload", target), _CANCEL_SECONDS)
        raise
