"""The `worker_cls` for a mixture of experts on a CPU."""

from vllm.config import set_current_vllm_config
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def determine_available_memory(self) -> int:
        """From this first step on. Without AVX-512, experts read the current config at each."""
        self._configured = set_current_vllm_config(self.vllm_config)
        self._configured.__enter__()
        return int(super().determine_available_memory())
