"""What the protocols share."""

from rollserve.api.gate import Gate
from rollserve.api.rollouts import Generate, Rollouts
from rollserve.settings import Settings
from rollserve.store.registry import Registry


class Service:
    def __init__(self, settings: Settings, registry: Registry, generate: Generate) -> None:
        self.settings = settings
        self.registry = registry
        self.gate = Gate(settings)
        self.rollouts = Rollouts(settings, registry, generate)
