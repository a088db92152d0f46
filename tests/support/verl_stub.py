"""The few names of verl that the plug-in builds on. `make test-clients` uses the real ones."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock


class _BaseRollout:
    def __init__(self, config, model_config, device_mesh):
        self.config, self.model_config = config, model_config


def plug_in(name):
    base = SimpleNamespace(BaseRollout=_BaseRollout, _ROLLOUT_REGISTRY={})
    replica = SimpleNamespace(RolloutReplicaRegistry=mock.Mock(), TokenOutput=SimpleNamespace)
    sys.modules.setdefault("verl.workers.rollout.base", base)
    sys.modules.setdefault("verl.workers.rollout.replica", replica)
    return importlib.import_module(f"rollserve.integrations.verl.{name}")


def run_with(client, policy="p"):
    return SimpleNamespace(policy=policy, name="run", check_base=True, connect=lambda: client)


def pusher_for(client, monkeypatch, base_folder=None):
    module = plug_in("pusher")
    monkeypatch.setattr(module, "find_run", mock.AsyncMock(return_value=run_with(client)))
    return module.Pusher(None, SimpleNamespace(local_path=base_folder), None)
