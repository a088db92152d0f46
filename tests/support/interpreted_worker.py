"""Our model runner on a CPU, where Triton's interpreter runs its kernels."""

import time

import torch
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

from rollserve.engine.scheduler import pace
from rollserve.engine.worker.runner import ModelRunner

# Bursts as long as a GPU's, however slow the interpreter is.
pace._BURST_SECONDS, pace._MOST_STEPS = 1e6, 3


class Event:
    def __init__(self, **_):
        pass

    def record(self):
        self.at = time.monotonic()

    def synchronize(self):
        pass

    def elapsed_time(self, later):
        return (later.at - self.at) * 1000


class Runner(ModelRunner, CPUModelRunner):
    def initialize_kv_cache(self, *args, **kwargs):
        """As on a GPU, the device's page table is not the host's."""
        super().initialize_kv_cache(*args, **kwargs)
        table = self.input_batch.block_table[0].block_table
        table.gpu = table.cpu.clone()


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.model_runner = Runner(self.vllm_config, self.model_runner.device)
        torch.cuda.Event = Event
