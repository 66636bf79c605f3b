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
from unpadded.backends.cpu.plan import SEGMENT_ROWS, KernelPlan
from unpadded.backends.cpu.target import host
from unpadded.backends.cpu.tensors import Tensors, in_plain_memory
from unpadded.backends.cpu.threads import Split, Splitter
from unpadded.compiler.ir import Node, users
from unpadded.compiler.ir.evaluate import division_error, index_error
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop, Phase

# Multiply-adds after which a kernel pauses, so that Python can notice a Ctrl-C. The slowest kinds
# of work, float64 trigonometry and weights that stream from memory, take half a second for them.
_WORK_BETWEEN_PAUSES = 10**9
LEAST_TOKEN_COST = 1000
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_KERNELS_OWN_FIELDS, _PAUSED = (0,) * Header.SEQUENCES, int(Status.PAUSED)
_Order = ctypes.c_int32 * 2  # follows the saved bytes: the parts and lanes that they are ordered by
_ORDER_BYTES = ctypes.sizeof(_Order)
_SPOILED = (
    "What the scan saved for its backward pass has come back changed. A hook on saved "
    "tensors must return bytes as they were, and a recomputation must run the same step."
)


class NativeLoop:
    def __init__(self, loop: Loop, is_single_step: bool = False) -> None:
        self._plan = plan = self._planned(loop, is_single_step)
        self.loop = loop = plan.loop
        self.phases: Mapping[Node, Phase] = plan.phases
        self.address = self._compile(plan)
        self._run = KERNEL(self.address)
        self._workspace, self.split = Workspace(plan, host()), Splitter(plan)
        self._token_bytes = plan.memory.row_bytes["saved", "slot"]
        self._checkpoint_bytes = plan.memory.row_bytes["checkpoints", "none"]
        self._tile_rows = plan.tile_rows
        self._stores = not loop.is_backward and bool(loop.saved or plan.replayed)
        self.tensors = Tensors(plan)

    def _planned(self, loop: Loop, is_single_step: bool) -> KernelPlan:
        check_dtypes(loop)
        return KernelPlan(loop, False, is_single_step)

    def _compile(self, plan: KernelPlan) -> int:
        with refusing_without_llvm():
            imports = runtime.torch_symbols() | runtime.scheduler().addresses
            operands = {s.node.args[0].dtype for s in plan.statements if s.is_product}
            for dtype in operands | {weight.source.dtype for weight in plan.weights}:
                imports |= runtime.products(TYPES[dtype]).addresses
            for itemsize in {node.dtype.itemsize for node in plan.memory.transposed.values()}:
                imports |= runtime.interleaver(itemsize).addresses
            self._library = Library(emit_kernel(plan, host()), ["run"], imports)
        return self._library.addresses["run"]

    def saved_bytes(self, tokens: int, sequences: int) -> int:
        """The size of the tensor that a call saves."""
        checkpoints = (tokens // SEGMENT_ROWS + sequences) * self._checkpoint_bytes
        return tokens * self._token_bytes + checkpoints + SLACK + _ORDER_BYTES

    def source(self) -> str:
        return emit_kernel(self._plan, host())

    def __call__(
        self,
        batch: Batch,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        saved: Sequence[Tensor],
        nbytes: int = 0,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`nbytes` is the size to give what is saved, if that is more than it needs."""
        line, written = self.tensors.line_up(batch, inputs, shapes)
        nbytes, stored, parts = nbytes or self.saved_bytes(batch.tokens, batch.sequences), [], 0
        if saved:
            saved = [in_plain_memory(saved[0])]
            parts, lanes = order_of(saved[0], nbytes)
            if lanes != self._plan.lanes or not 1 <= parts <= batch.sequences:
                raise RuntimeError(_SPOILED)
        split = self.split(batch, parts)
        if self._stores:
            saved = stored = [buffers.lend(nbytes)]
            order = _Order.from_address(stored[0].data_ptr() + nbytes - _ORDER_BYTES)
            order[:] = [split[0], self._plan.lanes]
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

        sizes = batch.sequences, self._slots(batch), longest_axis, parts
        threads = max(split) if self._plan.slices > 1 else parts
        workspace = buffers.take(self._workspace.nbytes(*sizes[:3], threads))
        header = *sizes, team, tiles, batch.reverse, saved, workspace.address, 0, 0
        frame = array("q", [*_KERNELS_OWN_FIELDS, *header, *addresses])
        frame.frombytes(batch.offsets.tobytes())
        return frame, workspace

    def _slots(self, batch: Batch) -> int:
        """How many the schedule may have."""
        return batch.tokens

    def tokens_between_pauses(self, batch: Batch) -> int:
        return _WORK_BETWEEN_PAUSES // max(self.split.token_cost(batch), LEAST_TOKEN_COST)

    def _launch(self, frame: array[int]) -> None:
        while (status := self._run(frame.buffer_info()[0])) == _PAUSED:
            pass
        if status:
            raise fault_of(frame, status)


def check_dtypes(loop: Loop) -> None:
    for node, readers in users(loop.nodes).items():
        is_operand = node.is_map("cast") and readers and all(n.is_widening for n in readers)
        if node.dtype not in TYPES or (node.dtype is torch.bfloat16 and not is_operand):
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


def order_of(saved: Tensor, nbytes: int) -> Sequence[int]:
    """The bytes may have been through a hook, or be from a second forward pass on other threads."""
    if saved.dtype is not torch.uint8 or saved.numel() != nbytes:
        raise RuntimeError(_SPOILED)
    order: list[int] = _Order.from_address(saved.data_ptr() + nbytes - _ORDER_BYTES)[:]
    return order
