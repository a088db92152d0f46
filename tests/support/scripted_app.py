"""The real application around scripted engines."""

import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from rollserve.core.model import Tensor
from rollserve.fleet import app, registry
from rollserve.fleet.replica import Replica
from rollserve.registry.leases import LEASE_SECONDS
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket
from tests.support.scripted import FULL, SCRIPTED, ScriptedBackend

PATH = f"{__name__}:application"
UNCHANGING = {"rest.weight": np.ones(4096, np.float32)}
"""With these among its full weights, a push is a delta."""


class ScriptedReplica(Replica):
    async def start_backend(self, settings, rank):
        record = (FULL if settings.full_weights else SCRIPTED).model_copy(deep=True)
        record.card.vocab_size = 1024  # For a chat's tokens.
        if settings.full_weights:
            record.tensors |= {name: Tensor(shape=it.shape) for name, it in UNCHANGING.items()}
        return ScriptedBackend(self.source.fetch, 0.02, record)


class SlowRegistry(registry.RegistryActor):
    """While the store has a file named `slow`, reading the policy that it names takes longer than
    a lease lasts, and reading any other a little while."""

    def __init__(self, settings):
        read, mark = Bucket.read, Path(settings.store, "slow")

        def read_slowly(bucket, key):
            with suppress(FileNotFoundError):
                time.sleep(LEASE_SECONDS + 2 if f"/{mark.read_text()}/" in key else 0.1)
            return read(bucket, key)

        super().__init__(settings)
        Bucket.read = read_slowly
        # As with the chart's volume, no other process finds the same store.
        self._store.stamp = lambda: 0.0


def application(_arguments):
    registry.connect(Settings(), SlowRegistry)
    return app.build(Settings(), ScriptedReplica)
