"""Strided windows on flat arrays, and their algebra."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """Element `(i, j, ...)` of the window is element `offset + i * strides[0] + ...` of its source.

    Build one with `Layout.of`, which gives equal windows equal layouts.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0) -> Layout:
        """Drops axes of extent 1 and merges neighbours that run on. Row-major by default."""
        axes: list[tuple[int, int]] = []
        for extent, stride in zip(shape, strides or row_major(shape), strict=True):
            if extent == 1:
                continue
            if axes and axes[-1][1] == extent * stride:
                extent *= axes.pop()[0]
            axes.append((extent, stride))
        return Layout(tuple(e for e, _ in axes), tuple(s for _, s in axes), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides in ((), (1,))

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest element that the window reads."""
        reaches = [(e - 1) * s for e, s in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return self.offset + below, self.offset + above

    def is_whole(self, size: int) -> bool:
        """Whether the window is all of a source of `size` elements, in order."""
        return self.is_contiguous and self.offset == 0 and self.size == size

    def strides_over(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The strides of the same window taken as `shape`, if it has any."""
        axes = list(zip(self.shape, self.strides, strict=True))
        strides = []
        for extent in reversed(shape):
            if extent == 1:
                strides.append(0)
                continue
            whole, stride = axes.pop()
            if whole % extent:
                return None
            strides.append(stride)
            if whole > extent:
                axes.append((whole // extent, stride * extent))
        return tuple(reversed(strides))

    def through(self, inner: Layout) -> Layout | None:
        """This window on the window `inner`, as one window on the source of `inner`.

        An index into `inner` is a number with a digit for each of its axes. The two windows
        compose if no digit ever carries into the next.
        """
        lowest = _digits(self.offset, inner.shape)
        highest, offset = list(lowest), inner.offset + _dot(lowest, inner.strides)
        shape, strides = [], []
        for whole in zip(self.shape, self.strides, strict=True):
            for extent, stride in _split_at_carries(*whole, inner.shape):
                sign, reach = (1, highest) if stride >= 0 else (-1, lowest)
                digits = _digits(abs(stride), inner.shape)
                for axis, digit in enumerate(digits):
                    reach[axis] += sign * digit * (extent - 1)
                shape.append(extent)
                strides.append(sign * _dot(digits, inner.strides))
        carries = any(high >= base for high, base in zip(highest, inner.shape, strict=True))
        if carries or min(lowest, default=0) < 0:
            return None
        return Layout.of(shape, strides, offset)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return tuple(reversed(strides))


def common_shape(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """The coarsest shape that refines several of one size: (2, 6) and (4, 3) give (2, 2, 3)."""
    cuts = sorted({1, math.prod(shapes[0]), *(cut for shape in shapes for cut in row_major(shape))})
    pairs = list(zip(cuts[:0:-1], cuts[-2::-1], strict=True))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)


def cut(shape: Sequence[int], count: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The axes that tell so many equal runs of `shape` apart, and the axes of each run."""
    size = math.prod(shape)
    if size % count or (finer := common_shape(shape, (count, size // count))) is None:
        return None
    lead = next(at for at in range(len(finer) + 1) if math.prod(finer[:at]) == count)
    return finer[:lead], finer[lead:]


def _digits(number: int, bases: Sequence[int]) -> list[int]:
    digits = []
    for place in row_major(bases):
        digit, number = divmod(number, place)
        digits.append(digit)
    return digits


def _dot(left: Sequence[int], right: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(left, right, strict=True))


def _split_at_carries(extent: int, stride: int, bases: Sequence[int]) -> list[tuple[int, int]]:
    """Splits an axis wherever it runs through a whole digit, outermost piece first."""
    pieces = []
    for place in reversed(row_major(bases)):
        run, rest = divmod(place, abs(stride) or place + 1)
        if rest == 0 and 1 < run < extent and extent % run == 0:
            pieces.append((run, stride))
            extent, stride = extent // run, stride * run
    return [(extent, stride), *reversed(pieces)]
