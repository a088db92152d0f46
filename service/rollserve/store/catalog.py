"""Publishes, resolves and expires versions. The store, not this cache of it, has the last word."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakValueDictionary

from rollserve import logs
from rollserve.core.policies import NewVersion, PolicyInfo, VersionId, VersionInfo
from rollserve.core.tasks import SharedCalls
from rollserve.errors import (
    ConflictError,
    CorruptError,
    ExpiredError,
    NotFoundError,
    RollserveError,
    UnavailableError,
)
from rollserve.store.layout import Manifest, Store, Weights
from rollserve.store.weights import upload_folder

# Longer than any push takes, in this cluster or another.
_ORPHAN_SECONDS = 24 * 3600
_OWN_OBJECT = re.compile(
    r"weights/[0-9a-f]{32}\.(safetensors|json)|drafts/[0-9a-f]{32}|parts/[0-9a-f]{32}/[0-9]+"
)


@dataclass
class _History:
    """One policy's manifests, indexed so that no request has to walk them."""

    manifests: list[Manifest] = field(default_factory=list)
    usable: dict[int, Manifest] = field(default_factory=dict)
    """Those since the last tombstone that still have weights, oldest first."""
    by_idempotency_key: dict[str | None, Manifest] = field(default_factory=dict)

    @property
    def newest(self) -> Manifest | None:
        return self.manifests[-1] if self.manifests and self.manifests[-1].weights else None


def describe_version(manifest: Manifest) -> VersionInfo:
    assert manifest.weights is not None
    sent = [manifest.weights.size, *manifest.weights.uploads.values()][-1]
    sent *= manifest.rollback_of is None
    shown = {"digest": manifest.weights.shown_digest, "size": manifest.weights.size}
    return VersionInfo(**dict(manifest) | shown, sent_bytes=sent)


