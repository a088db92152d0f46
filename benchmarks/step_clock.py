"""Workers that note when each engine step starts. Each side of a benchmark gets its own kind."""

import os
import struct
import time
from typing import Any

from vllm.platforms import current_platform

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
elif os.environ["STEP_CLOCK_SIDE"] == "Ours":
    from rollserve.engine.worker.runner import Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_CLOCK = os.open(os.environ["STEP_CLOCK"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class ClockedWorker(Worker):
    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.total_num_scheduled_tokens:
            os.write(_CLOCK, struct.pack("d", time.monotonic()))
        return super().execute_model(scheduler_output)
