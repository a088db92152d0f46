"""The version that a rollout runs on, and what it holds in the registry."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rollserve.core.messages import Claim, Lease, LeaseId, LeaseRequest, Origin
from rollserve.core.policies import BASE, VersionId
from rollserve.core.tasks import spawn
from rollserve.errors import NotFoundError, UnavailableError
from rollserve.ingress.registry_client import RegistryClient

_RETRY_SECONDS = 1.5


class RolloutLease:
    def __init__(
        self,
        registry: RegistryClient,
        lease_id: LeaseId,
        origin: Origin,
        samples: int,
        yields: bool,
    ) -> None:
        self.id = lease_id
        self.origin = origin
        self.samples = samples
        """Those that have not finished."""
        self.yields = yields
        """Its samples stop when the policy has a newer version."""
        self.current: Lease | None = None
        self.held = False
        """A pause keeps it from starting."""
        self.on_switch: Callable[[], None] = lambda: None
        self._registry = registry
        self._in_use: Counter[VersionId | None] = Counter()
        self._following: asyncio.Task[None] | None = None

    @property
    def version(self) -> VersionId | None:
        return self.current.version if self.current else None

    def claim(self) -> Claim:
        versions = frozenset(filter(None, [self.version, *self._in_use]))
        needs = None if self.held else self.version or BASE
        return Claim(self.origin, versions, self.samples, needs, self.yields)

    async def acquire(self) -> None:
        """Finds what the policy stands for now."""
        request = LeaseRequest(self.id, self.origin, self.samples, self.yields)
        await self._registry.lease(request, self._take)

    async def follow_policy(self) -> None:
        """Moves on to the newest version. Groups that ask at once share the answer."""
        if self._following is None or self._following.done():
            self._following = spawn(self._follow())
        await asyncio.shield(self._following)

    @contextmanager
    def using(self, version: VersionId | None) -> Iterator[None]:
        """Holds the version, even if the rollout's other groups move on."""
        self._in_use[version] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([version])

    def release(self) -> None:
        self.yields = False
        if self._following is not None:
            self._following.cancel()
        self._registry.release(self.id)

    def _take(self, lease: Lease) -> None:
        before, self.current = self.current, lease
        if lease != before:
            self.on_switch()

    async def _follow(self) -> None:
        while self.yields:
            with suppress(UnavailableError):
                try:
                    await self.acquire()
                except NotFoundError:  # It was deleted, so there is nothing to switch to.
                    self.yields = False
                return
            await asyncio.sleep(_RETRY_SECONDS)
