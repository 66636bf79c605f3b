"""The sequences of a batch in groups of similar length, and moving tensors in and out of those."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch, IndexArray
from unpadded.backends.cpu import buffers, runtime
from unpadded.backends.cpu.runtime.interleave import LANES, PARAMETERS
from unpadded.compiler.ir import Node, Rate

_ROUTINE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(PARAMETERS))


class _Rows(NamedTuple):
    """The tokens, or one row for each sequence."""

    offsets: IndexArray  # of the groups
    starts: IndexArray  # of each lane's own
    lengths: IndexArray


class Groups:
    """`batch` has a sequence for each group."""

    def __init__(self, batch: Batch) -> None:
        count, lengths = -(-batch.sequences // LANES), np.diff(batch.offsets)
        order, sizes, is_real = np.zeros((3, count * LANES), np.int64)
        order[: batch.sequences] = (-lengths).argsort(kind="stable")
        sizes[: batch.sequences], is_real[: batch.sequences] = lengths[order[: batch.sequences]], 1
        offsets = np.concatenate([[0], sizes[::LANES].cumsum()])
        self._tokens = _Rows(offsets, batch.offsets[order], sizes)
        self._sequences = _Rows(np.arange(count + 1), order, is_real)
        self.batch = Batch(offsets, batch.reverse, batch.device, {})

    def clocks(self, is_backward: bool) -> list[Tensor]:
        """Each lane's position at the group's first step, and its length."""
        lengths = self._tokens.lengths.reshape(-1, LANES).astype(np.int32)
        starts_late = self.batch.reverse != is_backward
        return [torch.from_numpy(a) for a in ((lengths - lengths[:, :1]) * starts_late, lengths)]

    def shape(self, node: Node) -> tuple[int, int]:
        if node.rate <= Rate.WEIGHT:
            return 1, node.size
        return self._rows(node).offsets.item(-1), node.size * LANES

    def interleave(self, node: Node, flat: Tensor) -> Tensor:
        if node.rate <= Rate.WEIGHT:
            return flat
        grouped = buffers.lend_as(self.shape(node), node.dtype)
        self._move(routines(node.dtype.itemsize)[0], node, flat, grouped)
        return grouped

    def deinterleave(self, node: Node, grouped: Tensor, shape: Sequence[int]) -> Tensor:
        if node.rate <= Rate.WEIGHT:
            return grouped.reshape(shape).clone()  # since its memory may be lent
        flat = torch.empty(shape, dtype=node.dtype, device="cpu")
        self._move(routines(node.dtype.itemsize)[1], node, flat, grouped.contiguous())
        return flat

    def _rows(self, node: Node) -> _Rows:
        return self._tokens if node.rate is Rate.TOKEN else self._sequences

    def _move(
        self, routine: Callable[..., None], node: Node, flat: Tensor, grouped: Tensor
    ) -> None:
        if node.size:
            tables = (table.ctypes.data for table in self._rows(node))
            routine(flat.data_ptr(), grouped.data_ptr(), node.size, self.batch.sequences, *tables)


@functools.cache
def routines(itemsize: int) -> list[Callable[..., None]]:
    return list(map(_ROUTINE, runtime.interleaver(itemsize).addresses.values()))
