"""The fleet's running rollouts: their ids, the versions they hold, and the aborts they are owed.

All that is asked often is kept counted, so a call costs as much as the leases that it changes.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rollserve.core import limits
from rollserve.core.messages import Claim, LeaseId, as_given
from rollserve.core.policies import VersionId
from rollserve.core.sharing import count, has_room
from rollserve.core.status import RolloutInfo, RolloutList
from rollserve.errors import (
    ConflictError,
    NotFoundError,
    OverloadedError,
    QueueDrainingError,
    TooLargeError,
)

# An ingress's leases outlive its last word by this long, so a dead one holds nothing for good.
LEASE_SECONDS = 10.0
_DRAINING_SECONDS = 15.0


@dataclass
class _Holder:
    """An ingress."""

    heard_at: float = 0.0
    in_step: bool = False
    """It has made a complete report."""
    leases: set[LeaseId] = field(default_factory=set)
    aborts: set[str] = field(default_factory=set)


class Leases:
    def __init__(self, clock: Callable[[], float], max_samples: int) -> None:
        self.samples = 0
        self._clock = clock
        self._max_samples = max_samples
        self._peak_samples = 0
        self._leases: dict[str, dict[int, tuple[str, Claim]]] = {}
        """By request id and part, the ingress and its claim."""
        self._holders: defaultdict[str, _Holder] = defaultdict(_Holder)
        self._open: Counter[str] = Counter()
        """Samples, by caller."""
        self._users: Counter[VersionId] = Counter()
        self._needs: Counter[tuple[VersionId, bool, int]] = Counter()
        self._opened_at = clock()
        self._moved_at = -_DRAINING_SECONDS
        self._last_used: dict[VersionId, float] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def named(self, request_id: str, anyones: bool) -> list[str]:
        """The rollout with this id. With `anyones`, failing that, those of other keys."""
        if request_id in self._leases:
            return [request_id]
        if not anyones:
            return []
        return [each for each in self._leases if as_given(each) == as_given(request_id)]

    def grant(self, ingress: str, lease: LeaseId, claim: Claim) -> None:
        """Begins a lease, or adds a version to a running one."""
        self._holders[ingress].heard_at = self._clock()
        if (found := self._find(lease)) is not None:
            owner, held = found
            if owner != ingress:
                raise ConflictError(f"the rollout {as_given(lease.request_id)!r} is still running")
            claim = claim._replace(versions=held.versions | claim.versions)
        else:
            self._check_room(claim)
        self._set(ingress, lease, claim)

    def end(self, ingress: str, lease: LeaseId) -> None:
        self._set(ingress, lease, None)

    def renew(self, ingress: str, claims: Mapping[LeaseId, Claim], complete: bool) -> None:
        """A complete report also restores what a restarted registry never knew."""
        holder = self._holders[ingress]
        holder.heard_at = self._clock()
        if complete:
            holder.in_step = True
            for lease in holder.leases - claims.keys():
                self.end(ingress, lease)
        for lease, claim in claims.items():
            self._set(ingress, lease, claim)

    def in_step(self, ingress: str) -> bool:
        return self._holders[ingress].in_step

    def drop_stale(self) -> None:
        for ingress, holder in list(self._holders.items()):
            if self._clock() - holder.heard_at > LEASE_SECONDS:
                # A caller asks again for these versions, but only once it reads on.
                for lease in holder.leases:
                    for version in self._leases[lease.request_id][lease.part][1].versions:
                        self.touch(version, limits.READER_PAUSE_SECONDS)
                self.renew(ingress, {}, complete=True)
                del self._holders[ingress]

    def abort(self, request_id: str, anyones: bool = False) -> None:
        if not (found := self.named(request_id, anyones)):
            raise NotFoundError(f"no rollout {as_given(request_id)!r} is running")
        if len(found) > 1:
            raise ConflictError(f"{len(found)} keys use that id, so name one, as in {min(found)!r}")
        for ingress, _ in self._leases[found[0]].values():
            self._holders[ingress].aborts.add(found[0])

    def take_aborts(self, ingress: str) -> set[str]:
        holder = self._holders[ingress]
        aborts, holder.aborts = holder.aborts, set()
        return aborts

    def note_progress(self) -> None:
        """The queue is draining."""
        self._moved_at = self._clock()

    def take_peak_samples(self) -> int:
        """The most samples at once since the last call, so that no short burst is missed."""
        peak, self._peak_samples = self._peak_samples, self.samples
        return peak

    def needed(self, newest: VersionId) -> Counter[VersionId]:
        """The open samples of each version in use, less those that would give way to `newest`."""
        found = Counter[VersionId]()
        for (version, yields, _), samples in self._needs.items():
            found[version] += 0 if yields and newest.supersedes(version) else samples
        return found

    def is_most_urgent(self, version: VersionId) -> bool:
        """Whether a rollout on it has a lower priority number than all on other versions."""
        own = [priority for needs, _, priority in self._needs if needs == version]
        return bool(own) and all(
            min(own) < priority for needs, _, priority in self._needs if needs != version
        )

    def touch(self, version: VersionId, hold_seconds: float = 0) -> None:
        until = self._clock() + hold_seconds
        self._last_used[version] = max(until, self._last_used.get(version, until))

    def used_within(self, seconds: float) -> set[VersionId]:
        """Also forgets those that were last used before that."""
        since = self._clock() - seconds
        self._last_used = {each: at for each, at in self._last_used.items() if at > since}
        return {*self._users, *self._last_used}

    def longest_hold(self) -> float:
        """The seconds until the last version is no longer held for a later turn."""
        return max([now := self._clock(), *self._last_used.values()]) - now

    def is_in_use(self, version: VersionId) -> bool:
        """By a running rollout. After a restart, any version may yet turn out to be."""
        return version in self._users or self._clock() < self._opened_at + LEASE_SECONDS

    def idle_seconds(self, version: VersionId) -> float:
        """Zero while a rollout holds the version, or may yet turn out to after a restart."""
        if version in self._users:
            return 0.0
        last_used = self._last_used.get(version, self._opened_at + LEASE_SECONDS)
        return max(0.0, self._clock() - last_used)

    def listing(self) -> RolloutList:
        oldest = heapq.nsmallest(
            limits.LISTED_ROLLOUTS,
            self._leases.items(),
            key=lambda item: next(iter(item[1].values()))[1].origin.started_at,
        )
        listed = []
        for request_id, parts in oldest:
            claims = [claim for _, claim in parts.values()]
            listed.append(
                RolloutInfo(
                    request_id=request_id,
                    **claims[0].origin._asdict(),
                    versions=sorted({each.version for claim in claims for each in claim.versions}),
                    open_samples=sum(claim.samples for claim in claims),
                )
            )
        return RolloutList(rollouts=listed)

    def _check_room(self, claim: Claim) -> None:
        caller, own_most = claim.origin.caller, claim.origin.max_open_samples
        own, most, name = self._open[caller], self._max_samples, "service's max_queued_samples"
        if own_most is not None and own + claim.samples > own_most:
            used, most, name = own, own_most, "key's max_open_samples"
        elif has_room(self._open, caller, claim.samples, most):
            return
        else:
            used = self.samples
        if claim.samples > most:
            raise TooLargeError(
                f"the request has {claim.samples} samples, and this {name} is {most}"
            )
        draining = self._clock() - self._moved_at < _DRAINING_SECONDS
        raise (QueueDrainingError if draining else OverloadedError)(
            f"{used} samples are running or waiting, and this {name} is {most}"
        )

    def _find(self, lease: LeaseId) -> tuple[str, Claim] | None:
        return self._leases.get(lease.request_id, {}).get(lease.part)

    def _set(self, ingress: str, lease: LeaseId, claim: Claim | None) -> None:
        found, holder = self._find(lease), self._holders[ingress]
        if found is not None:
            if found[0] != ingress:
                return
            self._count(found[1], -1)
            if claim is None or claim.samples < found[1].samples:
                self.note_progress()
        if claim is not None:
            self._leases.setdefault(lease.request_id, {})[lease.part] = ingress, claim
            holder.leases.add(lease)
            self._count(claim, 1)
            self._peak_samples = max(self._peak_samples, self.samples)
        elif found is not None:
            holder.leases.remove(lease)
            del self._leases[lease.request_id][lease.part]
            if not self._leases[lease.request_id]:
                del self._leases[lease.request_id]
                holder.aborts.discard(lease.request_id)

    def _count(self, claim: Claim, sign: int) -> None:
        self.samples += sign * claim.samples
        count(self._open, claim.origin.caller, sign * claim.samples)
        for version in claim.versions:
            count(self._users, version, sign)
            self.touch(version, claim.origin.hold_seconds)
        if claim.needs is not None and claim.samples:
            count(
                self._needs,
                (claim.needs, claim.yields, claim.origin.priority),
                sign * claim.samples,
            )
