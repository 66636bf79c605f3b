"""Calling a kernel. What follows from the sizes of a call is worked out once for those sizes."""

from __future__ import annotations

import ctypes
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from itertools import starmap

import torch
from torch import Tensor

from unpadded._torch import empty_on_cpu
from unpadded.backends.batch import Batch, Outcome, Shapes
from unpadded.backends.cpu import buffers
from unpadded.backends.cpu.kernel.frame import Header, Status
from unpadded.backends.cpu.tensors import Tensors
from unpadded.compiler.ir.evaluate import division_error, index_error

EntryPoint = Callable[[int], int]  # from the address of a frame to a `Status`
Order = ctypes.c_int32 * 2  # follows the saved bytes: the parts and lanes that they are ordered by
ORDER_BYTES = ctypes.sizeof(Order)
SPOILED = (
    "What the scan saved for its backward pass has come back changed. A hook on saved "
    "tensors must return bytes as they were, and a recomputation must run the same step."
)
_PAUSED, _FIRST_ADDRESS = int(Status.PAUSED), 8 * Header.SAVED


class BlankFrame:
    """A frame without its addresses and offsets. `sizes` start at `Header.SEQUENCES`."""

    def __init__(
        self, sizes: Sequence[int], tensors: int, ragged_axes: Sequence[int], workspace_bytes: int
    ) -> None:
        self._ragged_axes, self.workspace_bytes = ragged_axes, workspace_bytes
        blanks = len(Header) - Header.SAVED + tensors + len(ragged_axes)
        self._blank = array("q", [*[0] * Header.SEQUENCES, *sizes, *[0] * blanks])
        self._fill = struct.Struct(f"{blanks}q").pack_into

    def filled(
        self, batch: Batch, addresses: list[int], workspace: int, saved: int = 0, round: int = 0
    ) -> array[int]:
        for axis in self._ragged_axes:
            addresses = [*addresses, batch.ragged_axes[axis].ctypes.data]
        frame = self._blank[:]
        self._fill(frame, _FIRST_ADDRESS, saved, workspace, 0, round, *addresses)
        frame.frombytes(batch.offsets.tobytes())
        return frame


class Launch:
    """A kernel, ready for any batch that has the counts of `batch` and fits `frame`.

    One that stores for a backward pass has `stored`: how many bytes, and their `Order`.
    """

    def __init__(
        self,
        kernel: EntryPoint,
        frame: BlankFrame,
        tensors: Tensors,
        batch: Batch,
        shapes: Shapes,
        stored: tuple[int, bytes] | None,
    ) -> None:
        self._kernel, self._frame, self._tensors = kernel, frame, tensors
        self._shapes, self._stored = shapes, stored
        self._reads, self._writes = tensors.reads(batch), tensors.writes(batch, shapes)
        self._large = [
            at
            for at, (shape, _, dtype) in enumerate(self._writes)
            if math.prod(shape) * dtype.itemsize >= buffers.LEAST_HUGE_BYTES
        ]

    def __call__(self, batch: Batch, inputs: Sequence[Tensor], saved: int = 0) -> Outcome:
        """`saved` is the address of what the forward pass stored."""
        tensors, stored = self._tensors, []
        inputs = tensors.checked(inputs, self._reads)
        written = [*starmap(empty_on_cpu, self._writes)]
        for at in self._large:
            buffers.advise_huge_pages(written[at])
        for at in tensors.added_to:
            written[at].zero_()
        line = [*inputs, *written, *tensors.derived(batch, inputs)]
        if self._stored:
            nbytes, order = self._stored
            stored = [buffers.lend(nbytes)]
            saved = stored[0].data_ptr()
            ctypes.memmove(saved + nbytes - ORDER_BYTES, order, ORDER_BYTES)
        workspace = buffers.take(self._frame.workspace_bytes)
        frame = self._frame.filled(batch, [*map(Tensor.data_ptr, line)], workspace.address, saved)
        run_to_the_end(self._kernel, frame)
        buffers.give_back(workspace)
        if tensors.epilogue:
            written = tensors.epilogue(batch, line, written, self._shapes)
        return written, stored


def run_to_the_end(kernel: EntryPoint, frame: array[int]) -> None:
    while (status := kernel(frame.buffer_info()[0])) == _PAUSED:
        pass
    if status:
        fault = frame[Header.FAULT_INDEX], frame[Header.FAULT_BOUND]
        raise index_error(*fault) if status == Status.BAD_INDEX else division_error()


def order_of(saved: Tensor, nbytes: int) -> Sequence[int]:
    """The bytes may have been through a hook, or be from a second forward pass on other threads."""
    if saved.dtype is not torch.uint8 or saved.numel() != nbytes:
        raise RuntimeError(SPOILED)
    order: list[int] = Order.from_address(saved.data_ptr() + nbytes - ORDER_BYTES)[:]
    return order
