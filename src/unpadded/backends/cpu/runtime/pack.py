"""Copying a weight into the panels that `gemm` streams through: `[panel, k, column]`.

It is done at every call, since nothing tells reliably whether a weight has changed.
"""

from __future__ import annotations

from typing import NamedTuple

from unpadded.backends.cpu.codegen import INT, POINTER, RANGE_BODY, Function, Module, Type, Value
from unpadded.backends.cpu.codegen.shuffles import STRIP_BYTES, gathered
from unpadded.backends.cpu.runtime.gemm import panel_width

_PARALLEL_ELEMENTS = 2**13


class Packing(NamedTuple):
    """The arguments of `pack`, for a `[k, n]` matrix. Strides are in bytes."""

    source: Value
    panels: Value
    k_stride: int
    n_stride: int
    k: int
    n: int

    def emit(self, f: Function, element: Type) -> None:
        f.call(f"pack_{element}", f.record(self))


def emit_pack(module: Module, element: Type) -> str:
    width = panel_width(module.target, element.bits // 8)
    worker = _emit_panels(module, element)
    f = module.function(f"pack_{element}", POINTER)
    k, n = f.args[0][4], f.args[0][5]
    f.in_parallel(
        worker, (n + (width - 1)) / width, _PARALLEL_ELEMENTS / (k * width) + 1, f.args[0]
    )
    return f.name


def _emit_panels(module: Module, element: Type) -> Function:
    f = module.function(f"pack_panels_{element}", *RANGE_BODY)
    first, last, record = f.args
    source, panels, k_stride, n_stride, k, n = f.unpack(record, [POINTER] * 2 + [INT] * 4)
    itemsize = element.bits // 8
    width, lanes = panel_width(f.target, itemsize), f.target.lanes(itemsize)
    line, block = width * itemsize, STRIP_BYTES // itemsize

    with f.loop(last, start=first) as panel:
        columns = (n - panel * width).at_most(width)
        matrix, packed = source + panel * width * n_stride, panels + panel * k * line
        done = f.variable(0)
        with f.when(columns.eq(width) & n_stride.eq(itemsize)):
            with f.loop(k) as term:
                (packed + term * line).store((matrix + term * k_stride).load(element.times(width)))
            done.value = k
        with f.when(columns.eq(width) & k_stride.eq(itemsize)):
            done.value = k - k % block
            with f.loop(width, step=lanes) as column, f.loop(done.value, step=block) as term:
                corner = matrix + column * n_stride + term * itemsize
                strips = [(corner + n_stride * c).load(element.times(block)) for c in range(lanes)]
                for at, vector in enumerate(gathered(strips)):
                    (packed + (term + at) * line + column * itemsize).store(vector)
        with f.loop(k, start=done.value) as term:
            (packed + term * line).store(f.constant(0, element.times(width)))
            with f.loop(columns) as column:
                value = (matrix + term * k_stride + column * n_stride).load(element)
                (packed + term * line + column * itemsize).store(value)
    return f
