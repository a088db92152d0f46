"""Removes the weights that nobody needs, here or in another cluster on the same store.

A cluster says what it is about to remove, and then reads the others' holds. One that takes hold of
an older version says so, and then reads what they are about to remove. So one sees the other.
"""

import asyncio
import time

from rollserve.core.holds import Pin
from rollserve.core.policies import VersionId
from rollserve.errors import ExpiredError, UnavailableError
from rollserve.registry.episodes import Episodes
from rollserve.registry.leases import Leases
from rollserve.settings import Settings
from rollserve.store.catalog import Catalog
from rollserve.store.holds import Holds
from rollserve.store.layout import Manifest


class Retention:
    def __init__(
        self, settings: Settings, catalog: Catalog, holds: Holds, leases: Leases, episodes: Episodes
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._holds = holds
        self._leases = leases
        self._episodes = episodes
        self._expiring: set[VersionId] = set()
        self._confirming: set[VersionId] = set()
        """Declared to be in use, but not yet known to be there."""
        self._ungranted: list[Pin] = []
        """Perhaps in the store, but not confirmed, so that a retry is no renewal."""

    async def sweep(self) -> None:
        """Also hears what other clusters did. A version goes in the second sweep that finds it."""
        used = await self._declare()
        await asyncio.gather(*map(self._catalog.catch_up, {each.policy for each in used}))
        spared = self._holds.spared() | self._episodes.versions()
        due = self._catalog.expirable(
            self._settings.keep_versions,
            lambda version: 0 if version in spared else self._leases.idle_seconds(version),
            self._settings.keep_idle_seconds,
        )
        # No later turn can ask for these, so `hold_seconds` does not keep them.
        due |= {e for e in self._catalog.deleted - spared if not self._leases.is_in_use(e)}
        announced = due & self._expiring
        await self._catalog.remove(announced)
        self._expiring = due - announced

    async def keep(self, name: str, number: int | None) -> Manifest:
        """Finds a version in the store, and protects it."""
        manifest = await self._catalog.resolve(name, number)
        await self.protect(manifest.id)
        return manifest

    def touch(self, version: VersionId) -> None:
        self._leases.touch(version)

    async def protect(self, version: VersionId) -> None:
        """Keeps every cluster's retention off a version for now, or raises if it is too late."""
        self._leases.touch(version)
        self._catalog.find(*version)
        known = self._holds.declares(version) and version not in self._confirming
        if not known and self._catalog.find(version.policy, None).id != version:
            await self._confirm(version, trust_pins=True)

    async def pin(self, pin: Pin, earlier: Pin | None) -> None:
        """Writes a pin over any earlier one of its id. If it comes too late, that one stays."""
        version = VersionId(pin.policy, pin.version)
        self._ungranted = [each for each in self._ungranted if each.expires_at > time.time()]
        earlier = None if earlier in self._ungranted else earlier
        try:
            await self._write_pin(pin, version, earlier)
        except UnavailableError:
            if not _keeps(earlier, version):
                self._ungranted.append(pin)
            raise

    async def _write_pin(self, pin: Pin, version: VersionId, earlier: Pin | None) -> None:
        await self._holds.put(pin.pin_id, pin)
        try:  # Retention may have come while the pin was being written.
            await self._confirm(version, trust_pins=_keeps(earlier, version))
        except ExpiredError:
            if earlier is None:
                await self._holds.remove(Pin, pin.pin_id)
            else:
                await self._holds.put(pin.pin_id, earlier)
            raise

    async def _confirm(self, version: VersionId, trust_pins: bool) -> None:
        """Asks the store. A new pin is not trusted, since a sweep may have just missed it."""
        self._confirming.add(version)
        await self._declare(version)
        pinned = trust_pins and version in self._holds.pinned()
        doomed = version in self._holds.expiring_elsewhere() and not pinned
        if doomed or not await self._catalog.confirm(version):
            raise ExpiredError(f"{version} has expired")
        self._confirming.discard(version)

    async def _declare(self, *also: VersionId) -> set[VersionId]:
        def used() -> set[VersionId]:
            lately = self._leases.used_within(self._settings.keep_idle_seconds)
            return {*also, *lately, *self._episodes.versions()}

        await self._holds.declare_use(lambda: (used(), self._expiring), self._leases.longest_hold())
        await self._holds.refresh()
        return used()


def _keeps(pin: Pin | None, version: VersionId) -> bool:
    return pin is not None and (pin.policy, pin.version) == version and pin.expires_at > time.time()
