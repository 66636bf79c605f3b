"""An estimate of the memory that a run needs."""

from __future__ import annotations

import math

from unpadded.fluid.framework import Program


def memory_usage(program: Program, batch_size: int) -> tuple[float, float, str]:
    """From 1.05 to 1.1 times the size of all variables, and the unit. -1 counts as `batch_size`."""
    size = sum(
        math.prod(batch_size if n < 0 else n for n in variable.shape) * variable.dtype.itemsize
        for variable in program.list_vars()
    )
    return 1.05 * size / 2**20, 1.1 * size / 2**20, "MB"
