"""Serve's autoscaling policy. It runs in the controller's loop, so it never waits."""

from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from rollserve.registry.scaling import Rules

_ASK_SECONDS = 0.5


def follow_registry(context: Any) -> tuple[int, dict[str, Any]]:
    """The registry knows every sample and reservation. While it is away, nothing changes."""
    state, wanted = context.policy_state, context.target_num_replicas
    with suppress(RayError, ValueError):
        if "answer" in state:
            if ray.wait([state["answer"]], timeout=0)[0]:
                wanted = ray.get(state.pop("answer"))
        elif context.current_time - state.get("asked_at", 0) > _ASK_SECONDS:
            state["asked_at"] = context.current_time
            rules = Rules(
                context.capacity_adjusted_min_replicas,
                context.capacity_adjusted_max_replicas,
                context.config.target_ongoing_requests,
                context.config.downscale_delay_s,
            )
            if "registry" not in state:
                state["registry"] = ray.get_actor("registry", "rollserve")
            state["answer"] = state["registry"].wanted_replicas.remote(rules, wanted)
    return wanted, state
