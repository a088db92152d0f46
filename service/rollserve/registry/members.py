"""The replicas and ingresses that have reported lately."""

from collections.abc import Callable, Iterable

from rollserve.core.data_port import Access
from rollserve.core.jobs import PauseNotice
from rollserve.core.messages import IngressReport
from rollserve.core.policies import VersionId, split_reference
from rollserve.core.status import ReplicaStatus
from rollserve.core.updates import WeightState

_REPORT_LIFE_SECONDS = 10.0
# By then, all who live have reported to a registry that has just started.
_ROLL_CALL_SECONDS = 3.0


class Members:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.replicas: dict[str, ReplicaStatus] = {}
        self.states: dict[str, WeightState] = {}
        self.ingresses: dict[str, IngressReport] = {}
        self._ports: dict[str, Access] = {}
        self._clock = clock
        self._opened_at = clock()
        self._heard_at: dict[str, float] = {}

    @property
    def complete(self) -> bool:
        return self._clock() - self._opened_at > _ROLL_CALL_SECONDS

    def note_replica(
        self, report: ReplicaStatus, state: WeightState | None, port: Access | None
    ) -> None:
        if port is not None:
            self._ports[report.id] = port
        if state is not None:
            self.states[report.id] = state
        self.replicas[report.id], self._heard_at[report.id] = report, self._clock()

    def note_ingress(self, ingress: str, report: IngressReport) -> None:
        self.ingresses[ingress], self._heard_at[ingress] = report, self._clock()

    def remove(self, member: str) -> None:
        for known in (self.replicas, self.states, self.ingresses, self._ports, self._heard_at):
            known.pop(member, None)

    def drop_stale(self) -> None:
        for member, heard_at in list(self._heard_at.items()):
            if self._clock() - heard_at > _REPORT_LIFE_SECONDS:
                self.remove(member)

    def parent(self, replica: str) -> Access | None:
        """Those that cannot reach the store form a binary tree under the registry.

        A parent's id sorts first, so there is no cycle even among answers of different times.
        """
        earlier = sorted(each for each in self._ports if each < replica)
        return self._ports[earlier[len(earlier) // 2 - 1]] if len(earlier) > 1 else None

    def settled(self, pause: PauseNotice) -> bool:
        reports = self.ingresses.values()
        return self.complete and all(
            each.pause == pause and not each.generating for each in reports
        )

    def statuses(self, newest: Iterable[VersionId]) -> list[ReplicaStatus]:
        latest = dict(newest)
        return [
            report.model_copy(update={"version_lag": _lag(report, latest)})
            for _, report in sorted(self.replicas.items())
        ]


def _lag(report: ReplicaStatus, newest: dict[str, int]) -> int:
    loaded = dict(
        sorted((name, number or 0) for name, number in map(split_reference, report.loaded_versions))
    )
    return max([0, *(newest.get(name, 0) - number for name, number in loaded.items())])
