"""An ingress's line to the registry. Under load, one call carries many rollouts' business."""

import asyncio
import uuid
from collections.abc import Callable
from dataclasses import replace

from rollserve.core.messages import FleetState, IngressReport, Lease, LeaseRequest, Release
from rollserve.core.tasks import Signal, spawn
from rollserve.errors import RollserveError, UnavailableError
from rollserve.registry.registry import Registry

_REPORT_SECONDS = 1.0
# Someone is waiting to hear that the fleet has come to rest.
_PAUSED_REPORT_SECONDS = 0.2
_RETRY_SECONDS = 1.0

Granted = Callable[[Lease | RollserveError], None]


class RegistryClient:
    def __init__(self, registry: Registry, report: Callable[[], IngressReport]) -> None:
        self.news = FleetState()
        self.heard = Signal()
        self._id = uuid.uuid4().hex
        self._registry = registry
        self._report = report
        self._report_due = False
        self._calls: list[tuple[LeaseRequest | Release, Granted | None]] = []
        self._sending: asyncio.Task[None] | None = None

    def ask(self, ask: LeaseRequest, on_answer: Granted) -> None:
        """`on_answer` runs before the next report is made, so no report misses a lease."""
        self._calls.append((ask, on_answer))
        self._send_soon()

    def release(self, request_id: str) -> None:
        self._calls.append((Release(request_id), None))
        self._send_soon()

    async def report_for_good(self) -> None:
        while True:
            self._report_due = True
            self._send_soon()
            await self.heard.wait(
                _PAUSED_REPORT_SECONDS if self.news.pause.mode else _REPORT_SECONDS
            )

    async def next_aborts(self) -> set[str]:
        """Returns about once a second, and at once when there is news."""
        try:
            news = await self._registry.poll_fleet_state(
                self._id, FleetState(pause=self.news.pause)
            )
        except UnavailableError:
            await asyncio.sleep(_RETRY_SECONDS)
            return set()
        self._hear(news)
        return news.aborts

    def _hear(self, news: FleetState) -> None:
        """Replies come by two ways, so an older one can come later."""
        known = self.news
        pause = news.pause if news.pause.supersedes(known.pause) else known.pause
        self.news = replace(news, card=news.card or known.card, pause=pause, aborts=set())
        if self.news != known:
            self.heard.send()

    def _send_soon(self) -> None:
        if self._sending is None or self._sending.done():
            self._sending = spawn(self._send())

    async def _send(self) -> None:
        while self._calls or self._report_due:
            batch, self._calls = self._calls, []
            report, self._report_due = self._report() if self._report_due else None, False
            try:
                news, answers = await self._registry.exchange(
                    self._id, report, [call for call, _ in batch]
                )
            except Exception as error:
                failure = UnavailableError("the registry cannot be reached")
                answers = [error if isinstance(error, RollserveError) else failure] * len(batch)
            else:
                self._hear(news)
            for (_, on_answer), answer in zip(batch, answers, strict=True):
                if on_answer is not None and answer is not None:
                    on_answer(answer)
