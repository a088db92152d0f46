"""Workers that hold the stand-in and note when each step is begun. Each side has its own kind."""

import os
import struct
import time
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform

from benchmarks import stand_in

if os.environ["STEP_CLOCK_SIDE"] == "Ours":
    from rollserve.engine.runner.worker import Worker
elif current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

_CLOCK = os.open(os.environ["STEP_CLOCK"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class ClockedWorker(Worker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        Path(os.environ["STEP_CLOCK"]).with_name("pid").write_text(str(os.getpid()))
        if not self.model_config.hf_config.tie_word_embeddings:
            stand_in.install(self.model_runner.get_model())

    def execute_model(self, scheduler_output: Any) -> Any:
        if scheduler_output.num_scheduled_tokens:
            steps = 1
            if plan := getattr(scheduler_output, "rollserve", None):
                steps = plan.steps + (plan.kind.name != "BURST")
            os.write(_CLOCK, struct.pack("d", time.monotonic()) * steps)
        return super().execute_model(scheduler_output)
