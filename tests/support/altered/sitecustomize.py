"""Changes vLLM in every process of a service, for a test. ALTER_VLLM names the change."""

import os
import signal
import sys
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path


def ignore_adapters(module):
    module.PunicaWrapperCPU.add_shrink = lambda *_, **__: None


def die_half_way(module):
    """Through new weights. That is for the first worker to take the file `die` from its folder."""
    read = module._Source.read

    def read_or_die(self, draft):
        for place, tensor in enumerate(read(self, draft)):
            if place == len(self.specs) // 2:
                with suppress(FileNotFoundError):
                    Path("die").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
            yield tensor

    module._Source.read = read_or_die


def slow_on_request(module):
    """While the file `slow` is in the service's folder, a token takes at least 50 ms."""
    update = module.Scheduler.update_from_output

    def update_slowly(self, step, output):
        if Path("slow").exists():
            time.sleep(max(map(len, output.sampled_token_ids), default=0) / 20)
        return update(self, step, output)

    module.Scheduler.update_from_output = update_slowly


def script_engine(module):
    async def start_backend(self, settings, rank):
        from tests.support.scripted import ScriptedBackend

        return ScriptedBackend(self.source.fetch, step_seconds=0.02)

    module.Replica.start_backend = start_backend


CHANGES = {
    "scripted": {"rollserve.fleet.replica": script_engine},
    "dying": {"rollserve.engine.runner.reload": die_half_way},
    "slowable": {"rollserve.engine.scheduler.scheduler": slow_on_request},
    "ignoring": {"vllm.lora.punica_wrapper.punica_cpu": ignore_adapters},
}[os.environ["ALTER_VLLM"]]


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in CHANGES:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_change(module):
            run(module)
            CHANGES[name](module)

        spec.loader.exec_module = run_and_change
        return spec


sys.meta_path.insert(0, Finder)
