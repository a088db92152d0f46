"""Workers that note when each engine step starts. Both sides of a benchmark run the same one."""

import os
import struct
import time
from typing import Any

from vllm.platforms import current_platform

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_CLOCK = os.open(os.environ["STEP_CLOCK"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class ClockedWorker(Worker):
    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            os.write(_CLOCK, struct.pack("d", time.monotonic()))
        return super().execute_model(scheduler_output)
