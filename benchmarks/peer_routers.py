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
        generates = pending_request and pending_request.metadata.call_method == "generate"
        salt = (generates and pending_request.args[1][0].terms.cache_salt) or ""
        if "Serve's default" in salt:
            return await PowerOfTwoChoicesRequestRouter.choose_replicas(
                self, candidate_replicas, pending_request
            )
        if "round robin" in salt:
            pending_request.routing_context.should_backoff = True
            return [[candidate_replicas[next(self._turns) % len(candidate_replicas)]]]
        return await super().choose_replicas(candidate_replicas, pending_request)
