"""Our router, round robin and Serve's default in one, chosen by a group's cache salt."""

import itertools
from typing import Any

from ray.serve._private.request_router.pow_2_router import PowerOfTwoChoicesRequestRouter

from rollserve.fleet.router import AddressedRouter


class Routers(AddressedRouter, PowerOfTwoChoicesRequestRouter):
    _turns = itertools.count()

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> Any:
        jobs = pending_request.args[1] if pending_request else None
        salt = (isinstance(jobs, dict) and next(iter(jobs.values())).terms.cache_salt) or ""
        if salt.startswith("Serve's default"):
            return await PowerOfTwoChoicesRequestRouter.choose_replicas(
                self, candidate_replicas, pending_request
            )
        if salt.startswith("round robin"):
            pending_request.routing_context.should_backoff = True
            return [[candidate_replicas[next(self._turns) % len(candidate_replicas)]]]
        return await super().choose_replicas(candidate_replicas, pending_request)
