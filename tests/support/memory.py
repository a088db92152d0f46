"""How far each process's resident memory rises."""

import threading
from contextlib import contextmanager

import psutil

from rollserve.core.limits import MIB


@contextmanager
def watch_growth(service):
    """At its end, the dict has the peak growth in MiB of the service's processes and this one."""
    before = {each: each.memory_info().rss for each in [*service.processes(), psutil.Process()]}
    peaks, done, growth = dict(before), threading.Event(), {}

    def watch():
        while not done.wait(0.02):
            for each in filter(psutil.Process.is_running, peaks):
                peaks[each] = max(peaks[each], each.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield growth
    finally:
        done.set()
        watcher.join()
    growth |= {f"{each.name()} {each.pid}": (peaks[each] - before[each]) // MIB for each in before}
    print(f"growth in MiB: {growth}")
