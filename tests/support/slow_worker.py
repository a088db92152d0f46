"""Our worker on a GPU, at the pace of the interpreter, so that a test can interrupt a sample."""

import time

from rollserve.engine.scheduler import pace
from rollserve.engine.worker import runner

pace._BURST_SECONDS, pace._MOST_STEPS = 1e6, 3


class Worker(runner.Worker):
    def execute_model(self, step):
        time.sleep(0.25)
        return super().execute_model(step)
