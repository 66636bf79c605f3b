"""Where in memory one slice of a nest reads and writes, for one row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from unpadded.backends.cpu.codegen import Value
from unpadded.backends.cpu.plan.fusion import Nest
from unpadded.backends.cpu.plan.memory import CACHE_LINE
from unpadded.backends.cpu.plan.statements import Access, Result
from unpadded.compiler.ir import Layout, Node
from unpadded.compiler.ir.layout import cut, row_major

# The start of an array's row, or None if the array is never in memory.
Locate = Callable[[Node | Result], Value | None]

_MOST_PREFETCHED_BYTES = 2**11  # the processor finds a longer run by itself


class Slice(NamedTuple):
    """One of so many equal parts of every loop nest."""

    at: Value
    of: int


class Footprint(NamedTuple):
    """What one slice of a nest touches of an array in memory. Strides are in elements."""

    start: Value
    strides: tuple[int, ...]
    itemsize: int

    def prefetch(self, shape: Sequence[int], for_writing: bool) -> None:
        low, high = (edge * self.itemsize for edge in Layout.of(shape, self.strides).bounds)
        if high - low < _MOST_PREFETCHED_BYTES:
            for offset in range(low, high + 1, CACHE_LINE):
                (self.start + offset).prefetch(for_writing)


def footprints(
    nest: Nest, locate: Locate, slice: Slice
) -> tuple[tuple[int, ...], dict[Access, Footprint]]:
    """With the shape of the slice."""
    outer, inner = cut(nest.shape, slice.of) or ((), ())
    shape, found = inner or (1,), {}
    places = zip(outer, row_major(outer), strict=True)
    digits = [slice.at / place % extent for extent, place in places]
    accesses = {a: s.node for s in nest.statements for a in (*s.reads, s.write)}
    rows = {access.array: locate(access.array) for access in accesses}
    for access, node in accesses.items():
        if (row := rows[access.array]) is not None:
            strides = access.layout.strides_over((*outer, *shape)) or ()
            offset = sum(map(Value.__mul__, digits, strides), access.layout.offset)
            itemsize = (access.array if isinstance(access.array, Node) else node).dtype.itemsize
            found[access] = Footprint(row + offset * itemsize, strides[len(outer) :], itemsize)
    return shape, found
