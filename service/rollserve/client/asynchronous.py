"""The SDK for asyncio."""

import os
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self, Unpack

from rollserve.client.batch import BatchRun
from rollserve.client.endpoint import Endpoint, find_endpoint
from rollserve.client.pull import pull
from rollserve.client.push import Pusher, PushOptions, StartedPush
from rollserve.client.retry import RetryBudget
from rollserve.client.rollout import (
    Groups,
    PromptLike,
    RolloutOptions,
    ScoreOptions,
    build_batch,
    build_scoring,
    read_score,
)
from rollserve.client.transport import Transport
from rollserve.client.upload import Progress
from rollserve.core.holds import (
    Pause,
    PauseMode,
    PauseRequest,
    Pin,
    PinList,
    PinRequest,
    Reservation,
    ReservationList,
    ReservationRequest,
)
from rollserve.core.policies import (
    PolicyInfo,
    PolicyList,
    Published,
    Rollback,
    UploadInfo,
    UploadList,
    VersionInfo,
    check_identifier,
    check_name,
    check_rollout_name,
)
from rollserve.core.requests import Batch
from rollserve.core.results import Group, RolloutEvent, Score
from rollserve.core.schema import Input, parse
from rollserve.core.status import RolloutInfo, RolloutList, Status
from rollserve.errors import NotFoundError

RETRY_SECONDS = 60.0


def _connect(endpoint: Endpoint) -> Transport:
    # Importing grpc starts threads, which a trainer that forks and uses REST should be spared.
    if endpoint.scheme.startswith("grpc"):
        from rollserve.client.grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from rollserve.client.rest import RestTransport

    return RestTransport(endpoint)


