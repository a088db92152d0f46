"""Publishes, resolves and expires versions. The store, not this cache of it, has the last word."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

from rollserve import logs
from rollserve.core.policies import PolicyInfo, Push, VersionId, VersionInfo, expirable
from rollserve.errors import (
    ConflictError,
    ExpiredError,
    NotFoundError,
    RollserveError,
    UnavailableError,
)
from rollserve.store.layout import Manifest, Store, Weights
from rollserve.store.weights import read_weights

# Longer than any push takes, in this cluster or another.
_ORPHAN_SECONDS = 24 * 3600
_OWN_OBJECT = re.compile(r"weights/[0-9a-f]{32}\.safetensors|drafts/[0-9a-f]{32}")


@dataclass
class _Lookups:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    started: int = 0
    finished: int = 0


class Catalog:
    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store = store
        self._on_change = on_change
        self._lookups: WeakValueDictionary[str, _Lookups] = WeakValueDictionary()
        self._appending: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._manifests: dict[str, list[Manifest]] = {}
        for name in store.policy_names():
            try:
                self._manifests[name] = store.manifests(name)
            except UnavailableError:
                raise
            except RollserveError as error:
                # The other policies serve, and each call for this one gets the error.
                logs.warn("a policy cannot be read", policy=name, error=error)
        keys = store.bucket.entries("weights")
        self._kept: dict[VersionId, Weights] = {
            manifest.id: manifest.weights
            for manifests in self._manifests.values()
            for manifest in manifests
            if manifest.weights and manifest.weights.key in keys
        }

    async def publish(self, push: Push, weights: Weights, rollback_of: int | None) -> Manifest:
        """Takes over weights that are already stored, and removes them if they are not needed."""
        try:
            manifest = await self._append(
                push.policy, lambda: self._next(push, weights, rollback_of)
            )
        except RollserveError as error:
            # If a remote write failed, the manifest may exist after all, and needs its weights.
            if isinstance(error, ConflictError) or await self._is_orphan(push.policy, weights):
                await asyncio.to_thread(self._store.bucket.delete, weights.key)
            raise
        if manifest.weights != weights:
            await asyncio.to_thread(self._store.bucket.delete, weights.key)
        return manifest

    async def delete(self, policy: str) -> PolicyInfo:
        info = await self.describe(policy)
        await self._append(policy, lambda: self._blank(policy))
        return info

    async def resolve(self, policy: str, version: int | None) -> Manifest:
        await self.catch_up(policy)
        return self.find(policy, version)

    def find(self, policy: str, version: int | None) -> Manifest:
        """As of the last `catch_up`."""
        newest = self._newest(policy)
        if newest is None:
            raise NotFoundError(f"there is no policy {policy!r}")
        if version in (None, newest.version):
            return newest
        manifests = self._manifests[policy]
        if not version or version > len(manifests) or manifests[version - 1].weights is None:
            raise NotFoundError(
                f"the policy {policy!r} has no version {version}; its newest is {newest.version}"
            )
        if not any(manifest.version == version for manifest in self._usable(policy)):
            raise ExpiredError(f"{policy}@{version} has expired; the newest is {newest.version}")
        return manifests[version - 1]

    def published_under(self, policy: str, idempotency_key: str) -> Manifest | None:
        manifests = self._manifests.get(policy, [])
        return next((each for each in manifests if each.idempotency_key == idempotency_key), None)

    async def describe(self, policy: str) -> PolicyInfo:
        newest = await self.resolve(policy, None)
        versions = [
            VersionInfo(
                version=manifest.version,
                digest=self._kept[manifest.id].digest,
                size=self._kept[manifest.id].size,
                created_at=manifest.created_at,
                metadata=manifest.metadata,
                rollback_of=manifest.rollback_of,
            )
            for manifest in self._usable(policy)
        ]
        return PolicyInfo(name=policy, version=newest.version, versions=versions)

    async def describe_all(self) -> list[PolicyInfo]:
        names = await self._catch_up_all()
        return [await self.describe(name) for name in names if self._newest(name)]

    def newest_versions(self) -> list[VersionId]:
        """Each policy's newest version, in the order that they were pushed."""
        newest = filter(None, map(self._newest, self._manifests))
        return [manifest.id for manifest in sorted(newest, key=lambda held: held.created_at)]

    async def manifest(self, version: VersionId) -> Manifest:
        """Also of a deleted policy, whose rollouts run on."""
        if len(self._manifests.get(version.policy, [])) < version.version:
            await self.catch_up(version.policy)
        return self._manifests[version.policy][version.version - 1]

    def read(self, version: VersionId) -> Iterator[Any]:
        """Iterating blocks."""
        if version not in self._kept:
            raise ExpiredError(f"{version} has expired")
        return read_weights(self._store.bucket, version, self._kept[version])

    async def expire(
        self, keep: int, idle_seconds: Callable[[VersionId], float], keep_idle: float
    ) -> list[VersionId]:
        """Removes the weights that retention no longer keeps, and those of deleted policies."""
        usable = {policy: [held.id for held in self._usable(policy)] for policy in self._manifests}
        expired = [
            version
            for versions in usable.values()
            for version in expirable(versions, keep, idle_seconds, keep_idle)
        ]
        deleted = [version for version in self._kept if version not in usable[version.policy]]
        expired += expirable(deleted, 0, idle_seconds, 0)
        # All are withdrawn before the first await, so that no rollout can start on one.
        keys = [self._kept.pop(version).key for version in expired]
        for key in keys:
            await asyncio.to_thread(self._store.bucket.delete, key)
        return expired

    async def remove_orphans(self) -> None:
        """What crashes left of pushes. If any policy cannot be read, nothing is removed."""
        bucket, oldest = self._store.bucket, time.time() - _ORPHAN_SECONDS
        entries = await asyncio.to_thread(bucket.entries, "weights")
        entries |= await asyncio.to_thread(bucket.entries, "drafts")
        await self._catch_up_all()
        manifests = (manifest for held in self._manifests.values() for manifest in held)
        named = {manifest.weights.key for manifest in manifests if manifest.weights}
        for key, entry in entries.items():
            if key not in named and entry.modified_at < oldest and _OWN_OBJECT.fullmatch(key):
                await asyncio.to_thread(bucket.delete, key)

    async def _catch_up_all(self) -> list[str]:
        names = await asyncio.to_thread(self._store.policy_names)
        await asyncio.gather(*map(self.catch_up, names))
        return names

    async def _is_orphan(self, policy: str, weights: Weights) -> bool:
        if self._store.bucket.folder is None:
            return False
        await self.catch_up(policy)
        return weights not in self._kept.values()

    def _newest(self, policy: str) -> Manifest | None:
        manifests = self._manifests.get(policy)
        return manifests[-1] if manifests and manifests[-1].weights else None

    def _usable(self, policy: str) -> list[Manifest]:
        """The versions since the last tombstone that still have weights, oldest first."""
        current = takewhile(lambda manifest: manifest.weights, reversed(self._manifests[policy]))
        return [manifest for manifest in current if manifest.id in self._kept][::-1]

    def _blank(self, policy: str) -> Manifest:
        version = len(self._manifests.get(policy, [])) + 1
        return Manifest(policy=policy, version=version, created_at=time.time())

    def _next(self, push: Push, weights: Weights, rollback_of: int | None) -> Manifest:
        """The push's manifest: a new one, or the one that an earlier try of it left."""
        earlier = self.published_under(push.policy, push.idempotency_key)
        if earlier is not None and earlier.weights:
            if (earlier.weights.digest, earlier.config) != (weights.digest, push.config):
                raise ConflictError(f"the idempotency key already published {earlier.id}")
            return earlier
        newest = self._newest(push.policy)
        current = newest.version if newest else 0
        if push.expected_version not in (None, current):
            raise ConflictError(
                f"expected_version is {push.expected_version}, but the policy {push.policy!r} is "
                f"at version {current}"
            )
        fields = push.model_dump(include={"config", "metadata", "idempotency_key"})
        fields |= {"weights": weights, "rollback_of": rollback_of}
        return self._blank(push.policy).model_copy(update=fields)

    async def _append(self, policy: str, make: Callable[[], Manifest]) -> Manifest:
        # Only another cluster is then left to race with.
        async with self._appending.setdefault(policy, asyncio.Lock()):
            while True:
                await self.catch_up(policy)
                manifest = make()
                if manifest.version <= len(self._manifests.get(policy, [])):
                    return manifest
                if await asyncio.to_thread(self._store.claim, manifest):
                    self._adopt(manifest)
                    return manifest

    async def catch_up(self, policy: str) -> None:
        """Reads what another cluster wrote. Callers share a look-up that starts after them."""
        lookups = self._lookups.setdefault(policy, _Lookups())
        started_before = lookups.started
        async with lookups.lock:
            if lookups.finished > started_before:
                return
            lookups.started += 1
            known = len(self._manifests.get(policy, []))
            if known:
                found = await asyncio.to_thread(self._store.manifests_after, policy, known)
            else:
                found = await asyncio.to_thread(self._store.manifests, policy)
            for manifest in found:
                self._adopt(manifest)
            lookups.finished = lookups.started

    def _adopt(self, manifest: Manifest) -> None:
        manifests = self._manifests.setdefault(manifest.policy, [])
        if manifest.version == len(manifests) + 1:
            manifests.append(manifest)
            if manifest.weights:
                self._kept[manifest.id] = manifest.weights
            self._on_change()
