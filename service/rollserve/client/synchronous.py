"""The SDK for ordinary code: the asynchronous one, on an event loop of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Generator, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from rollserve.client.asynchronous import RETRY_SECONDS, AsyncClient
from rollserve.client.push import PushOptions, StartedPush
from rollserve.client.rollout import Groups, PromptLike, RolloutOptions, ScoreOptions
from rollserve.client.upload import Progress
from rollserve.core.holds import PauseMode, Pin, Reservation
from rollserve.core.policies import PolicyInfo, UploadInfo, VersionInfo
from rollserve.core.results import Group, Score
from rollserve.core.status import RolloutInfo, Status
from rollserve.errors import RollserveError

T = TypeVar("T")


class _PushFuture(Future[int | None]):
    """A started push as other threads see it."""

    def __init__(self, started: StartedPush) -> None:
        super().__init__()
        self._started = started
        started.get_loop().call_soon_threadsafe(started.add_done_callback, self._end)

    def result(self, timeout: float | None = None) -> int | None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._started.asked = True
        return error

    def cancel(self) -> bool:
        if not self.done():
            self._started.get_loop().call_soon_threadsafe(self._started.cancel)
        return super().cancel()

    def _end(self, started: StartedPush) -> None:
        with suppress(InvalidStateError):  # It was cancelled here.
            if started.cancelled():
                super().cancel()
            elif error := asyncio.Task.exception(started):
                self.set_exception(error)
            else:
                self.set_result(asyncio.Task.result(started))


class Client:
    """A connection to rollserve. Threads may share one.

    `url` defaults to ROLLSERVE_URL, and grpc:// or grpcs:// picks gRPC. With neither key given,
    they come from ROLLSERVE_API_KEY and ROLLSERVE_ADMIN_KEY, or from a local `rollserve serve`.
    A call that finds the service unreachable or overloaded is retried for `retry_seconds`.
    Unless that is 0, a rollout waits for as long as a full queue keeps moving.
    With `deltas` it keeps a host copy of the last full weights, and sends only what has changed.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        retry_seconds: float = RETRY_SECONDS,
        deltas: bool = True,
    ) -> None:
        self._client = AsyncClient(
            url, api_key=api_key, admin_key=admin_key, retry_seconds=retry_seconds, deltas=deltas
        )
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve_loop, name="rollserve", daemon=True)
        self._thread.start()

    def __getstate__(self) -> dict[str, Any]:
        return self._client.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Client.__init__(self, **state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for started pushes, and cancels the calls that other threads have running."""
        if self._thread.is_alive():
            try:
                self._run(self._client.close())
            finally:
                self._loop.call_soon_threadsafe(self._closing.set)
                self._thread.join()

    def push(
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
        """Publishes a PEFT model's adapter, a folder, or a state dict with its `config`.

        A service with `full_weights` takes a transformers model, its folder or its state dict
        instead, and in the same forms an Eagle3 `draft`. With FSDP2, every rank calls this.

        Returns the new version once it is durable. `progress` is called with the bytes sent and
        their total; without it, a slow upload reports on standard error.
        """
        pushing = self._client.push(
            policy,
            weights,
            config,
            draft=draft,
            metadata=metadata,
            expected_version=expected_version,
            progress=progress,
        )
        return self._run(pushing)

    def start_push(
        self, policy: str, weights: Any, config: Any = None, **options: Unpack[PushOptions]
    ) -> Future[int | None]:
        """`push` that copies the tensors to the host and returns, so that training can go on.

        It first waits for the last one to that policy. With FSDP2, only rank 0 gets the version.
        """
        started = self._run(self._client.start_push(policy, weights, config, **options))
        return _PushFuture(started)

    def pull(self, policy: str, folder: str | os.PathLike[str]) -> VersionInfo:
        """Writes `name@7`, or the newest of `name`, as a folder that PEFT or transformers loads."""
        return self._run(self._client.pull(policy, folder))

    def rollout(self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]) -> Groups:
        """One group for each prompt. A prompt that fails has an `error`; if all do, it raises."""
        return self._run(self._client.rollout(prompts, **options))

    def stream(
        self, prompts: Iterable[PromptLike], **options: Unpack[RolloutOptions]
    ) -> Generator[Group]:
        """Yields groups as they finish. Closing it aborts the rest."""
        groups = self._client.stream(prompts, **options)
        reading = asyncio.Lock()

        async def read() -> Group | None:
            async with reading:
                return await anext(groups, None)

        async def finish() -> None:
            async with reading:
                await groups.aclose()

        try:
            while (group := self._run(read())) is not None:
                yield group
        finally:
            if self._thread.is_alive():
                self._run(finish())

    def score(
        self, sequences: Iterable[PromptLike], **options: Unpack[ScoreOptions]
    ) -> list[Score]:
        """Each token's logprob, for each sequence. One that fails has an `error`."""
        return self._run(self._client.score(sequences, **options))

    def abort(self, request_id: str) -> bool:
        """Ends a rollout, whose caller gets its partial samples. False if none was running."""
        return self._run(self._client.abort(request_id))

    def rollouts(self) -> list[RolloutInfo]:
        """Those that are running or waiting in the whole fleet, oldest first."""
        return self._run(self._client.rollouts())

    def uploads(self) -> list[UploadInfo]:
        """The pushes that have begun and not ended."""
        return self._run(self._client.uploads())

    def policies(self) -> list[PolicyInfo]:
        return self._run(self._client.policies())

    def policy(self, name: str) -> PolicyInfo:
        return self._run(self._client.policy(name))

    def delete_policy(self, name: str) -> None:
        """Running rollouts finish, and a later push goes on with the policy's numbering."""
        self._run(self._client.delete_policy(name))

    def rollback(self, name: str, version: int, *, expected_version: int | None = None) -> int:
        """Publishes an earlier version again, or with 0 the base model. Returns the new version."""
        return self._run(self._client.rollback(name, version, expected_version=expected_version))

    def pause(self, mode: PauseMode = "wait", *, seconds: float = 600) -> None:
        """Holds new rollouts in the whole fleet, until `resume` or for `seconds`.

        Returns once the running ones have finished (`wait`), stand still (`keep`), or have ended
        with what they had (`abort`).
        """
        self._run(self._client.pause(mode, seconds=seconds))

    def resume(self) -> None:
        self._run(self._client.resume())

    def pin(self, policy: str, *, seconds: float = 3600, pin_id: str | None = None) -> Pin:
        """Keeps retention off `name@7`, or off the newest of `name`. Its `pin_id` renews a pin."""
        return self._run(self._client.pin(policy, seconds=seconds, pin_id=pin_id))

    def pins(self) -> list[Pin]:
        return self._run(self._client.pins())

    def unpin(self, pin_id: str) -> bool:
        """False if there was no such pin."""
        return self._run(self._client.unpin(pin_id))

    def reserve(
        self, replicas: int, *, seconds: float = 3600, reservation_id: str | None = None
    ) -> Reservation:
        """Has replicas start ahead of a burst, and stay. It does not wait for them."""
        reserving = self._client.reserve(replicas, seconds=seconds, reservation_id=reservation_id)
        return self._run(reserving)

    def reservations(self) -> list[Reservation]:
        return self._run(self._client.reservations())

    def unreserve(self, reservation_id: str) -> bool:
        """False if there was no such reservation."""
        return self._run(self._client.unreserve(reservation_id))

    def status(self) -> Status:
        return self._run(self._client.status())

    def _serve_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def _run(self, call: Coroutine[Any, Any, T]) -> T:
        if not self._thread.is_alive():
            call.close()
            raise RollserveError("the client is closed, or was made before this process forked")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this ends the call on the service too.
