"""Groups on an engine that holds one version's full weights, and changes them in its turn."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollserve import logs
from rollserve.core.jobs import HandBack
from rollserve.core.messages import DesiredState
from rollserve.core.policies import BASE, VersionId
from rollserve.core.results import ErrorInfo
from rollserve.core.status import ReplicaStatus
from rollserve.core.tasks import spawn
from rollserve.core.updates import Failure, UpdatePlan, WeightState
from rollserve.replica.backend import Backend
from rollserve.replica.group_runner import GroupRunner, RunningGroup
from rollserve.replica.mirror import Mirror, OpenReader

_DRAIN_POLL_SECONDS = 0.02
_RETRY_SECONDS = 10.0


class FullWeightRunner(GroupRunner):
    def __init__(
        self, backend: Backend, replica: str, open_reader: OpenReader, on_change: Callable[[], None]
    ) -> None:
        super().__init__(backend, replica)
        self.weight_state: WeightState = WeightState()
        self._mirror = Mirror(open_reader)
        self._on_change = on_change
        self._plan = UpdatePlan()
        self._retry_at = 0.0

    def describe(self, status: ReplicaStatus) -> None:
        super().describe(status)
        version, target = self.weight_state.version, self.weight_state.moving_to
        status.loaded_versions = [] if version == BASE else [str(version)]
        status.updating_to = "the base model" if target == BASE else target and str(target)
        status.error = self.weight_state.failure and self.weight_state.failure.error.message

    def _follow(self, desired: DesiredState) -> None:
        self._plan = plan = desired.plan or UpdatePlan()
        self._review()
        if self.weight_state.failure and time.monotonic() > self._retry_at:
            self._change(failure=None)
        if self.weight_state.moving_to is not None:
            return
        wanted = plan.moves.get(self.replica, plan.newest)
        if not self.weight_state.can_take(wanted):
            return
        # All replicas fetch the newest at once, so a turn takes only the drain and the load.
        self._mirror.prepare(wanted)
        if self.replica in plan.moves:
            self._change(moving_to=wanted)
            spawn(self._move(wanted))

    def _use(self, group: RunningGroup) -> AbstractAsyncContextManager[Any]:
        return nullcontext()

    def _outdated(self, group: RunningGroup) -> HandBack | None:
        terms, state = group.job.terms, self.weight_state
        version = terms.version or BASE
        if group.waiting and (state.closed or version != state.version):
            return HandBack.MOVED
        somewhere_to_go = state.closed or self._plan.newest_is_served
        if terms.yields_to_update and self._plan.newest.supersedes(version) and somewhere_to_go:
            return HandBack.UPDATE
        return None

    def _change(self, **changes: Any) -> None:
        self.weight_state = replace(self.weight_state, **changes)
        self._on_change()

    async def _move(self, version: VersionId) -> None:
        try:
            file = await self._mirror.file(version)
        except Exception as error:
            logs.warn("weights cannot be fetched", **version._asdict(), error=error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._change(
                moving_to=None, failure=Failure(version, ErrorInfo.of(logs.for_caller(error)))
            )
        else:
            await self._replace(version, file)

    async def _replace(self, version: VersionId, file: Path | None) -> None:
        self._change(closed=True)
        self._review()
        while self._groups:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        try:
            with self._timing_load(version):
                await self.backend.replace(file)
        except Exception as error:
            # It stays closed. The engine counts as dead now, so the replica is replaced.
            logs.warn("update failed", **version._asdict(), error=error)
        else:
            self._change(version=version, moving_to=None, closed=False)
