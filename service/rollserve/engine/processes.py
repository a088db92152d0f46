"""How vLLM's engine core and workers start, and what they must find before they import vLLM.

The replica imports this before vLLM, so it imports vLLM only inside functions.
"""

import multiprocessing
import os
import sys
from multiprocessing import forkserver
from multiprocessing.context import (
    ForkServerContext,
    ForkServerProcess,
    SpawnContext,
    SpawnProcess,
)
from types import SimpleNamespace
from typing import Any

_HIDE_FLASHINFER = "_ROLLSERVE_HIDE_FLASHINFER"
_CPU_THREADS = "_ROLLSERVE_CPU_THREADS"
# vLLM would prefer these to the kernels that we test, wherever their libraries are installed.
_UNTESTED_KERNELS = (
    "VLLM_ALLREDUCE_USE_FLASHINFER",
    "VLLM_USE_DEEP_GEMM",
    "VLLM_USE_FLASHINFER_SAMPLER",
)


class _Forked(ForkServerProcess):
    """Like a spawned process, it gets the variables that were set since the fork server began."""

    def start(self) -> None:
        self._variables = dict(os.environ)
        super().start()

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._variables)
        _hide_flashinfer()
        SpawnContext.Process = _Spawned
        super().run()


class _Spawned(SpawnProcess):
    def __reduce__(self) -> tuple[Any, ...]:
        """The child calls that function before it unpickles its target, which imports vLLM."""
        return _arrive, (), vars(self)


def _arrive() -> _Spawned:
    SpawnContext.Process = _Spawned
    if threads := os.environ.get(_CPU_THREADS):
        os.environ.setdefault("OMP_NUM_THREADS", threads)
        _interpret_triton()
    _hide_flashinfer()
    return _Spawned.__new__(_Spawned)


def preload() -> None:
    """Imports vLLM for the engine core while the replica imports it too, and not afterwards.

    A fork server does that. It never runs torch, so it can still fork safely. This is not for a
    CPU, where vLLM sets variables that count only as a process starts.
    """
    ForkServerContext.Process = _Forked
    # As in vLLM's own server. The worker's imports could start CUDA, which no fork survives.
    multiprocessing.set_forkserver_preload(["vllm.v1.engine.async_llm"])
    forkserver.ensure_running()


def prepare(engine_args: dict[str, Any]) -> None:
    """In the replica, before vLLM is configured."""
    from vllm import envs

    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # A fork after torch has run can hang.
    SpawnContext.Process = _Spawned
    if ForkServerContext.Process is _Forked and not engine_args.get("numa_bind"):
        envs.VLLM_WORKER_MULTIPROC_METHOD = "forkserver"  # In this process alone.
    for name in _UNTESTED_KERNELS:
        os.environ.setdefault(name, "0")
    if "flashinfer" not in repr(engine_args).lower():
        os.environ[_HIDE_FLASHINFER] = "1"
        _hide_flashinfer()


def prepare_cpu(binding: str) -> None:
    """`binding` has the cores of each rank."""
    from vllm import config, envs

    envs.VLLM_WORKER_MULTIPROC_METHOD = "spawn"  # Only that brings Triton's interpreter.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", binding)
    os.environ[_CPU_THREADS] = str(len(binding.partition("|")[0].split(",")))
    # With this, vLLM lets a lone worker run in the engine core, which saves a process's start.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # vLLM's compiled helpers would need a C++ compiler, and gain little.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    config.vllm.HAS_TRITON = True  # The workers will have it.


def _hide_flashinfer() -> None:
    """vLLM then chooses its kernels as if FlashInfer were not installed."""
    if _HIDE_FLASHINFER in os.environ:
        from vllm.utils.flashinfer import has_flashinfer

        sys.modules["flashinfer"] = None  # type: ignore[assignment]
        has_flashinfer.cache_clear()


def _interpret_triton() -> None:
    """Model Runner V2 needs Triton, whose CPU back end is not on PyPI. Its interpreter will do."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=None)
    import vllm.triton_utils

    del backends["cpu"]
    import vllm.v1.worker.cpu.shm  # noqa: F401 - It must precede the runner's modules.
