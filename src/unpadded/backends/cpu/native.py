"""The `native` backend: compiling a loop, and calling it."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpadded._torch import overrides_ops
from unpadded.backends.batch import Batch
from unpadded.backends.cpu import buffers, runtime
from unpadded.backends.cpu.codegen import TYPES
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.kernel import emit_kernel
from unpadded.backends.cpu.kernel.frame import SLACK, Header, Status, Workspace
from unpadded.backends.cpu.plan import Plan
from unpadded.backends.cpu.plan.memory import totals_in_order
from unpadded.backends.cpu.target import host
from unpadded.backends.cpu.threads import Split, Splitter
from unpadded.backends.invariants import Invariants, rows_of
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.ir.evaluate import division_error, index_error
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop, Phase

# Multiply-adds after which a kernel pauses, so that Python can notice a Ctrl-C. The slowest kinds
# of work, float64 trigonometry and weights that stream from memory, take half a second for them.
_WORK_BETWEEN_PAUSES = 10**9
_LEAST_TOKEN_COST = 1000
_Parts = ctypes.c_int64  # their number, which follows the saved bytes
_PARTS_BYTES = ctypes.sizeof(_Parts)


class NativeLoop:
    def __init__(self, loop: Loop) -> None:
        for node in loop.nodes:
            if node.dtype not in TYPES:
                deed = f"computes in {node.dtype}, which the native loop does not support"
                raise Refusal(deed, "Use float32 or float64")
        plan = Plan(loop)
        self.loop = loop = plan.loop
        self.phases: Mapping[Node, Phase] = plan.phases
        self._run = self._compile(plan)
        self._workspace, self._split = Workspace(plan, host()), Splitter(plan)
        self._saved_bytes = plan.memory.row_bytes.get(("saved", "slot"), 0)
        self._tile_rows, self._stores = plan.tile_rows, bool(loop.stored)

        # The kernel is given the inputs, then what it writes, then what is derived from the inputs.
        self._totals, self._first_sum = totals_in_order(loop), len(loop.states) + len(loop.emitted)
        self._written = [_Written.of(n, at) for at, n in enumerate([*loop.states, *loop.emitted])]
        for node in self._totals:
            at = self._first_sum + loop.sums.index(node) if node in loop.sums else None
            self._written.append(_Written.of(node, at))
        totals_start, tensors = len(loop.inputs) + self._first_sum, plan.memory.tensors
        assert tensors[totals_start : totals_start + len(self._totals)] == self._totals
        derived: list[Any] = tensors[totals_start + len(self._totals) :]
        self._prologue = Invariants(loop, derived) if derived else None
        self._epilogue = None if self._totals == loop.sums else Invariants(loop, loop.sums)

    def _compile(self, plan: Plan) -> Callable[[int], int]:
        try:
            imports = runtime.torch_symbols() | runtime.scheduler().addresses
            for dtype in {s.node.dtype for s in plan.statements if s.is_product}:
                imports |= runtime.products(TYPES[dtype]).addresses
            self._library = Library(emit_kernel(plan, host()), ["run"], imports)
        except (OSError, RuntimeError, AttributeError) as error:
            raise Refusal(f"cannot become native code on this system ({error})") from None
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self._library.addresses["run"])

    def __call__(
        self,
        batch: Batch,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        saved: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        tensors = []
        for tensor, node in zip(inputs, self.loop.inputs, strict=True):
            # The kernel reads memory by these numbers, and checks nothing itself.
            if tensor.dtype is not node.dtype or tensor.numel() != rows_of(node, batch) * node.size:
                raise RuntimeError(
                    f"{node.attr} has changed its shape or dtype since the scan began."
                )
            tensors.append(_in_plain_memory(tensor))
        derived = self._prologue(batch, tensors, {}) if self._prologue else ()
        results = []
        for node, at, like, is_added_to in self._written:
            shape = (rows_of(node, batch), node.size) if at is None else shapes[at]
            result = like.new_empty(*shape) if shape else like.new_empty(())  # the quickest form
            results.append(result.zero_() if is_added_to else result)

        size, stored, parts = batch.tokens * self._saved_bytes + SLACK, [], 0
        if saved:
            saved, parts = _unpack(saved[0], size, batch)
        split = self._split(batch, parts)
        if self._stores:
            saved = stored = [buffers.lend(size + _PARTS_BYTES)]
            _Parts.from_address(stored[0].data_ptr() + size).value = split.parts
        self._launch(batch, split, [*tensors, *results, *map(Tensor.contiguous, derived)], saved)

        if self._epilogue:
            first = self._first_sum
            totals = dict(zip(self._totals, results[first:], strict=True))
            sums = zip(self._epilogue(batch, tensors, totals), shapes[first:], strict=True)
            results[first:] = [t if t.shape == shape else t.reshape(shape) for t, shape in sums]
        return results, stored

    def _launch(
        self, batch: Batch, split: Split, tensors: list[Tensor], saved: Sequence[Tensor]
    ) -> None:
        addresses, longest_memory = list(map(Tensor.data_ptr, tensors)), 0
        for memory in self.loop.memories:
            addresses.append(batch.memories[memory].ctypes.data)
            longest_memory = max(longest_memory, int(np.diff(batch.memories[memory]).max()))
        tile_cost = max(self._split.token_cost(batch), _LEAST_TOKEN_COST) * self._tile_rows
        tiles = _WORK_BETWEEN_PAUSES // tile_cost + 1

        sizes = batch.sequences, batch.tokens, longest_memory, split.parts
        workspace = buffers.take(self._workspace.nbytes(*sizes))
        regions = saved[0].data_ptr() if saved else 0, workspace.address
        header = 0, 0, 0, 0, *sizes, split.team, tiles, batch.reverse, *regions  # see `Header`
        frame = array("q", [*header, *addresses])
        frame.frombytes(batch.offsets.tobytes())
        while (status := self._run(frame.buffer_info()[0])) == Status.PAUSED:
            pass
        buffers.give_back(workspace)
        if status:
            fault = frame[Header.FAULT_INDEX], frame[Header.FAULT_BOUND]
            raise index_error(*fault) if status == Status.BAD_INDEX else division_error()


class _Written(NamedTuple):
    """A tensor that the kernel writes."""

    node: Node
    result: int | None  # the position of the result whose shape it has
    like: Tensor
    is_added_to: bool  # as a sum for each sequence is. All else is overwritten.

    @staticmethod
    def of(node: Node, result: int | None) -> _Written:
        like = torch.empty(0, dtype=node.dtype, device="cpu")
        return _Written(node, result, like, node.rate is Rate.SEQUENCE)


def _unpack(saved: Tensor, size: int, batch: Batch) -> tuple[list[Tensor], int]:
    """The saved bytes, and the number of parts that they are ordered by.

    They may have been through a hook, or be from a second forward pass on other threads.
    """
    if saved.dtype is torch.uint8 and saved.numel() == size + _PARTS_BYTES:
        saved = _in_plain_memory(saved)
        parts = _Parts.from_address(saved.data_ptr() + size).value
        if 1 <= parts <= batch.sequences:
            return [saved], parts
    raise RuntimeError(
        "What the scan saved for its backward pass has come back changed. A hook on saved "
        "tensors must return bytes as they were, and a recomputation must run the same step."
    )


def _in_plain_memory(tensor: Tensor) -> Tensor:
    if tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    if overrides_ops(type(tensor)):  # whose `copy_` may return another tensor without memory
        raise RuntimeError(
            f"A {type(tensor).__name__} has taken the place of a tensor that the scan saved. "
            'Native code cannot read it: pass backend="eager".'
        )
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
