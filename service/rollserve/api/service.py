"""What the protocols share."""

from rollserve.api.drawing import Fleet
from rollserve.api.gate import Gate
from rollserve.api.rollouts import Rollouts
from rollserve.api.tokenizer import Tokenizer
from rollserve.registry.registry import Registry
from rollserve.settings import Settings


class Service:
    def __init__(self, settings: Settings, registry: Registry, fleet: Fleet) -> None:
        self.settings = settings
        self.registry = registry
        self.gate = Gate(settings)
        self.tokenizer = Tokenizer(settings)
        self.rollouts = Rollouts(settings, registry, fleet, self.tokenizer)
