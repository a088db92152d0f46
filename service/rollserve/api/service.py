"""What the protocols share."""

from rollserve.api.auth import Auth
from rollserve.ingress.ingress import Fleet, Ingress
from rollserve.registry.registry import Registry
from rollserve.settings import Settings


class Service:
    def __init__(self, settings: Settings, registry: Registry, fleet: Fleet) -> None:
        self.settings = settings
        self.registry = registry
        self.auth = Auth(settings)
        self.ingress = Ingress(settings, registry, fleet)