class Catalog:
    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self.catch_up = SharedCalls(self._catch_up)
        """Reads what another cluster wrote to a policy."""
        self._store = store
        self._on_change = on_change
        self._appending: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._policies: dict[str, _History] = {}
        self._kept: dict[VersionId, Weights] = {}
        self.deleted: set[VersionId] = set()
        """Those of the kept whose policy was deleted."""
        self._to_discard: dict[VersionId, Weights] = {}
        """Withdrawn, and not yet deleted. After a failure, the next `remove` tries again."""
        self._newest_versions: list[VersionId] | None = None
        for name in store.policy_names():
            try:
                for manifest in store.manifests(name):
                    self._adopt(manifest)
            except UnavailableError:
                raise
            except RollserveError as error:
                # The other policies serve, and each call for this one gets the error.
                logs.warn("a policy cannot be read", policy=name, error=error)
        keys = store.bucket.entries("weights")
        for version in [each for each, weights in self._kept.items() if weights.key not in keys]:
            self._withdraw(version)

    async def publish(
        self,
        push: NewVersion,
        weights: Weights,
        rollback_of: int | None,
        base: VersionId | None = None,
    ) -> Manifest:
        """Takes over weights that are already stored, and removes them if they are not needed.

        The `base` of a delta must still be the newest version, which no retention touches.
        """
        try:
            manifest = await self._append(
                push.policy, lambda: self._next(push, weights, rollback_of, base)
            )
        except RollserveError as error:
            # If a remote write failed, the manifest may exist after all, and needs its weights.
            if error.status < 500 or await self._is_orphan(push.policy, weights):
                await self.discard(push.policy, weights)
            raise
        if manifest.weights != weights:
            await self.discard(push.policy, weights)
        return manifest

    def newest(self, policy: str) -> Manifest | None:
        return self._history(policy).newest

    async def delete(self, policy: str) -> PolicyInfo:
        info = await self.describe(policy)
        await self._append(policy, lambda: self._blank(policy))
        return info

    async def resolve(self, policy: str, version: int | None) -> Manifest:
        await self.catch_up(policy)
        return self.find(policy, version)

    def find(self, policy: str, version: int | None) -> Manifest:
        """As of the last `catch_up`."""
        history = self._history(policy)
        manifests = history.manifests
        for each in manifests[version - 1 : version] if version else manifests[-1:]:
            if each.damage:
                raise CorruptError(f"{each.damage}, so {each.id} cannot be read; push again")
        if version in history.usable:
            return history.usable[version]
        if (newest := history.newest) is None:
            raise NotFoundError(f"there is no policy {policy!r}")
        if version in (None, newest.version):
            return newest
        if not version or version > len(manifests) or manifests[version - 1].weights is None:
            raise NotFoundError(
                f"the policy {policy!r} has no version {version}; its newest is {newest.version}"
            )
        raise ExpiredError(f"{policy}@{version} has expired; the newest is {newest.version}")

    def published_under(self, policy: str, idempotency_key: str) -> Manifest | None:
        return self._history(policy).by_idempotency_key.get(idempotency_key)

    async def describe(self, policy: str) -> PolicyInfo:
        newest = await self.resolve(policy, None)
        versions = list(map(describe_version, self._history(policy).usable.values()))
        return PolicyInfo(name=policy, version=newest.version, versions=versions)

    async def describe_all(self) -> list[PolicyInfo]:
        """A policy that cannot be read is left out. Each call for it gets the error."""
        names = await asyncio.to_thread(self._store.policy_names)
        found = await asyncio.gather(*map(self._describe_if_readable, names))
        return [each for each in found if each is not None]

    def newest_versions(self) -> list[VersionId]:
        """Each policy's newest version, in the order that they were pushed."""
        if self._newest_versions is None:
            newest = filter(None, (history.newest for history in self._policies.values()))
            in_order = sorted(newest, key=lambda manifest: manifest.created_at)
            self._newest_versions = [manifest.id for manifest in in_order]
        return self._newest_versions

    def bytes_by_caller(self) -> Counter[str]:
        """Versions may share an upload."""
        uploads = {
            upload: (weights.caller or "", size)
            for weights in self._kept.values()
            for upload, size in (weights.uploads or {weights.key: weights.size}).items()
        }
        used: Counter[str] = Counter()
        for caller, size in uploads.values():
            used[caller] += size
        return used

    async def manifest(self, version: VersionId) -> Manifest:
        """Also of a deleted policy, whose rollouts run on."""
        if len(self._history(version.policy).manifests) < version.version:
            await self.catch_up(version.policy)
        if version not in self._kept:
            raise ExpiredError(f"{version} has expired")
        return self._history(version.policy).manifests[version.version - 1]

    async def confirm(self, version: VersionId) -> bool:
        """Whether its weights are still there, since another cluster may have removed them."""
        weights = self._kept.get(version)
        if weights and await asyncio.to_thread(self._store.bucket.size, weights.key) is None:
            self._withdraw(version)
        return version in self._kept

    def expirable(
        self, keep: int, idle_seconds: Callable[[VersionId], float], keep_idle: float
    ) -> set[VersionId]:
        """The older versions that have been idle for too long."""
        older = (
            manifest.id
            for history in self._policies.values()
            for manifest in islice(history.usable.values(), max(0, len(history.usable) - keep))
        )
        return {version for version in older if idle_seconds(version) > keep_idle}

    async def remove(self, versions: Collection[VersionId]) -> None:
        # All are withdrawn before the first await, so that no rollout can start on one.
        for version in versions:
            if (weights := self._withdraw(version)) is not None:
                self._to_discard[version] = weights
        for version, weights in list(self._to_discard.items()):
            await self.discard(version.policy, weights)
            self._to_discard.pop(version, None)

    async def remove_orphans(self) -> None:
        """What crashes left of pushes. While any manifest cannot be read, nothing is removed."""
        bucket, oldest = self._store.bucket, time.time() - _ORPHAN_SECONDS
        entries = await asyncio.to_thread(bucket.entries, "weights")
        entries |= await asyncio.to_thread(bucket.entries, "drafts")
        uploads = await asyncio.to_thread(bucket.folders, "parts")
        await asyncio.gather(*map(self.catch_up, await asyncio.to_thread(self._store.policy_names)))
        manifests = [each for history in self._policies.values() for each in history.manifests]
        if any(each.damage for each in manifests):
            return
        named = {manifest.weights.key for manifest in manifests if manifest.weights}
        for upload in self._unneeded(uploads):
            entries |= await asyncio.to_thread(bucket.entries, upload_folder(upload))
        for key, entry in entries.items():
            if key not in named and entry.modified_at < oldest and _OWN_OBJECT.fullmatch(key):
                await asyncio.to_thread(bucket.delete, key)

    async def discard(self, policy: str, weights: Weights) -> None:
        await asyncio.to_thread(self._store.bucket.delete, weights.key)
        if weights.uploads:
            # A rollback, here or in another cluster, may have just taken the same parts.
            async with self._appending.setdefault(policy, asyncio.Lock()):
                await self.catch_up(policy)
                unneeded = self._unneeded(weights.uploads)
            for upload in unneeded:
                await asyncio.to_thread(self._store.bucket.delete_folder, upload_folder(upload))

    def _unneeded(self, uploads: Iterable[str]) -> set[str]:
        return set(uploads).difference(*(weights.uploads for weights in self._kept.values()))

    async def _describe_if_readable(self, policy: str) -> PolicyInfo | None:
        try:
            return await self.describe(policy)
        except UnavailableError:
            raise
        except RollserveError:  # Or it has been deleted.
            return None

    async def _is_orphan(self, policy: str, weights: Weights) -> bool:
        if self._store.bucket.folder is None:
            return False
        await self.catch_up(policy)
        return weights not in self._kept.values()

    def _history(self, policy: str) -> _History:
        return self._policies.get(policy) or _History()

    def _withdraw(self, version: VersionId) -> Weights | None:
        self._history(version.policy).usable.pop(version.version, None)
        self.deleted.discard(version)
        return self._kept.pop(version, None)

    def _blank(self, policy: str) -> Manifest:
        version = len(self._history(policy).manifests) + 1
        return Manifest(policy=policy, version=version, created_at=time.time())

    def _next(
        self, push: NewVersion, weights: Weights, rollback_of: int | None, base: VersionId | None
    ) -> Manifest:
        """The push's manifest: a new one, or the one that an earlier try of it left."""
        earlier = self.published_under(push.policy, push.idempotency_key)
        if earlier is not None and earlier.weights:
            if (earlier.weights.shown_digest, earlier.config) != (
                weights.shown_digest,
                push.config,
            ):
                raise ConflictError(f"the idempotency key already published {earlier.id}")
            return earlier
        last = self._history(push.policy).manifests[-1:]
        current = sum(each.version for each in last if each.weights or each.damage)
        if push.expected_version not in (None, current):
            raise ConflictError(
                f"expected_version is {push.expected_version}, but the policy {push.policy!r} is "
                f"at version {current}"
            )
        if rollback_of and weights.uploads:
            self.find(push.policy, rollback_of)  # Its parts must not have expired meanwhile.
        if base is not None and base.version != current:
            raise ConflictError(f"the delta is from {base}, which is no longer the newest")
        fields = push.model_dump(include={"config", "metadata", "idempotency_key"})
        fields |= {"weights": weights, "rollback_of": rollback_of}
        return self._blank(push.policy).model_copy(update=fields)

    async def _append(self, policy: str, make: Callable[[], Manifest]) -> Manifest:
        # Only another cluster is then left to race with.
        async with self._appending.setdefault(policy, asyncio.Lock()):
            while True:
                await self.catch_up(policy)
                manifest = make()
                if manifest.version <= len(self._history(policy).manifests):
                    return manifest
                if await asyncio.to_thread(self._store.claim, manifest):
                    self._adopt(manifest)
                    return manifest

    async def _catch_up(self, policy: str) -> None:
        if known := len(self._history(policy).manifests):
            found = await asyncio.to_thread(self._store.manifests_after, policy, known)
        else:
            found = await asyncio.to_thread(self._store.manifests, policy)
        for manifest in found:
            self._adopt(manifest)

    def _adopt(self, manifest: Manifest) -> None:
        history = self._policies.setdefault(manifest.policy, _History())
        if manifest.version != len(history.manifests) + 1:
            return
        history.manifests.append(manifest)
        if manifest.weights:
            history.usable[manifest.version] = manifest
            history.by_idempotency_key.setdefault(manifest.idempotency_key, manifest)
            self._kept[manifest.id] = manifest.weights
        elif not manifest.damage:
            self.deleted.update(each.id for each in history.usable.values())
            history.usable.clear()
        self._newest_versions = None
        self._on_change()
