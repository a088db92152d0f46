"""The fleet's running rollouts: their ids, the versions they hold, and the aborts they are owed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollserve.core.policies import VersionId
from rollserve.errors import ConflictError, NotFoundError

# A lease outlives its last mention by this long, so a dead ingress holds nothing for good.
LEASE_SECONDS = 20.0


@dataclass
class _Lease:
    ingress: str
    version: VersionId | None
    renewed_at: float
    aborted: bool = False


class Leases:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._leases: dict[str, _Lease] = {}
        self._opened_at = clock()
        self._last_used: dict[VersionId, float] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def begin(self, ingress: str, request_id: str, version: VersionId | None) -> None:
        """An ingress tells its own ids apart, so its word replaces a lease that it left behind."""
        lease = self._leases.get(request_id)
        if lease is not None and lease.ingress != ingress:
            raise ConflictError(f"the rollout {request_id!r} is still running")
        self.end(ingress, request_id)
        self._leases[request_id] = _Lease(ingress, version, self._clock())

    def end(self, ingress: str, request_id: str) -> None:
        lease = self._leases.get(request_id)
        if lease is not None and lease.ingress == ingress:
            del self._leases[request_id]
            if lease.version is not None:
                self.touch(lease.version)

    def renew(self, ingress: str, running: Mapping[str, VersionId | None]) -> None:
        """Also restores the leases that a restarted registry never knew."""
        for request_id, version in running.items():
            lease = self._leases.setdefault(request_id, _Lease(ingress, version, self._clock()))
            if lease.ingress == ingress:
                lease.renewed_at = self._clock()

    def drop_stale(self) -> None:
        for request_id, lease in list(self._leases.items()):
            if self._clock() - lease.renewed_at > LEASE_SECONDS:
                self.end(lease.ingress, request_id)

    def abort(self, request_id: str) -> None:
        if request_id not in self._leases:
            raise NotFoundError(f"no rollout {request_id!r} is running")
        self._leases[request_id].aborted = True

    def take_aborts(self, ingress: str) -> list[str]:
        owed = [
            key for key, held in self._leases.items() if held.aborted and held.ingress == ingress
        ]
        for request_id in owed:
            self._leases[request_id].aborted = False
        return owed

    def touch(self, version: VersionId) -> None:
        self._last_used[version] = self._clock()

    def forget(self, version: VersionId) -> None:
        self._last_used.pop(version, None)

    def idle_seconds(self, version: VersionId) -> float:
        """Zero while a rollout holds the version, or may yet turn out to after a restart."""
        if any(lease.version == version for lease in self._leases.values()):
            return 0.0
        last_used = self._last_used.get(version, self._opened_at + LEASE_SECONDS)
        return max(0.0, self._clock() - last_used)
