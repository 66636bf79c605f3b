"""The `native` backend: compiling a loop, and calling it."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.backends.cpu import buffers, runtime
from unpadded.backends.cpu.codegen import TYPES
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.kernel import emit_kernel
from unpadded.backends.cpu.kernel.frame import SLACK, Header, Status, Workspace
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.target import host
from unpadded.backends.cpu.tensors import Tensors, in_plain_memory
from unpadded.backends.cpu.threads import Split, Splitter
from unpadded.compiler.ir import Node
from unpadded.compiler.ir.evaluate import division_error, index_error
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop, Phase

# Multiply-adds after which a kernel pauses, so that Python can notice a Ctrl-C. The slowest kinds
# of work, float64 trigonometry and weights that stream from memory, take half a second for them.
_WORK_BETWEEN_PAUSES = 10**9
LEAST_TOKEN_COST = 1000
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_KERNELS_OWN_FIELDS, _PAUSED = (0,) * Header.SEQUENCES, int(Status.PAUSED)
_Parts = ctypes.c_int64  # their number, which follows the saved bytes
_PARTS_BYTES = ctypes.sizeof(_Parts)


class NativeLoop:
    def __init__(self, loop: Loop, is_single_step: bool = False) -> None:
        self._plan = plan = self._planned(loop, is_single_step)
        self.loop = loop = plan.loop
        self.phases: Mapping[Node, Phase] = plan.phases
        self.address = self._compile(plan)
        self._run = KERNEL(self.address)
        self._workspace, self.split = Workspace(plan, host()), Splitter(plan)
        self._saved_bytes = plan.memory.row_bytes.get(("saved", "slot"), 0)
        self._tile_rows, self._stores = plan.tile_rows, bool(loop.stored)
        self.tensors = Tensors(plan)

    def _planned(self, loop: Loop, is_single_step: bool) -> KernelPlan:
        check_dtypes(loop)
        return KernelPlan(loop, False, is_single_step)

    def _compile(self, plan: KernelPlan) -> int:
        with refusing_without_llvm():
            imports = runtime.torch_symbols() | runtime.scheduler().addresses
            for dtype in {s.node.args[0].dtype for s in plan.statements if s.is_product}:
                imports |= runtime.products(TYPES[dtype]).addresses
            self._library = Library(emit_kernel(plan, host()), ["run"], imports)
        return self._library.addresses["run"]

    def saved_bytes(self, tokens: int) -> int:
        """The size of the tensor that a call saves."""
        return tokens * self._saved_bytes + SLACK + _PARTS_BYTES

    def source(self) -> str:
        return emit_kernel(self._plan, host())

    def __call__(
        self,
        batch: Batch,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        saved: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        line, written = self.tensors.line_up(batch, inputs, shapes)
        size, stored, parts = self.saved_bytes(batch.tokens) - _PARTS_BYTES, [], 0
        if saved:
            saved, parts = _unpack(saved[0], size, batch)
        split = self.split(batch, parts)
        if self._stores:
            saved = stored = [buffers.lend(size + _PARTS_BYTES)]
            _Parts.from_address(stored[0].data_ptr() + size).value = split[0]
        addresses = list(map(Tensor.data_ptr, line))
        frame, workspace = self.frame(batch, split, addresses, saved[0].data_ptr() if saved else 0)
        self._launch(frame)
        buffers.give_back(workspace)
        return self.tensors.results(batch, line, written, shapes), stored

    def frame(
        self, batch: Batch, split: Split, addresses: list[int], saved: int = 0
    ) -> tuple[array[int], buffers.Buffer]:
        """With the workspace that it points to."""
        longest_axis, addresses = 0, addresses[:]
        for axis in self.loop.ragged_axes:
            addresses.append(batch.ragged_axes[axis].ctypes.data)
            longest_axis = max(longest_axis, int(np.diff(batch.ragged_axes[axis]).max()))
        tiles, (parts, team) = self.tokens_between_pauses(batch) // self._tile_rows + 1, split

        sizes = batch.sequences, batch.tokens, longest_axis, parts
        workspace = buffers.take(self._workspace.nbytes(*sizes))
        header = *sizes, team, tiles, batch.reverse, saved, workspace.address, 0, 0
        frame = array("q", [*_KERNELS_OWN_FIELDS, *header, *addresses])
        frame.frombytes(batch.offsets.tobytes())
        return frame, workspace

    def tokens_between_pauses(self, batch: Batch) -> int:
        return _WORK_BETWEEN_PAUSES // max(self.split.token_cost(batch), LEAST_TOKEN_COST)

    def _launch(self, frame: array[int]) -> None:
        while (status := self._run(frame.buffer_info()[0])) == _PAUSED:
            pass
        if status:
            raise fault_of(frame, status)


def check_dtypes(loop: Loop) -> None:
    for node in loop.nodes:
        if node.dtype not in TYPES or node.dtype is torch.bfloat16:
            action = f"computes in {node.dtype}, which the native loop does not support"
            raise Refusal(action, "Use float32 or float64")


@contextmanager
def refusing_without_llvm() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, AttributeError) as error:
        raise Refusal(f"cannot become native code on this system ({error})") from None


def fault_of(frame: array[int], status: int) -> Exception:
    fault = frame[Header.FAULT_INDEX], frame[Header.FAULT_BOUND]
    return index_error(*fault) if status == Status.BAD_INDEX else division_error()


def _unpack(saved: Tensor, size: int, batch: Batch) -> tuple[list[Tensor], int]:
    """The saved bytes, and the number of parts that they are ordered by.

    They may have been through a hook, or be from a second forward pass on other threads.
    """
    if saved.dtype is torch.uint8 and saved.numel() == size + _PARTS_BYTES:
        saved = in_plain_memory(saved)
        parts = _Parts.from_address(saved.data_ptr() + size).value
        if 1 <= parts <= batch.sequences:
            return [saved], parts
    raise RuntimeError(
        "What the scan saved for its backward pass has come back changed. A hook on saved "
        "tensors must return bytes as they were, and a recomputation must run the same step."
    )
