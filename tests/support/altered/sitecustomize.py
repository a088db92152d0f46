"""Changes vLLM in every process of a service, for a test. ALTER_VLLM names the change."""

import os
import signal
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path


def mend_kernels(module):
    """The CPU's stand-ins for three of the GPU's kernels do not fit their callers."""

    def expand(output, values, ends, replace_from, replace_to, **_):
        counts = ends.diff(prepend=ends.new_zeros(1))
        output.copy_(
            values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts)
        )

    def greedy(*arguments, **_):
        module._rejection_greedy_sample_kernel_impl(*arguments[:7])

    def random(*arguments, NO_DRAFT_PROBS, **_):  # noqa: N803
        module._rejection_random_sample_kernel_impl(*arguments[:11], NO_DRAFT_PROBS)

    module.expand_kernel.func = expand
    module.rejection_greedy_sample_kernel.func = greedy
    module.rejection_random_sample_kernel.func = random


def mend_runner(module):
    """It forgets to ask the model for the hidden states that Eagle3 reads."""
    load = module.CPUModelRunner.load_model

    def load_model(self, *arguments, **options):
        load(self, *arguments, **options)
        if self.use_aux_hidden_state_outputs:
            self.model.set_aux_hidden_state_layers(self._get_eagle3_aux_layers_from_config())

    module.CPUModelRunner.load_model = load_model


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


def script_engine(module):
    async def start_backend(self, settings, rank):
        from tests.support.scripted import ScriptedBackend

        return ScriptedBackend(self.source.fetch, step_seconds=0.02)

    module.Replica.start_backend = start_backend


CHANGES = {
    "scripted": {"rollserve.fleet.replica": script_engine},
    "speculating": {
        "vllm.utils.cpu_triton_utils": mend_kernels,
        "vllm.v1.worker.cpu_model_runner": mend_runner,
        "rollserve.engine.compat": lambda module: setattr(module, "CPU_SPECULATES", True),
    },
    # Stock vLLM does not use it on a CPU.
    "lacking": {
        "vllm.v1.core.sched.async_scheduler": lambda module: delattr(module, "AsyncScheduler")
    },
    "forgetting": {
        "rollserve.engine.plugin": lambda module: setattr(
            module, "_copy_experts_through_loaders", None
        )
    },
    "dying": {"rollserve.engine.worker.reload": die_half_way},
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
