"""Lets a kernel start while the one before it ends, which saves about a microsecond of each.

A kernel that is launched with `launch_pdl` must call `wait_for_inputs` in every program, before it
writes anything or reads what the kernel before it writes.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

CORES = 132
"""Those of an H100 or H200, which the kernels' tiles are chosen to fill."""

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def wait_for_inputs():
    """The next kernel may then start. So at most two run at once."""
    if _COMPILED:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(places):
    """Into the L2 cache."""
    if _COMPILED:
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [places], tl.int32, False, 1)
