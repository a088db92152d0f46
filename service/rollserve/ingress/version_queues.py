"""Which replicas a group may go to: any, or with full weights those that hold its version."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

from rollserve.core.policies import BASE, VersionId
from rollserve.errors import UnavailableError
from rollserve.ingress.registry_client import RegistryClient
from rollserve.ingress.routing import Placement, Route, Router


class OutdatedError(Exception):
    """No replica has the group's version, and the group yields to the newer one."""


class VersionQueues:
    """Each version has a queue of its own, or a newer group would hold up those it waits for."""

    def __init__(
        self,
        replicas: Callable[[], Sequence[str]],
        registry_client: RegistryClient,
        patience: float,
    ) -> None:
        self._replicas = replicas
        self._liaison = registry_client
        self._patience = patience
        self._shared = Router(replicas)
        self._by_version: dict[VersionId, Router] = {}

    @property
    def waiting_samples(self) -> int:
        return sum(router.waiting_samples for router in self._routers())

    def shun(self, replica: str) -> None:
        for router in self._routers():
            router.shun(replica)

    def place(
        self, route: Route, full_at: int, version: VersionId | None, yields: bool
    ) -> AbstractAsyncContextManager[Placement]:
        if self._liaison.news.placements is None:
            return self._shared.place(route, full_at)
        version = version or BASE
        if version not in self._by_version:
            self._by_version = {key: each for key, each in self._by_version.items() if each.busy}
            self._by_version[version] = Router(partial(self._holders, version))
        check = partial(self._check, version, yields, time.monotonic() + self._patience)
        return self._by_version[version].place(route, full_at, check)

    def _routers(self) -> list[Router]:
        return [self._shared, *self._by_version.values()]

    def _holders(self, version: VersionId) -> list[str]:
        placements = self._liaison.news.placements
        serving = placements.serving.get(version, ()) if placements else ()
        return [replica for replica in self._replicas() if replica in serving]

    def _check(self, version: VersionId, yields: bool, deadline: float) -> None:
        placements = self._liaison.news.placements
        if placements is None or self._holders(version):
            return
        if yields and placements.newest.supersedes(version):
            raise OutdatedError
        if version in placements.failures:
            raise placements.failures[version].exception()
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"no replica had version {version.version} within {self._patience:g} s"
            )
