"""The fleet's running rollouts: their ids, the versions they hold, and the aborts they are owed."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from rollserve.core.messages import Claim
from rollserve.core.policies import VersionId
from rollserve.errors import ConflictError, NotFoundError, OverloadedError, TooLargeError

# An ingress's leases outlive its last word by this long, so a dead one holds nothing for good.
LEASE_SECONDS = 10.0


class Leases:
    def __init__(self, clock: Callable[[], float], max_samples: int) -> None:
        self.samples = 0
        self._clock = clock
        self._max_samples = max_samples
        self._peak_samples = 0
        self._leases: dict[str, tuple[str, Claim]] = {}
        self._heard_at: dict[str, float] = {}
        self._aborts: defaultdict[str, set[str]] = defaultdict(set)
        self._opened_at = clock()
        self._last_used: dict[VersionId, float] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._leases

    def grant(self, ingress: str, request_id: str, claim: Claim) -> None:
        """Begins a lease, or adds a version to a running one."""
        self._heard_at[ingress] = self._clock()
        if request_id in self._leases:
            owner, held = self._leases[request_id]
            if owner != ingress:
                raise ConflictError(f"the rollout {request_id!r} is still running")
            claim = replace(claim, versions=held.versions | claim.versions)
        elif claim.samples > self._max_samples:
            raise TooLargeError(
                f"the request has {claim.samples} samples, and this service's max_queued_samples "
                f"is {self._max_samples}"
            )
        elif self.samples + claim.samples > self._max_samples:
            raise OverloadedError(
                f"{self.samples} samples are running or waiting, and this service's "
                f"max_queued_samples is {self._max_samples}"
            )
        self._set(ingress, request_id, claim)

    def end(self, ingress: str, request_id: str) -> None:
        self._set(ingress, request_id, None)
        self._aborts[ingress].discard(request_id)

    def renew(self, ingress: str, claims: Mapping[str, Claim]) -> None:
        """All that an ingress holds. This also restores what a restarted registry never knew."""
        self._heard_at[ingress] = self._clock()
        for request_id in self._leases.keys() - claims.keys():
            self.end(ingress, request_id)
        for request_id, claim in claims.items():
            self._set(ingress, request_id, claim)

    def drop_stale(self) -> None:
        for ingress, heard_at in list(self._heard_at.items()):
            if self._clock() - heard_at > LEASE_SECONDS:
                self.renew(ingress, {})
                del self._heard_at[ingress]
                self._aborts.pop(ingress, None)

    def abort(self, request_id: str) -> None:
        if request_id not in self._leases:
            raise NotFoundError(f"no rollout {request_id!r} is running")
        self._aborts[self._leases[request_id][0]].add(request_id)

    def take_aborts(self, ingress: str) -> set[str]:
        return self._aborts.pop(ingress, set())

    def take_peak_samples(self) -> int:
        """The most samples at once since the last call, so that no short burst is missed."""
        peak, self._peak_samples = self._peak_samples, self.samples
        return peak

    def in_use(self) -> set[VersionId]:
        return {version for _, claim in self._leases.values() for version in claim.versions}

    def needed(self, newest: VersionId) -> set[VersionId]:
        """The versions that some replica must hold."""
        return {
            claim.draws_on
            for _, claim in self._leases.values()
            if claim.draws_on is not None
            and claim.samples
            and not (claim.yields and newest.supersedes(claim.draws_on))
        }

    def touch(self, version: VersionId) -> None:
        self._last_used[version] = self._clock()

    def forget(self, version: VersionId) -> None:
        self._last_used.pop(version, None)

    def idle_seconds(self, version: VersionId) -> float:
        """Zero while a rollout holds the version, or may yet turn out to after a restart."""
        if any(version in claim.versions for _, claim in self._leases.values()):
            return 0.0
        last_used = self._last_used.get(version, self._opened_at + LEASE_SECONDS)
        return max(0.0, self._clock() - last_used)

    def _set(self, ingress: str, request_id: str, claim: Claim | None) -> None:
        if request_id in self._leases:
            owner, held = self._leases[request_id]
            if owner != ingress:
                return
            del self._leases[request_id]
            self.samples -= held.samples
            for version in held.versions:
                self.touch(version)
        if claim is not None:
            self._leases[request_id] = ingress, claim
            self.samples += claim.samples
            self._peak_samples = max(self._peak_samples, self.samples)
