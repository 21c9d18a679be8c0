"""Lets a kernel start while the one before it still runs (programmatic dependent launch).

A step of one sequence is some 200 kernels of a few microseconds each. With this, each can fetch
its weights while its input is still being made. A kernel launched with `launch_pdl=SUPPORTED`
must call `await_inputs` before it writes anything, or reads what another kernel of the step wrote.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tokentide.engine.cuda import card

SUPPORTED = card.CAPABILITY >= (9, 0)
_SUPPORTED = tl.constexpr(SUPPORTED)


@triton.jit
def await_inputs() -> None:
    if _SUPPORTED:
        gdc_launch_dependents()
        gdc_wait()
