"""The SDK for asyncio."""

import os
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self, Unpack

from rollserve.client.batch import BatchRun
from rollserve.client.endpoint import Endpoint, find_endpoint
from rollserve.client.episode import AsyncEpisode, EpisodeOptions, opening_fields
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
from rollserve.core import calls
from rollserve.core.episodes import EpisodeInfo
from rollserve.core.holds import PauseMode, Pin, Reservation
from rollserve.core.policies import PolicyInfo, UploadInfo, VersionInfo
from rollserve.core.requests import Batch
from rollserve.core.results import Group, RolloutEvent, Score
from rollserve.core.schema import parse
from rollserve.core.status import RolloutInfo, Status
from rollserve.errors import NotFoundError

RETRY_SECONDS = 60.0


def _connect(endpoint: Endpoint) -> Transport:
    # Importing grpc starts threads, which a trainer that forks and uses REST should be spared.
    if endpoint.scheme.startswith("grpc"):
        from rollserve.client.grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from rollserve.client.rest import RestTransport

    return RestTransport(endpoint)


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
        self, policy: str, weights: Any, config: Any = None, **options: Unpack[PushOptions]
    ) -> int:
        """Publishes a PEFT model's adapter, a folder, or a state dict with its `config`.

        A service with `full_weights` takes a transformers model, its folder or its state dict
        instead, and in the same forms an Eagle3 `draft`. With FSDP2, every rank calls this.

        Returns the new version once it is durable. Tensors are read while they upload, so an
        optimizer step meanwhile fails the push. `progress` is called with the bytes sent and
        their total; without it, a slow upload reports on standard error. `check_base=False` says
        that the adapter is meant to be served on another base than it was trained on.
        """
        return await self._pusher.push(policy, weights, config, options)

    async def start_push(
        self, policy: str, weights: Any, config: Any = None, **options: Unpack[PushOptions]
    ) -> StartedPush:
        """`push` that copies the tensors to the host and returns, so that training can go on.

        It first waits for the last one to that policy. With FSDP2, only rank 0 gets the version.
        """
        return await self._pusher.start(policy, weights, config, options)

    async def pull(self, policy: str, folder: str | os.PathLike[str]) -> VersionInfo:
        """Writes `name@7`, or the newest of `name`, as a folder that PEFT or transformers loads."""
        return await pull(self._call, policy, Path(folder))

    async def rollout(
        self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]
    ) -> Groups:
        """One group for each prompt. A prompt that fails has an `error`; if all do, it raises."""
        return await self._gather(build_batch(prompts, options))

    async def stream(
        self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]
    ) -> AsyncGenerator[Group]:
        """Yields groups as they finish. Closing it aborts the rest."""
        async with aclosing(self._events(build_batch(prompts, options))) as events:
            async for event in events:
                if event.group is not None:
                    yield event.group

    async def score(
        self, sequences: Iterable[PromptLike], **options: Unpack[ScoreOptions]
    ) -> list[Score]:
        """Each token's logprob, for each sequence. One that fails has an `error`."""
        groups = await self._gather(build_scoring(sequences, options))
        return [read_score(group, groups._versions.get(group.index, 0)) for group in groups]

    def episode(self, **options: Unpack[EpisodeOptions]) -> AsyncEpisode:
        """A URL and a key under which any agent's calls are sampled exactly, and recorded."""
        return AsyncEpisode(self._call, self._endpoint, opening_fields(self, options))

    async def get_episode(self, episode_id: str) -> AsyncEpisode:
        """With its turns so far. Its key cannot be had again."""
        await (found := AsyncEpisode(self._call, self._endpoint, None))._find(episode_id)
        return found

    async def episodes(self, policy: str | None = None) -> list[EpisodeInfo]:
        """The open ones and those that were closed last, oldest first."""
        return (await self._call(calls.ListEpisodes, policy=policy)).episodes

    async def delete_episode(self, episode_id: str) -> bool:
        """False if there was no such episode."""
        return await self._remove(calls.DeleteEpisode, episode_id=episode_id)

    async def abort(self, request_id: str) -> bool:
        """Ends a rollout, whose caller gets its partial samples. False if none was running."""
        found = await self._remove(calls.Abort, request_id=request_id)
        if found or not (own := [run for run, its in self._running.items() if its == request_id]):
            return found
        # Its request may be on its way, or may have arrived just now.
        for run in own:
            run.abort()
        await self._remove(calls.Abort, request_id=request_id)
        return True

    async def rollouts(self) -> list[RolloutInfo]:
        """Those that are running or waiting in the whole fleet, oldest first."""
        return (await self._call(calls.ListRollouts)).rollouts

    async def uploads(self) -> list[UploadInfo]:
        """The pushes that have begun and not ended."""
        return (await self._call(calls.ListUploads)).uploads

    async def policies(self) -> list[PolicyInfo]:
        return (await self._call(calls.ListPolicies)).policies

    async def policy(self, name: str) -> PolicyInfo:
        return await self._call(calls.GetPolicy, name=name)

    async def delete_policy(self, name: str) -> None:
        """Running rollouts finish, and a later push goes on with the policy's numbering."""
        # Never retried: a second try could delete what someone pushed after the first.
        await self._transport.call(parse(calls.DeletePolicy, {"name": name}))

    async def rollback(
        self, name: str, version: int, *, expected_version: int | None = None
    ) -> int:
        """Publishes an earlier version again, or with 0 the base model. Returns the new version."""
        fields = {"name": name, "version": version, "expected_version": expected_version}
        return (await self._call(calls.Rollback, **fields)).version

    async def pause(self, mode: PauseMode = "wait", *, seconds: float = 600) -> None:
        """Holds new rollouts in the whole fleet, until `resume` or for `seconds`.

        Returns once the running ones have finished (`wait`), stand still (`keep`), or have ended
        with what they had (`abort`).
        """
        while True:
            pause = await self._call(calls.PauseFleet, mode=mode, seconds=seconds)
            if pause.settled or pause.mode is None:
                return

    async def resume(self) -> None:
        await self._call(calls.ResumeFleet)

    async def pin(self, policy: str, *, seconds: float = 3600, pin_id: str | None = None) -> Pin:
        """Keeps retention off `name@7`, or off the newest of `name`. Its `pin_id` renews a pin."""
        return await self._call(calls.AddPin, policy=policy, seconds=seconds, pin_id=pin_id)

    async def pins(self) -> list[Pin]:
        return (await self._call(calls.ListPins)).pins

    async def unpin(self, pin_id: str) -> bool:
        """False if there was no such pin."""
        return await self._remove(calls.DeletePin, pin_id=pin_id)

    async def reserve(
        self, replicas: int, *, seconds: float = 3600, reservation_id: str | None = None
    ) -> Reservation:
        """Has replicas start ahead of a burst, and stay. It does not wait for them."""
        fields = {"replicas": replicas, "seconds": seconds, "reservation_id": reservation_id}
        return await self._call(calls.AddReservation, **fields)

    async def reservations(self) -> list[Reservation]:
        return (await self._call(calls.ListReservations)).reservations

    async def unreserve(self, reservation_id: str) -> bool:
        """False if there was no such reservation."""
        return await self._remove(calls.DeleteReservation, reservation_id=reservation_id)

    async def status(self) -> Status:
        return await self._call(calls.GetStatus)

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

    async def _remove(self, kind: type[calls.Call[Any]], /, **fields: Any) -> bool:
        try:
            await self._call(kind, **fields)
        except NotFoundError:
            return False
        return True

    async def _call(self, kind: type[calls.Call[calls.R]], /, **fields: Any) -> calls.R:
        call = parse(kind, fields)  # That fills in the id under which retries take effect once.
        return await RetryBudget(self._retry_seconds).attempts()(self._transport.call, call)
