"""Importing verl runs this, and hides any error in it. So it only names what does the work."""

import pkgutil

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

RolloutReplicaRegistry.register(
    "rollserve", lambda: pkgutil.resolve_name(f"{__name__}.replica:Replica")
)
_ROLLOUT_REGISTRY["rollserve", "async"] = f"{__name__}.pusher.Pusher"
