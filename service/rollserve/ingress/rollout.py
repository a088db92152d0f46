"""Takes a rollout's groups to their end, through lost replicas, pauses and new versions."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Protocol

from rollserve import logs
from rollserve.core.jobs import Chunk, GroupJob, ParseJob, Terms
from rollserve.core.messages import Claim, Lease, LeaseRequest
from rollserve.core.policies import BASE, VersionId
from rollserve.core.requests import RolloutRequest
from rollserve.core.tasks import spawn
from rollserve.errors import NotFoundError, ReplicaLostError, RollserveError, UnavailableError
from rollserve.ingress.metrics import RolloutMetrics
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.registry_client import RegistryClient
from rollserve.ingress.retries import Retries
from rollserve.ingress.routing import Placement, Route
from rollserve.ingress.version_queues import OutdatedError, VersionQueues

# Long enough for a replica with a dead engine to leave the fleet.
_RETRY_SECONDS = 1.5
_GLANCE_SECONDS = 1.0
# By then the ingress has heard which replicas hold which weights.
_NEWS_SECONDS = 0.2


class Fleet(Protocol):
    def replicas(self) -> Sequence[str]:
        """Those that take groups now."""

    def generate(self, replica: str, job: GroupJob) -> AsyncGenerator[list[Chunk]]:
        """Raises ReplicaLostError if the replica dies."""

    async def parse(self, job: ParseJob) -> list[dict[str, Any]]:
        """On any replica, since the parsers are vLLM's."""


@dataclass(frozen=True)
class Shared:
    """What all of an ingress's rollouts use."""

    registry_client: RegistryClient
    fleet: Fleet
    lanes: VersionQueues
    meters: RolloutMetrics
    quarantine: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(frozen=True, slots=True)
class Delta:
    """Tokens of a sample that is still running, for callers that want them early."""

    progress: GroupProgress
    chunk: Chunk


