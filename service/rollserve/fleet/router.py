"""Serve's router for replicas. The ingress has already chosen one, in `ingress/routing.py`."""

import random
from collections.abc import Iterator
from typing import Any

from ray.serve.request_router import FIFOMixin, RequestRouter


class AddressedRouter(FIFOMixin, RequestRouter):
    """Sends a call to the replica that its first argument names, or else to any."""

    # After Serve's tenth of a second, a replica that is merely busy would lose its group.
    queue_len_response_deadline_s = 2.0

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        if pending_request is not None:
            # Otherwise Serve spins while no replica takes the request.
            pending_request.routing_context.should_backoff = True
        call = pending_request or next(self._waiting(), None)
        named = call and call.args[0]
        first = [each for each in candidate_replicas if each.replica_id.unique_id == named]
        return [first, [random.choice(candidate_replicas)]]

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        self._publish()

    def on_replica_actor_died(self, replica_id: Any) -> None:
        super().on_replica_actor_died(replica_id)
        self._publish()

    def _get_pending_request_matching_metadata(self, request_metadata: Any = None) -> Any:
        """The mix-in would give the replica to the oldest call, whichever that one named."""
        return next((each for each in self._waiting() if each.metadata is request_metadata), None)

    def _waiting(self) -> Iterator[Any]:
        return (each for each in self._pending_requests_to_fulfill if not each.future.done())

    def _publish(self) -> None:
        # Serve copies this module by value into each process, so the state must live in another.
        from rollserve.fleet.replica_link import ReplicaLink

        ReplicaLink.routable = tuple(each.unique_id for each in self.curr_replicas)
