"""Native code that does not depend on the step. It is compiled once, and all kernels share it."""

from __future__ import annotations

import functools

from unpadded._torch import parallel_for_address
from unpadded.backends.cpu.codegen import Module, Type
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.runtime.dots import emit_dots
from unpadded.backends.cpu.runtime.gemm import emit_gemm
from unpadded.backends.cpu.runtime.interleave import emit_interleave
from unpadded.backends.cpu.runtime.pack import emit_pack
from unpadded.backends.cpu.runtime.schedule import (
    emit_schedule,
    emit_schedule_groups,
    emit_schedule_rows,
)
from unpadded.backends.cpu.target import host


def torch_symbols() -> dict[str, int]:
    return {"torch_parallel_for": parallel_for_address()}


@functools.cache
def products(element: Type) -> Library:
    module = Module(host())
    # Narrow weights are always packed ahead of time.
    routines = (emit_gemm, emit_dots, emit_pack) if element.is_float else (emit_gemm,)
    exports = [emit(module, element) for emit in routines]
    return Library(str(module), exports, torch_symbols())


@functools.cache
def interleaver(itemsize: int) -> Library:
    """Its two functions go into groups, and out of them."""
    module = Module(host())
    exports = [emit_interleave(module, itemsize, is_inwards) for is_inwards in (True, False)]
    return Library(str(module), exports, {})


@functools.cache
def scheduler() -> Library:
    module = Module(host())
    exports = [emit(module) for emit in (emit_schedule, emit_schedule_rows, emit_schedule_groups)]
    return Library(str(module), exports, {})
