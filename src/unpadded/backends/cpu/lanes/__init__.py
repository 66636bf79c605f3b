"""Filling a vector's lanes with sequences, when a row is too narrow to fill them by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from unpadded.backends.batch import Batch, rows_of
from unpadded.backends.cpu import buffers
from unpadded.backends.cpu.lanes.groups import Groups, routines
from unpadded.backends.cpu.lanes.widen import is_narrow, saves_little, widened
from unpadded.backends.cpu.native import NativeLoop, order_of, refusing_without_llvm
from unpadded.backends.cpu.plan.memory import pitch_of
from unpadded.backends.cpu.runtime.interleave import LANES
from unpadded.backends.cpu.tensors import in_plain_memory
from unpadded.backends.invariants import Invariants
from unpadded.compiler.ir import Rate, build
from unpadded.compiler.stage import Loop

LEAST_TOKENS = 2**12  # that repay a second kernel's Python
LEAST_BUSY_LANES = LANES // 2  # on average
_MOST_TOKENS = 2**31  # since positions are int32

Shapes = Sequence[Sequence[int]]
Outcome = tuple[list[Tensor], list[Tensor]]


class LanedLoop(NativeLoop):
    """A narrow loop gets a second kernel, at the first batch that has enough sequences for it.

    That kernel is made under `compiling()`.
    """

    def __init__(self, loop: Loop, compiling: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(loop)
        self._given, self._compiling, self._is_narrow = loop, compiling, is_narrow(loop)
        self._wide: _WideLoop | None = None
        if saves_little(loop):  # room for either kernel's, since a graph has to know the size
            group_bytes = sum(pitch_of(node.nbytes * LANES) for node in loop.saved)
            self._token_bytes = max(self._token_bytes, -(-group_bytes // LEAST_BUSY_LANES))

    def __call__(
        self,
        batch: Batch,
        inputs: Sequence[Tensor],
        shapes: Shapes,
        saved: Sequence[Tensor],
        nbytes: int = 0,
    ) -> Outcome:
        nbytes = self.saved_bytes(batch.tokens, batch.sequences)
        if batch.tokens < LEAST_TOKENS or not (groups := self._groups(batch, saved, nbytes)):
            return super().__call__(batch, inputs, shapes, saved, nbytes)
        if not self._wide:
            with self._compiling():
                self._wide = self._wide or _WideLoop(self._given)
        inputs = self.tensors.checked(batch, inputs)
        return self._wide.run_groups(batch, groups, inputs, shapes, saved, nbytes)

    def _groups(self, batch: Batch, saved: Sequence[Tensor], nbytes: int) -> Groups | None:
        """A backward pass has to read what was saved in the order that it was written."""
        if saved:
            return Groups(batch) if order_of(in_plain_memory(saved[0]), nbytes)[1] > 1 else None
        if (
            not self._is_narrow
            or batch.sequences < LEAST_BUSY_LANES
            or batch.tokens >= _MOST_TOKENS
        ):
            return None
        groups = Groups(batch)
        return groups if groups.batch.tokens * LEAST_BUSY_LANES <= batch.tokens else None


class _WideLoop(NativeLoop):
    lanes = LANES

    def __init__(self, narrow: Loop) -> None:
        self._narrow, (wide, self._reads) = narrow, widened(narrow)
        super().__init__(wide)
        self.tensors.allocate = buffers.lend_as  # none of them reaches the caller
        self._statics = [node for node in self._reads if node.rate is Rate.SEQUENCE]
        self._prologue = Invariants(narrow, self._statics)
        self._epilogue = Invariants(narrow, narrow.sums)
        # An emitted value is placed like an input for each token, whatever it depends on.
        emitted = [build.placeholder("y", n.size, n.dtype, Rate.TOKEN) for n in narrow.emitted]
        self._writes = [*narrow.states, *emitted, *narrow.totals]
        with refusing_without_llvm():
            for node in (*self._reads, *self._writes):
                routines(node.dtype.itemsize)

    def run_groups(
        self,
        batch: Batch,
        groups: Groups,
        inputs: Sequence[Tensor],
        shapes: Shapes,
        saved: Sequence[Tensor],
        nbytes: int,
    ) -> Outcome:
        narrow, writes = self._narrow, self._writes
        statics = map(Tensor.contiguous, self._prologue(batch, inputs, {}))
        values = dict(zip([*narrow.inputs, *self._statics], [*inputs, *statics], strict=True))
        grouped = [groups.interleave(node, values[node]) for node in self._reads]
        grouped += groups.clocks(narrow.is_backward)

        wide_shapes, states = list(map(groups.shape, writes)), len(narrow.states)
        wide_shapes.insert(states, (groups.batch.sequences, LANES))
        found, stored = self(groups.batch, grouped, wide_shapes, saved, nbytes)
        del found[states]

        first = len(writes) - len(narrow.totals)
        sizes = [*shapes[:first], *((rows_of(node, batch), node.size) for node in narrow.totals)]
        results = list(map(groups.deinterleave, writes, found, sizes))
        sums = self._epilogue(batch, inputs, dict(zip(narrow.totals, results[first:], strict=True)))
        return results[:first] + list(map(Tensor.reshape, sums, shapes[first:])), stored
