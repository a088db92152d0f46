"""Publishes, resolves and expires versions. The store, not this cache of it, has the last word."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from weakref import WeakValueDictionary

from rollserve.core.policies import PolicyInfo, Push, VersionId, VersionInfo, expirable
from rollserve.errors import ConflictError, ExpiredError, NotFoundError, RollserveError
from rollserve.store.layout import Manifest, Store, Weights


@dataclass
class _Lookups:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    started: int = 0
    finished: int = 0


def _digest(parts: Sequence[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return f"sha256:{digest.hexdigest()}"


class Catalog:
    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store = store
        self._on_change = on_change
        self._lookups: WeakValueDictionary[str, _Lookups] = WeakValueDictionary()
        self._manifests = {name: store.manifests_after(name, 0) for name in store.policy_names()}
        keys = store.weight_keys()
        self._kept: dict[VersionId, Weights] = {
            manifest.id: manifest.weights
            for manifests in self._manifests.values()
            for manifest in manifests
            if manifest.weights and manifest.weights.key in keys
        }

    async def publish(self, push: Push, parts: Sequence[Any]) -> Manifest:
        key = self._store.new_weights_key()
        digest, _ = await asyncio.gather(
            asyncio.to_thread(_digest, parts),
            asyncio.to_thread(self._store.bucket.write, key, parts),
        )
        weights = Weights(key=key, digest=digest, size=sum(map(len, parts)))
        try:
            manifest = await self._append(push.policy, lambda: self._next(push, weights))
        except ConflictError:
            # After any other failure the manifest may exist, and then it needs its weights.
            await asyncio.to_thread(self._store.bucket.delete, key)
            raise
        if manifest.weights != weights:
            await asyncio.to_thread(self._store.bucket.delete, key)
        return manifest

    async def delete(self, policy: str) -> PolicyInfo:
        info = await self.describe(policy)
        await self._append(policy, lambda: self._blank(policy))
        return info

    async def resolve(self, policy: str, version: int | None) -> Manifest:
        await self._catch_up(policy)
        newest = self._newest(policy)
        if newest is None:
            raise NotFoundError(f"there is no policy {policy!r}")
        if version is None:
            return newest
        manifests = self._manifests[policy]
        if not 1 <= version <= len(manifests) or manifests[version - 1].weights is None:
            raise NotFoundError(
                f"the policy {policy!r} has no version {version}; its newest is {newest.version}"
            )
        if not any(manifest.version == version for manifest in self._usable(policy)):
            raise ExpiredError(f"{policy}@{version} has expired; the newest is {newest.version}")
        return manifests[version - 1]

    async def describe(self, policy: str) -> PolicyInfo:
        newest = await self.resolve(policy, None)
        versions = [
            VersionInfo(
                version=manifest.version,
                digest=self._kept[manifest.id].digest,
                size=self._kept[manifest.id].size,
                created_at=manifest.created_at,
                metadata=manifest.metadata,
            )
            for manifest in self._usable(policy)
        ]
        return PolicyInfo(name=policy, version=newest.version, versions=versions)

    async def describe_all(self) -> list[PolicyInfo]:
        names = sorted(await asyncio.to_thread(self._store.policy_names))
        await asyncio.gather(*map(self._catch_up, names))
        return [await self.describe(name) for name in names if self._newest(name)]

    def newest_versions(self) -> list[VersionId]:
        """Each policy's newest version, in the order that they were pushed."""
        newest = filter(None, map(self._newest, self._manifests))
        return [manifest.id for manifest in sorted(newest, key=lambda held: held.created_at)]

    async def config(self, version: VersionId) -> dict[str, Any]:
        if len(self._manifests.get(version.policy, [])) < version.version:
            await self._catch_up(version.policy)
        return self._manifests[version.policy][version.version - 1].config

    async def read(self, version: VersionId) -> list[Any]:
        weights = self._kept.get(version)
        read = self._store.bucket.read_parts
        parts = await asyncio.to_thread(read, weights.key) if weights else None
        if weights is None or parts is None:
            raise ExpiredError(f"{version} has expired")
        if await asyncio.to_thread(_digest, parts) != weights.digest:
            raise RollserveError(f"the store's {weights.key}, the weights of {version}, is corrupt")
        return parts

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

    def _next(self, push: Push, weights: Weights) -> Manifest:
        """The push's manifest: a new one, or the one that an earlier try of it left."""
        for earlier in self._manifests.get(push.policy, []):
            if earlier.idempotency_key == push.idempotency_key and earlier.weights:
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
        return self._blank(push.policy).model_copy(update={"weights": weights, **fields})

    async def _append(self, policy: str, make: Callable[[], Manifest]) -> Manifest:
        while True:
            await self._catch_up(policy)
            manifest = make()
            if manifest.version <= len(self._manifests.get(policy, [])):
                return manifest
            if await asyncio.to_thread(self._store.claim, manifest):
                self._adopt(manifest)
                return manifest

    async def _catch_up(self, policy: str) -> None:
        """Reads what another cluster wrote. Callers share a look-up that starts after them."""
        lookups = self._lookups.setdefault(policy, _Lookups())
        started_before = lookups.started
        async with lookups.lock:
            if lookups.finished > started_before:
                return
            lookups.started += 1
            known = len(self._manifests.get(policy, []))
            for manifest in await asyncio.to_thread(self._store.manifests_after, policy, known):
                self._adopt(manifest)
            lookups.finished = lookups.started

    def _adopt(self, manifest: Manifest) -> None:
        manifests = self._manifests.setdefault(manifest.policy, [])
        if manifest.version == len(manifests) + 1:
            manifests.append(manifest)
            if manifest.weights:
                self._kept[manifest.id] = manifest.weights
            self._on_change()
