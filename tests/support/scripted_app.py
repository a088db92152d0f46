"""The real application around scripted engines."""

from rollserve.fleet import app
from rollserve.fleet.replica import Replica
from rollserve.settings import Settings
from tests.support.scripted import ScriptedBackend

PATH = f"{__name__}:application"


class ScriptedReplica(Replica):
    async def start_backend(self, settings, rank):
        return ScriptedBackend(self.fetch, step_seconds=0.02)


def application(_arguments):
    return app.build(Settings(), ScriptedReplica)
