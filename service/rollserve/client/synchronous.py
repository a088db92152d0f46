"""The SDK for ordinary code: the asynchronous one, on an event loop of its own."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from rollserve.client.asynchronous import RETRY_SECONDS, AsyncClient
from rollserve.client.episode import Episode, EpisodeOptions, opening_fields
from rollserve.client.push import PushOptions, StartedPush
from rollserve.client.rollout import PromptLike, RolloutOptions
from rollserve.core.results import Group
from rollserve.errors import RollserveError

P = ParamSpec("P")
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


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(self: "Client", /, *given: P.args, **named: P.kwargs) -> T:
        return self._run(method(self._client, *given, **named))

    return call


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

    push = _blocking(AsyncClient.push)
    pull = _blocking(AsyncClient.pull)
    rollout = _blocking(AsyncClient.rollout)
    score = _blocking(AsyncClient.score)
    episodes = _blocking(AsyncClient.episodes)
    delete_episode = _blocking(AsyncClient.delete_episode)
    abort = _blocking(AsyncClient.abort)
    rollouts = _blocking(AsyncClient.rollouts)
    uploads = _blocking(AsyncClient.uploads)
    policies = _blocking(AsyncClient.policies)
    policy = _blocking(AsyncClient.policy)
    delete_policy = _blocking(AsyncClient.delete_policy)
    rollback = _blocking(AsyncClient.rollback)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)
    pin = _blocking(AsyncClient.pin)
    pins = _blocking(AsyncClient.pins)
    unpin = _blocking(AsyncClient.unpin)
    reserve = _blocking(AsyncClient.reserve)
    reservations = _blocking(AsyncClient.reservations)
    unreserve = _blocking(AsyncClient.unreserve)
    status = _blocking(AsyncClient.status)

    def start_push(
        self, policy: str, weights: Any, config: Any = None, **options: Unpack[PushOptions]
    ) -> Future[int | None]:
        """As in `AsyncClient`, with a future that any thread may wait for."""
        return _PushFuture(self._run(self._client.start_push(policy, weights, config, **options)))

    def episode(self, **options: Unpack[EpisodeOptions]) -> Episode:
        """A URL and a key under which any agent's calls are sampled exactly, and recorded."""
        made = Episode(self._client._call, self._client._endpoint, self._run)
        self._run(made._open(opening_fields(self, options)))
        return made

    def get_episode(self, episode_id: str) -> Episode:
        """With its turns so far. Its key cannot be had again."""
        found = Episode(self._client._call, self._client._endpoint, self._run)
        self._run(found._find(episode_id))
        return found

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
