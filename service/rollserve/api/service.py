"""What the protocols share."""

from rollserve.api.auth import Auth
from rollserve.ingress.ingress import Rollouts
from rollserve.ingress.rollout import Fleet
from rollserve.ingress.tokenizer import Tokenizer
from rollserve.registry.registry import Registry
from rollserve.settings import Settings


class Service:
    def __init__(self, settings: Settings, registry: Registry, fleet: Fleet) -> None:
        self.settings = settings
        self.registry = registry
        self.gate = Auth(settings)
        self.tokenizer = Tokenizer(settings)
        self.rollouts = Rollouts(settings, registry, fleet, self.tokenizer)