def _checked(kind: type[Input], **fields: Any) -> dict[str, Any]:
    """Also fills in the id under which a retry takes effect only once."""
    return parse(kind, fields).model_dump(exclude_none=True)


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        retry_seconds: float = RETRY_SECONDS,
        deltas: bool = True,
    ) -> None:
        self._endpoint = find_endpoint(url, api_key, admin_key)
        self._transport = _connect(self._endpoint)
        self._retry_seconds = retry_seconds
        self._deltas = deltas
        self._pusher = Pusher(self._transport, self._endpoint, retry_seconds, deltas)
        self._running: dict[BatchRun, str | None] = {}
        """With its request id."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy connects by itself. It has the keys."""
        given = {name: getattr(self._endpoint, name) for name in ("url", "api_key", "admin_key")}
        return given | {"retry_seconds": self._retry_seconds, "deltas": self._deltas}

    def __setstate__(self, state: dict[str, Any]) -> None:
        AsyncClient.__init__(self, **state)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        try:
            await self._pusher.wait()
        finally:
            await self._transport.close()

    async def push(
        self,
        policy: str,
        weights: Any,
        config: Any = None,
        *,
        draft: Any = None,
        metadata: Mapping[str, Any] | None = None,
        expected_version: int | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Tensors are read while they upload, so an optimizer step meanwhile fails the push."""
        fields = {"policy": policy, "metadata": metadata, "expected_version": expected_version}
        return await self._pusher.push(fields, (weights, config, draft), progress)

    async def start_push(
        self, policy: str, weights: Any, config: Any = None, **options: Unpack[PushOptions]
    ) -> StartedPush:
        fields: dict[str, Any] = {"policy": policy, **options}
        draft, progress = fields.pop("draft", None), fields.pop("progress", None)
        return await self._pusher.start(fields, (weights, config, draft), progress)

    async def pull(self, policy: str, folder: str | os.PathLike[str]) -> VersionInfo:
        return await pull(self._call, policy, Path(folder))

    async def rollout(
        self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]
    ) -> Groups:
        return await self._gather(build_batch(prompts, options))

    async def stream(
        self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]
    ) -> AsyncGenerator[Group]:
        async with aclosing(self._events(build_batch(prompts, options))) as events:
            async for event in events:
                if event.group is not None:
                    yield event.group

    async def score(
        self, sequences: Iterable[PromptLike], **options: Unpack[ScoreOptions]
    ) -> list[Score]:
        groups = await self._gather(build_scoring(sequences, options))
        return [read_score(group, groups._versions.get(group.index, 0)) for group in groups]

    async def abort(self, request_id: str) -> bool:
        found = await self._remove("Abort", request_id=check_rollout_name(request_id))
        if found or not (own := [run for run, its in self._running.items() if its == request_id]):
            return found
        # Its request may be on its way, or may have arrived just now.
        for run in own:
            run.abort()
        await self._remove("Abort", request_id=request_id)
        return True

    async def rollouts(self) -> list[RolloutInfo]:
        return RolloutList(**await self._call("ListRollouts")).rollouts

    async def uploads(self) -> list[UploadInfo]:
        return UploadList(**await self._call("ListUploads")).uploads

    async def policies(self) -> list[PolicyInfo]:
        return PolicyList(**await self._call("ListPolicies")).policies

    async def policy(self, name: str) -> PolicyInfo:
        return PolicyInfo(**await self._call("GetPolicy", name=check_name(name)))

    async def delete_policy(self, name: str) -> None:
        # Never retried: a second try could delete what someone pushed after the first.
        await self._transport.call("DeletePolicy", {"name": check_name(name)})

    async def rollback(
        self, name: str, version: int, *, expected_version: int | None = None
    ) -> int:
        request = _checked(Rollback, version=version, expected_version=expected_version)
        return Published(**await self._call("Rollback", name=check_name(name), **request)).version

    async def pause(self, mode: PauseMode = "wait", *, seconds: float = 600) -> None:
        request = _checked(PauseRequest, mode=mode, seconds=seconds)
        while True:
            pause = Pause(**await self._call("PauseFleet", **request))
            if pause.settled or pause.mode is None:
                return

    async def resume(self) -> None:
        await self._call("ResumeFleet")

    async def pin(self, policy: str, *, seconds: float = 3600, pin_id: str | None = None) -> Pin:
        request = _checked(PinRequest, policy=policy, seconds=seconds, pin_id=pin_id)
        return Pin(**await self._call("AddPin", **request))

    async def pins(self) -> list[Pin]:
        return PinList(**await self._call("ListPins")).pins

    async def unpin(self, pin_id: str) -> bool:
        return await self._remove("DeletePin", pin_id=check_identifier(pin_id))

    async def reserve(
        self, replicas: int, *, seconds: float = 3600, reservation_id: str | None = None
    ) -> Reservation:
        request = _checked(
            ReservationRequest, replicas=replicas, seconds=seconds, reservation_id=reservation_id
        )
        return Reservation(**await self._call("AddReservation", **request))

    async def reservations(self) -> list[Reservation]:
        return ReservationList(**await self._call("ListReservations")).reservations

    async def unreserve(self, reservation_id: str) -> bool:
        name = check_identifier(reservation_id)
        return await self._remove("DeleteReservation", reservation_id=name)

    async def status(self) -> Status:
        return Status(**await self._call("GetStatus"))

    async def _gather(self, batch: Batch) -> Groups:
        groups = Groups()
        groups.metadata = {}
        groups._versions = versions = dict[int, int]()
        async with aclosing(self._events(batch, versions)) as events:
            async for event in events:
                if event.group is not None:
                    groups.append(event.group)
                elif event.start is not None:
                    groups.request_id = event.start.request_id
                    groups._newest_only = bool(event.start.newest_only)
                metadata = event.start.metadata if event.start else event.metadata or {}
                groups.metadata |= {int(version): data for version, data in metadata.items()}
        groups.sort(key=lambda group: group.index)
        return groups

    async def _events(
        self, batch: Batch, versions: dict[int, int] | None = None
    ) -> AsyncGenerator[RolloutEvent]:
        run = BatchRun(self._transport, batch, RetryBudget(self._retry_seconds), versions)
        self._running[run] = batch.request_id
        try:
            async with aclosing(run.events()) as events:
                async for event in events:
                    yield event
        finally:
            del self._running[run]

    async def _remove(self, rpc: str, **request: Any) -> bool:
        try:
            await self._call(rpc, **request)
        except NotFoundError:
            return False
        return True

    async def _call(self, rpc: str, **request: Any) -> dict[str, Any]:
        return await RetryBudget(self._retry_seconds).attempts()(self._transport.call, rpc, request)
