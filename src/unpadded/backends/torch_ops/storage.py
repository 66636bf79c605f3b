"""The buffers of one call, and which of their rows each step has.

Sequences are in order of length, so those that are running are the first rows of any block.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from unpadded._cached import cached
from unpadded.backends.batch import IndexArray, lengths_by_rank
from unpadded.backends.torch_ops.instructions import Operand

_CUT_AT_ONCE = 128  # steps, whose windows are alive at the same time


class Spans(Protocol):
    def cut(self, tensor: Tensor, axis: int, extent: int) -> Iterator[Tensor]:
        """A window for each step, in the order that they run. A row has this `extent` on `axis`."""


class Storage(NamedTuple):
    tensor: Tensor
    spans: Spans
    rows: int  # which for a weight are all the same one

    def column(self, operand: Operand) -> Iterable[Tensor]:
        _, shape, strides, offset, axis = operand
        tensor, offset = self.tensor, offset + int(self.tensor.storage_offset())
        if axis is None:
            return repeat(tensor.as_strided(shape, strides, offset))
        whole = (*shape[:axis], shape[axis] * self.rows, *shape[axis + 1 :])
        return self.spans.cut(tensor.as_strided(whole, strides, offset), axis, shape[axis])


class EndToEnd(NamedTuple):
    """Each step has rows of its own, from row `first` on."""

    sizes: IndexArray
    direction: int
    first: int = 0

    def cut(self, tensor: Tensor, axis: int, extent: int) -> Iterator[Tensor]:
        starts = (self.first + self.sizes.cumsum() - self.sizes) * extent

        def block(step: int) -> Sequence[Tensor]:
            sizes = (self.sizes[step : step + _CUT_AT_ONCE] * extent).tolist()
            rows = tensor.narrow(axis, starts.item(step), sum(sizes))
            return rows.split_with_sizes(sizes, axis)[:: self.direction]

        steps = range(0, len(self.sizes), _CUT_AT_ONCE)[:: self.direction]
        return chain.from_iterable(map(block, steps))


class Prefixes(NamedTuple):
    """Each step has so many rows from its start."""

    starts: IndexArray
    sizes: IndexArray
    direction: int

    def cut(self, tensor: Tensor, axis: int, extent: int) -> Iterator[Tensor]:
        spans = ((a[:: self.direction] * extent).data for a in (self.starts, self.sizes))
        return map(tensor.narrow, repeat(axis), *spans)


class Recurring:
    """`Prefixes` of which few differ, so each is cut only once."""

    def __init__(self, starts: IndexArray, sizes: IndexArray, direction: int) -> None:
        spans, self._numbers = (
            zip(starts.data, sizes.data, strict=True),
            dict[tuple[Any, Any], int](),
        )
        self._picks = [self._numbers.setdefault(span, len(self._numbers)) for span in spans]
        self._picks = self._picks[::direction]

    def cut(self, tensor: Tensor, axis: int, extent: int) -> Iterator[Tensor]:
        windows = [tensor.narrow(axis, at * extent, rows * extent) for at, rows in self._numbers]
        return map(windows.__getitem__, self._picks)


class States:
    """A block of rows for each boundary between steps, so that no step copies a state.

    A step reads the block on one side of it, and writes that on the other. With a `history` all
    the blocks are kept. Without, two take turns.
    """

    def __init__(
        self, sizes: IndexArray, sequences: int, direction: int, device: torch.device, history: bool
    ) -> None:
        self._sizes, self._sequences, self._device = sizes, sequences, device
        self._is_backward = direction < 0
        sides: list[Spans]
        if history:
            starts = np.concatenate([[0], sequences + sizes.cumsum() - sizes])
            sides = [Prefixes(starts[:-1], sizes, direction), EndToEnd(sizes, direction, sequences)]
        else:
            starts = np.arange(len(sizes) + 1) % 2 * sequences
            sides = [Recurring(each, sizes, direction) for each in (starts[:-1], starts[1:])]
        self._starts, self.rows = starts, sequences + (int(sizes.sum()) if history else sequences)
        self.read, self.written = sides[::direction]
        ends = starts[lengths_by_rank(sizes, sequences)] + np.arange(sequences)
        self._ends = torch.from_numpy(ends).to(device)

    def allocate(self, first: Tensor) -> Tensor:
        blocks = first.new_empty(self.rows, first.shape[1])
        if self._is_backward:
            return blocks.index_copy_(0, self._ends, first)
        blocks[: self._sequences] = first
        return blocks

    def last(self, blocks: Tensor) -> Tensor:
        return blocks[: self._sequences] if self._is_backward else blocks[self._ends]

    def of_each_token(self, blocks: Tensor, is_written: bool) -> Tensor:
        """From a history."""
        return (
            blocks[self._sequences :] if is_written != self._is_backward else blocks[self._earlier]
        )

    @cached
    def _earlier(self) -> Tensor:
        shifts = (self._starts[:-1] - self._starts[1:]).repeat(self._sizes)
        return torch.from_numpy(np.arange(self._sequences, self.rows) + shifts).to(self._device)
