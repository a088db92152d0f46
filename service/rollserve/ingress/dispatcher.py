"""Takes a rollout's groups to their end, through lost replicas, pauses and new versions.

- Each group that is added comes out of `next_ended` once.
- A group has a task only from shortly before it is sent, so a large batch costs little to hold or
  to abort. No more are sent while many that have ended are still unread.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from functools import partial

from rollserve import logs
from rollserve.core.caller import Caller
from rollserve.core.jobs import Chunk, ChunkBatch, Flow, HandBack, Terms
from rollserve.core.pacing import breathe
from rollserve.core.policies import BASE
from rollserve.core.requests import RolloutRequest
from rollserve.core.tasks import spawn
from rollserve.errors import ReplicaLostError, RollserveError, UnavailableError
from rollserve.ingress import admission
from rollserve.ingress.image_room import ImageClaim
from rollserve.ingress.ingress import Ingress
from rollserve.ingress.lease import RolloutLease
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.retries import Retries
from rollserve.ingress.routing import Route, find_home
from rollserve.ingress.scheduler import OutdatedError, Ticket

# Long enough for a replica with a dead engine to leave the fleet.
_RETRY_SECONDS = 1.5
# By then the ingress has heard which replicas hold which weights.
_MOVED_SECONDS = 0.2
# A stream of more is a batch, which nobody reads as it comes.
_LIVE_SAMPLES = 4
_UNSENT_GROUPS = 64
_UNREAD_GROUPS = 1_024
_CANCELLED_AT_ONCE = 16


class Dispatcher:
    def __init__(
        self,
        ingress: Ingress,
        request: RolloutRequest,
        caller: Caller,
        lease: RolloutLease,
        received_at: float,
        on_chunk: Callable[[GroupProgress, Chunk], None] | None,
        outlasts_pauses: bool,
        images: ImageClaim,
    ) -> None:
        self.interruption: str | RollserveError | None = None
        self.tokens = 0
        self.waiting_samples = 0
        self._ingress = ingress
        self._request = request
        self._lease = lease
        self._share, self._salt = caller.share, caller.salt(request.cache_salt)
        self._live = on_chunk is not None and request.samples <= _LIVE_SAMPLES
        self._owner = (request.policy or "").partition("@")[0], caller.name
        self._received_at = received_at
        self._on_chunk = on_chunk
        self._waits_out = ("keep", "abort") if outlasts_pauses else ("keep",)
        self._cleared_pause = 0
        self._backlog: deque[GroupProgress] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unsent: set[GroupProgress] = set()
        self._targets: dict[GroupProgress, str | None] = {}
        self._paused_tasks = 0
        self._images = images
        self._ended: asyncio.Queue[GroupProgress] = asyncio.Queue()

    @property
    def generating(self) -> bool:
        return len(self._tasks) > self._paused_tasks or bool(self._backlog and not self._tasks)

    def start(self, groups: list[GroupProgress]) -> None:
        self._cleared_pause = self._ingress.registry.state.pause.number
        for group in groups:
            self.add(group)

    def add(self, group: GroupProgress) -> None:
        if group.error is not None or self.interruption is not None:
            self._end(group)
            return
        self._backlog.append(group)
        self.waiting_samples += group.n
        self._feed()

    async def next_ended(self) -> GroupProgress:
        self._feed()
        return await self._ended.get()

    def interrupt(self, cause: str | RollserveError) -> None:
        if self.interruption is None:
            self.interruption = cause
            if self._tasks or self._backlog:
                spawn(self._stop())

    def _feed(self) -> None:
        if self.interruption is None and self._ended.qsize() < _UNREAD_GROUPS:
            while self._backlog and len(self._unsent) < _UNSENT_GROUPS:
                self._unsent.add(group := self._take_from_backlog())
                self._tasks.add(task := spawn(self._run(group)))
                task.add_done_callback(partial(self._on_done, group))

    def _take_from_backlog(self) -> GroupProgress:
        self.waiting_samples -= self._backlog[0].n
        return self._backlog.popleft()

    async def _stop(self) -> None:
        for count, task in enumerate(list(self._tasks), 1):
            task.cancel()
            if not count % _CANCELLED_AT_ONCE:
                await asyncio.sleep(0)
        while self._backlog:
            self._end(self._take_from_backlog())
            await breathe()

    def _on_done(self, group: GroupProgress, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._unsent.discard(group)
        if not task.cancelled() and (error := task.exception()) is not None:
            group.error = logs.for_caller(error)
            request_id, code = self._lease.id.request_id, group.error.code
            logs.warn("group failed", request_id=request_id, prompt=group.index, code=code)
        self._end(group)
        self._feed()

    def _end(self, group: GroupProgress) -> None:
        group.prompt = group.prompt.without_image_data()
        self._images.release(group)
        if left := group.load.samples:
            self._lease.samples -= left
            if group.error is None and isinstance(self.interruption, RollserveError):
                group.error = self.interruption
            group.abort(str(self.interruption))
        if group.error is None:
            self._ingress.metrics.note_group(self._owner, group)
        group.stop_clock(self._received_at)
        self._ended.put_nowait(group)

    async def _run(self, group: GroupProgress) -> None:
        retries, generates_first, metrics = Retries(), False, self._ingress.metrics
        while (before := group.load).samples:
            await breathe()
            try:
                cause = await self._attempt(group, retries, generates_first)
            except OutdatedError:
                cause = HandBack.UPDATE
            except ReplicaLostError as loss:
                await self._recover(group, retries, loss)
                continue
            if cause is None:
                continue
            switches = self._request.on_update == "switch"
            if cause is HandBack.PAUSE_ABORT or (cause is HandBack.UPDATE and not switches):
                self._lease.samples -= group.load.samples
                group.abort(cause.value)
                return
            metrics.note_continued(cause.value)
            generates_first = cause is HandBack.UPDATE and group.load == before
            # Looking for a newer version takes the store, which a mere move must not wait for.
            if switches and cause not in (HandBack.DRAINED, HandBack.BALANCED):
                await self._lease.follow_policy()

    async def _recover(
        self, group: GroupProgress, retries: Retries, loss: ReplicaLostError
    ) -> None:
        request_id = self._lease.id.request_id
        logs.warn("replica lost", request_id=request_id, prompt=group.index, error=loss)
        retries.note(loss)
        if self._on_chunk is not None and group.must_restart:
            raise UnavailableError(
                "the replica was lost, and a streamed sample with penalties or a grammar "
                "cannot go on exactly; send the request again"
            ) from None
        self._ingress.metrics.note_continued("restart" if group.must_restart else "lost")
        await asyncio.sleep(_RETRY_SECONDS)

    async def _attempt(
        self, group: GroupProgress, retries: Retries, generates_first: bool
    ) -> HandBack | None:
        """Runs what is left of a group on one replica, and tells why that handed it back."""
        ingress, version = self._ingress, self._lease.version
        async with AsyncExitStack() as stack, AsyncExitStack() as until_first_token:
            stack.enter_context(self._lease.using(version))
            if retries.suspect:
                await until_first_token.enter_async_context(ingress.quarantine)
            ticket = self._ticket(group)
            ticket.target = self._targets.pop(group, None)
            with self._waiting(ticket.route.load.samples):
                await stack.enter_async_context(ingress.scheduler.place(ticket))
            ingress.metrics.note_waited(self._owner, time.monotonic() - ticket.queued_at)
            if version != self._lease.version:
                return None  # The rollout has switched meanwhile, so it queues for that version.
            pause = ingress.registry.state.pause
            cause = pause.stops(self._cleared_pause, group.sampling)
            # A replica may hand back for a pause that has not been heard of here.
            stopped_by = pause.number + (cause is None)
            if cause is None:
                salt, yields = self._salt, self._lease.yields
                job = group.next_job(
                    Terms(
                        version,
                        pause.number,
                        yields,
                        generates_first,
                        salt,
                        ticket.flow,
                        self._live,
                    )
                )
                # With vLLM's own sampler, a move would change a seed's tokens.
                if group.sampling.can_continue and group.sampling.seed is None:
                    ticket.job_id = job.id
                self._unsent.discard(group)
                self._feed()
                async with aclosing(ingress.fleet.generate(ticket.replica, job)) as batches:
                    async for batch in batches:
                        await breathe()
                        cause = self._take(batch, group, ticket) or cause
                        if any(chunk.columns for chunk in batch.chunks):
                            retries.note_progress()
                            await until_first_token.aclose()
        if cause is HandBack.PAUSE_ABORT and "abort" in self._waits_out:
            cause = HandBack.PAUSE_KEEP
        if cause is HandBack.DRAINED:
            ingress.scheduler.router.shun(ticket.replica)
        elif cause is HandBack.BALANCED:
            self._targets[group] = ticket.target
        elif cause is HandBack.MOVED:
            await asyncio.sleep(_MOVED_SECONDS)
        elif cause is HandBack.PAUSE_KEEP:
            await self._sit_out(stopped_by)
        elif cause is None and group.load.samples:
            raise ReplicaLostError("the replica's reply was cut short")
        return cause

    def _take(self, batch: ChunkBatch, group: GroupProgress, ticket: Ticket) -> HandBack | None:
        cause, tokens = None, sum(len(chunk.columns) for chunk in batch.chunks)
        if tokens and not self.tokens:
            self._ingress.metrics.note_first_token(time.monotonic() - self._received_at)
        self.tokens += tokens
        group.note_spent(batch.replica, batch.spent)
        if tokens:
            ticket.waiting_since = None
        for chunk in batch.chunks:
            group.add(chunk, ticket.flow.version)
            if isinstance(chunk.ending, HandBack):
                cause = chunk.ending
            elif chunk.ending is not None:
                self._lease.samples -= 1
            elif self._on_chunk is not None and chunk.columns:
                self._on_chunk(group, chunk)
        scheduler = self._ingress.scheduler
        scheduler.update(ticket, batch.replica, group.load, tokens, batch.awaits)
        admission.check_reply_size(group.nbytes, whole=False)
        return cause

    def _ticket(self, group: GroupProgress) -> Ticket:
        request, version, origin = self._request, self._lease.version or BASE, self._lease.origin
        home, is_guess = None, False
        if self._ingress.registry.state.ingresses > 1:
            alone = request.samples == 1
            home, is_guess = find_home(request.prompts[group.index], group.prompt, alone)
        route = Route(group.prompt, (version, self._salt), home, group.load, is_guess)
        flow = Flow(
            origin.priority, origin.caller, *version, self._lease.id.request_id, self._share
        )
        since = time.monotonic() if group.attempts else self._received_at
        return Ticket(flow, route, group.max_tokens, self._lease.yields, waiting_since=since)

    @contextmanager
    def _waiting(self, samples: int) -> Iterator[None]:
        self.waiting_samples += samples
        try:
            yield
        finally:
            self.waiting_samples -= samples

    async def _sit_out(self, number: int) -> None:
        self._paused_tasks += 1
        try:
            await self._ingress.registry.until(
                lambda state: (
                    state.pause.number >= number and state.pause.mode not in self._waits_out
                )
            )
        finally:
            self._paused_tasks -= 1
