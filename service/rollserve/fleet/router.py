"""Picks the replica for a group."""

import itertools
from typing import Any

from ray.serve.request_router import FIFOMixin, RequestRouter

_FALLBACKS = 2


class RoundRobinRouter(FIFOMixin, RequestRouter):
    """Serve's default compares queue lengths that it caches for ten seconds. When one burst follows
    another, they are stale, and a whole batch lands on one replica.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._turns = itertools.count()

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        if pending_request is not None:
            # Otherwise Serve spins while no replica takes the request.
            pending_request.routing_context.should_backoff = True
        first, count = next(self._turns), len(candidate_replicas)
        ranks = range(min(count, 1 + _FALLBACKS))
        return [[candidate_replicas[(first + rank) % count]] for rank in ranks]
