"""The Serve deployment that takes REST and gRPC calls."""

from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from rollserve import logs
from rollserve.api.grpc import GrpcMethods
from rollserve.api.rest import create_app
from rollserve.api.service import Service
from rollserve.core.tasks import collect_rarely, spawn
from rollserve.fleet import registry
from rollserve.fleet.bodies import take_first_pieces
from rollserve.fleet.leaving import leave_with_node
from rollserve.fleet.replica_link import ReplicaLink
from rollserve.settings import Settings

# Serve builds the app right after the constructor, and hands its builder nothing.
_constructed: list[Service] = []


def _build_app() -> FastAPI:
    return create_app(_constructed.pop())


class Ingress(GrpcMethods):
    def __init__(self, settings: Settings, replicas: DeploymentHandle) -> None:
        logs.start(settings, "ingress")
        node = ray.util.get_node_ip_address()
        self.service = Service(settings, registry.connect(settings), ReplicaLink(replicas), node)
        _constructed.append(self.service)
        spawn(self.service.keep_up())
        spawn(leave_with_node(lambda: None, lambda: self.service.ingress.busy))
        take_first_pieces()
        collect_rarely()
        logs.tell("ready")


def ingress_class() -> Any:
    return serve.ingress(_build_app)(Ingress)
