"""Our scheduler, with bursts of three steps however fast or slow the machine is."""

import time

from vllm.platforms import current_platform

from rollserve.engine.scheduler import pace, scheduler

pace._BURST_SECONDS, pace._MOST_STEPS = 1e6, 3


class Scheduler(scheduler.Scheduler):
    pass


class SlowScheduler(scheduler.Scheduler):
    """On a GPU it keeps the interpreter's pace, so that a test can interrupt a sample."""

    def schedule(self, *args):
        if current_platform.is_cuda():
            time.sleep(0.25)
        return super().schedule(*args)