class Rollout:
    def __init__(
        self, request_id: str, request: RolloutRequest, shared: Shared, live: bool
    ) -> None:
        self.id = request_id
        self.started_at = time.monotonic()
        self.grant: Lease | None = None
        self.held = False
        """A pause keeps it from starting."""
        self.cleared_pause = 0
        self.tokens = 0
        self.interruption: str | RollserveError | None = None
        """An abort's cause, or the error for the groups that are left."""
        self.tasks: dict[asyncio.Task[None], GroupProgress] = {}
        self.events: asyncio.Queue[asyncio.Task[None] | Delta | Lease] = asyncio.Queue()
        self._request = request
        self._shared = shared
        self._live = live
        self._launched = False
        self._versions: dict[int, VersionId] = {}
        self._parked = 0
        self._renewal: asyncio.Future[RollserveError | None] | None = None
        self._yields_to_update = request.on_update != "finish" and request.policy is not None

    @property
    def drawing(self) -> bool:
        if not self._launched:
            return not self.held
        return sum(not task.done() for task in self.tasks) > self._parked

    def claim(self) -> Claim:
        granted = self.grant.version if self.grant else None
        versions = frozenset(filter(None, [granted, *self._versions.values()]))
        draws_on = None if self.held else granted or BASE
        return Claim(versions, self._open_samples(), draws_on, self._yields_to_update)

    async def ask(self) -> None:
        """Finds what the policy stands for now. Groups that ask at once share the answer."""
        if self._renewal is None or self._renewal.done():
            self._renewal = renewal = asyncio.get_running_loop().create_future()

            def on_answer(answer: Lease | RollserveError) -> None:
                if isinstance(answer, Lease):
                    if self._launched and answer != self.grant:
                        self.events.put_nowait(answer)
                    self.grant = answer
                renewal.set_result(None if isinstance(answer, Lease) else answer)

            ask = LeaseRequest(
                self.id, self._request.policy, self._open_samples(), self._yields_to_update
            )
            self._shared.registry_client.ask(ask, on_answer)
        if failure := await asyncio.shield(self._renewal):
            raise failure

    def launch(self, groups: list[GroupProgress]) -> None:
        self._launched, self.cleared_pause = True, self._shared.registry_client.news.pause.number
        for progress in groups:
            task = spawn(self._draw(progress))
            task.add_done_callback(self.events.put_nowait)
            self.tasks[task] = progress
            if self.interruption is not None:
                task.cancel()

    def interrupt(self, interruption: str | RollserveError) -> None:
        if self.interruption is None:
            self.interruption = interruption
            for task in self.tasks:
                task.cancel()

    def _open_samples(self) -> int:
        if not self._launched:
            return self._request.samples
        return sum(progress.load.samples for progress in self.tasks.values())

    async def _draw(self, progress: GroupProgress) -> None:
        losses, draws_first = Retries(), False
        while not progress.finished:
            before = progress.load
            try:
                resumable = await self._attempt(progress, losses, draws_first)
            except OutdatedError:
                resumable = "update" if self._request.on_update == "switch" else None
                if resumable is None:
                    progress.abort("update")
            except ReplicaLostError as loss:
                logs.warn("replica lost", request_id=self.id, prompt=progress.index, error=loss)
                losses.note(loss)
                if self._live and progress.must_restart:
                    raise UnavailableError(
                        "the replica was lost, and a streamed sample with penalties or a grammar "
                        "cannot go on exactly; send the request again"
                    ) from None
                self._shared.meters.note_continued("restart" if progress.must_restart else "lost")
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            finally:
                self._versions.pop(progress.index, None)
            if resumable is not None:
                self._shared.meters.note_continued(resumable)
                draws_first = resumable == "update" and progress.load == before
                await self._follow_policy()

    async def _attempt(
        self, progress: GroupProgress, losses: Retries, draws_first: bool
    ) -> str | None:
        """Runs what is left of a group on one replica. Returns why it must go on, if it must."""
        shared, card = self._shared, self._shared.registry_client.news.card
        assert card is not None
        async with AsyncExitStack() as until_first_token:
            if losses.suspect:
                await until_first_token.enter_async_context(shared.quarantine)
            version, full_at = self.grant.version if self.grant else None, 2 * card.max_sequences
            route = self._route(progress)
            async with shared.lanes.place(route, full_at, version, self._yields_to_update) as place:
                pause = shared.registry_client.news.pause
                stop: str | None = pause.stops(self.cleared_pause, progress.sampling)
                # A replica may hand back for a pause that has not been heard of here.
                stopped_by = pause.number + (stop is None)
                if stop is None:
                    job = progress.next_job(self._terms(progress, pause.number, draws_first))
                    async with aclosing(shared.fleet.generate(place.replica, job)) as replies:
                        async for chunks in replies:
                            stop = self._take(chunks, job, progress, place) or stop
                            if any(chunk.token_ids for chunk in chunks):
                                losses.note_progress()
                                await until_first_token.aclose()
        if stop == "paused":
            progress.abort(stop)
        elif stop == "drained":
            shared.lanes.shun(place.replica)
        elif stop == "moved":
            await asyncio.sleep(_NEWS_SECONDS)
        elif stop == "kept":
            await self._sit_out(stopped_by)
        elif stop is None and not progress.finished:
            raise ReplicaLostError("the replica's reply was cut short")
        return None if progress.finished else stop

    def _take(
        self, chunks: list[Chunk], job: GroupJob, progress: GroupProgress, place: Placement
    ) -> str | None:
        resumable = None
        going_on = {"kept", "drained", "moved", *["update"] * (self._request.on_update == "switch")}
        for chunk in chunks:
            if chunk.finish_reason == "abort" and chunk.stop_reason in going_on:
                resumable = str(chunk.stop_reason)
                continue
            if chunk.token_ids and not self.tokens:
                self._shared.meters.note_first_token(time.monotonic() - self.started_at)
            self.tokens += len(chunk.token_ids)
            progress.add(chunk, job.terms.version.version if job.terms.version else 0)
            if self._live:
                self.events.put_nowait(Delta(progress, chunk))
        place.set_load(progress.load)
        return resumable

    async def _sit_out(self, pause: int) -> None:
        registry_client = self._shared.registry_client
        self._parked += 1
        try:
            while (
                registry_client.news.pause.number < pause
                or registry_client.news.pause.mode == "keep"
            ):
                await registry_client.heard.wait(_GLANCE_SECONDS)
        finally:
            self._parked -= 1

    async def _follow_policy(self) -> None:
        while self._request.on_update == "switch" and self._yields_to_update:
            with suppress(UnavailableError):
                try:
                    await self.ask()
                except NotFoundError:  # It was deleted, so there is nothing to switch to.
                    self._yields_to_update = False
                return
            await asyncio.sleep(_RETRY_SECONDS)

    def _terms(self, progress: GroupProgress, pause: int, draws_first: bool) -> Terms:
        version = self.grant.version if self.grant else None
        if version is not None:
            self._versions[progress.index] = version
        return Terms(version, pause, self._yields_to_update, draws_first, self._request.cache_salt)

    def _route(self, progress: GroupProgress) -> Route:
        prompt, load = self._request.prompts[progress.index], progress.load
        cache = self.grant and self.grant.version, self._request.cache_salt
        if self._shared.registry_client.news.ingresses < 2:
            return Route(progress.prompt, cache, None, load)
        if prompt.session is not None or self._request.samples > 1:
            return Route(progress.prompt, cache, prompt.session, load)
        # The rest of its group, and its later turns, may come by themselves to other ingresses.
        if prompt.messages is not None:
            opening = takewhile(lambda message: message["role"] != "assistant", prompt.messages)
            return Route(
                progress.prompt, cache, str([each.get("content") for each in opening]), load
            )
        return Route(
            progress.prompt, cache, str(hash(tuple(progress.prompt))), load, home_is_guess=True
        )
