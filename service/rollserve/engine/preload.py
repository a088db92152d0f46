"""Imports vLLM for the engine core while the replica imports it too, and not afterwards.

A fork server does that, and never runs torch, so it can still fork safely.
"""

import multiprocessing
import os
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess


class _Process(ForkServerProcess):
    """Like a spawned one, it gets the variables that were set since the fork server began."""

    def start(self) -> None:
        self._variables = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._variables)
        super().run()


def begin() -> None:
    """Not for a CPU, where vLLM sets variables that count only as a process starts."""
    ForkServerContext.Process = _Process
    # As in vLLM's own server. The worker's imports could start CUDA, which no fork survives.
    multiprocessing.set_forkserver_preload(["vllm.v1.engine.async_llm"])
    forkserver.ensure_running()


def has_begun() -> bool:
    return ForkServerContext.Process is _Process
