"""The `native` backend: compiling a loop, and calling it."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch, Outcome, Shapes
from unpadded.backends.cpu import runtime
from unpadded.backends.cpu.codegen import TYPES
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.kernel import emit_kernel
from unpadded.backends.cpu.kernel.frame import SLACK, Workspace
from unpadded.backends.cpu.launch import ORDER_BYTES, SPOILED, BlankFrame, Launch, Order, order_of
from unpadded.backends.cpu.plan import SEGMENT_ROWS, KernelPlan
from unpadded.backends.cpu.target import host
from unpadded.backends.cpu.tensors import Tensors, in_plain_memory
from unpadded.backends.cpu.threads import Split, Splitter
from unpadded.compiler.ir import Node, users
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop, Phase

# Multiply-adds after which a kernel pauses, so that Python can notice a Ctrl-C. The slowest kinds
# of work, float64 trigonometry and weights that stream from memory, take half a second for them.
_WORK_BETWEEN_PAUSES = 10**9
LEAST_TOKEN_COST = 1000
KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_MAX_LAUNCHES = 256


class NativeLoop:
    def __init__(self, loop: Loop, is_single_step: bool = False) -> None:
        self._plan = plan = self._planned(loop, is_single_step)
        self.loop = loop = plan.loop
        self.phases: Mapping[Node, Phase] = plan.phases
        self.address = self._compile(plan)
        self._kernel = KERNEL(self.address)
        self._workspace, self.split = Workspace(plan, host()), Splitter(plan)
        self._token_bytes = plan.memory.row_bytes["saved", "slot"]
        self._checkpoint_bytes = plan.memory.row_bytes["checkpoints", "none"]
        self._tile_rows = plan.tile_rows
        self._stores = not loop.is_backward and bool(loop.saved or plan.replayed)
        self.tensors = Tensors(plan)
        self._launches: dict[Hashable, Launch] = {}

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
        return tokens * self._token_bytes + checkpoints + SLACK + ORDER_BYTES

    def source(self) -> str:
        return emit_kernel(self._plan, host())

    def __call__(
        self, batch: Batch, inputs: Sequence[Tensor], shapes: Shapes, saved: Sequence[Tensor]
    ) -> Outcome:
        if not saved:
            return self.launch_for(batch, shapes)(batch, inputs)
        stored = in_plain_memory(saved[0])
        parts, lanes = order_of(stored, self.saved_bytes(batch.tokens, batch.sequences))
        if lanes != self._plan.lanes or not 1 <= parts <= batch.sequences:
            raise RuntimeError(SPOILED)
        return self.launch_for(batch, shapes, parts)(batch, inputs, stored.data_ptr())

    def launch_for(self, batch: Batch, shapes: Shapes, parts: int = 0) -> Launch:
        split = self.split(batch, parts)
        key = split, batch.reverse, *batch.counts, *shapes
        if launch := self._launches.get(key):
            return launch
        nbytes = self.saved_bytes(batch.tokens, batch.sequences)
        stored = (nbytes, bytes(Order(split[0], self._plan.lanes))) if self._stores else None
        launch = Launch(self._kernel, self.frame(batch, split), self.tensors, batch, shapes, stored)
        if not self.loop.ragged_axes:  # whose longest row sizes the workspace
            if len(self._launches) >= _MAX_LAUNCHES:
                self._launches.clear()
            self._launches[key] = launch
        return launch

    def frame(self, batch: Batch, split: Split) -> BlankFrame:
        axes, (parts, team) = self.loop.ragged_axes, split
        longest = max((int(np.diff(batch.ragged_axes[axis]).max()) for axis in axes), default=0)
        sizes = batch.sequences, self._slots(batch), longest
        nbytes = self._workspace.nbytes(*sizes, max(split) if self._plan.slices > 1 else parts)
        tiles = self.tokens_between_pauses(batch) // self._tile_rows + 1
        tensors = len(self._plan.memory.tensors)
        return BlankFrame((*sizes, parts, team, tiles, batch.reverse), tensors, axes, nbytes)

    def _slots(self, batch: Batch) -> int:
        """How many the schedule may have."""
        return batch.tokens

    def tokens_between_pauses(self, batch: Batch) -> int:
        return _WORK_BETWEEN_PAUSES // max(self.split.token_cost(batch), LEAST_TOKEN_COST)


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
