"""The real application around scripted engines."""

import time
from contextlib import suppress
from pathlib import Path

from rollserve.fleet import app, registry
from rollserve.fleet.replica import Replica
from rollserve.registry.leases import LEASE_SECONDS
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket
from tests.support.scripted import SCRIPTED, ScriptedBackend

PATH = f"{__name__}:application"


class ScriptedReplica(Replica):
    async def start_backend(self, settings, rank):
        card = SCRIPTED.card.model_copy(update={"vocab_size": 1024})  # For a chat's tokens.
        return ScriptedBackend(self.source.fetch, 0.02, SCRIPTED.model_copy(update={"card": card}))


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
