"""Our model runner on a CPU, where Triton's interpreter runs its kernels."""

from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

from rollserve.engine.worker.runner import ModelRunner


class Runner(ModelRunner, CPUModelRunner):
    pass


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.model_runner = Runner(self.vllm_config, self.model_runner.device)
