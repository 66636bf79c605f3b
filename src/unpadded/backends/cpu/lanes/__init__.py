"""Filling a vector's lanes with sequences, when a row is too narrow to fill them by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
from torch import Tensor

from unpadded.backends.batch import Batch, Outcome, Shapes, rows_of
from unpadded.backends.cpu.lanes.widen import is_narrow, saves_little, widened
from unpadded.backends.cpu.launch import order_of
from unpadded.backends.cpu.native import NativeLoop
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.plan.lanes import LANES
from unpadded.backends.cpu.plan.memory import pitch_of
from unpadded.backends.cpu.tensors import Epilogue, in_plain_memory
from unpadded.backends.invariants import Invariants
from unpadded.compiler.stage import Loop

LEAST_TOKENS = 2**12  # that repay a second kernel's Python
LEAST_BUSY_LANES = LANES // 2  # on average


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
        self, batch: Batch, inputs: Sequence[Tensor], shapes: Shapes, saved: Sequence[Tensor]
    ) -> Outcome:
        if batch.tokens < LEAST_TOKENS or not self._goes_in_lanes(batch, saved):
            return super().__call__(batch, inputs, shapes, saved)
        if not self._wide:
            with self._compiling():
                self._wide = self._wide or _WideLoop(self._given, self.saved_bytes)
        inputs = self.tensors.checked(inputs, self.tensors.reads(batch))
        return self._wide(batch, inputs, shapes, saved)

    def _goes_in_lanes(self, batch: Batch, saved: Sequence[Tensor]) -> bool:
        """A backward pass has to read what was saved in the order that it was written."""
        nbytes = self.saved_bytes(batch.tokens, batch.sequences)
        if not (order_of(in_plain_memory(saved[0]), nbytes)[1] > 1 if saved else self._is_narrow):
            return False
        slots = int(np.sort(batch.lengths)[::-LANES].sum())  # each group's longest
        return slots * LEAST_BUSY_LANES <= batch.tokens


class _WideLoop(NativeLoop):
    """It takes and returns the tensors of the narrow loop."""

    def __init__(self, narrow: Loop, saved_bytes: Callable[[int, int], int]) -> None:
        wide, reads = widened(narrow)
        super().__init__(wide)
        self._saved_bytes = saved_bytes
        statics = [node for node in reads if node not in narrow.inputs]
        self._positions = list(map([*narrow.inputs, *statics].index, reads))
        self._prologue = Invariants(narrow, statics) if statics else None
        self._epilogue = None if narrow.totals == narrow.sums else Epilogue(narrow, narrow.totals)

    def _planned(self, loop: Loop, is_single_step: bool) -> KernelPlan:
        return KernelPlan(loop, lanes=LANES)

    def saved_bytes(self, tokens: int, sequences: int) -> int:
        return self._saved_bytes(tokens, sequences)

    def _slots(self, batch: Batch) -> int:
        """`LanedLoop` passes on no batch that needs more."""
        return batch.tokens // LEAST_BUSY_LANES

    def __call__(
        self, batch: Batch, inputs: Sequence[Tensor], shapes: Shapes, saved: Sequence[Tensor]
    ) -> Outcome:
        known = [*inputs, *self._prologue(batch, inputs, {})] if self._prologue else inputs
        reads = [known[at] for at in self._positions]
        if not (epilogue := self._epilogue):
            return super().__call__(batch, reads, shapes, saved)
        sizes = [*shapes[: epilogue.first], *((rows_of(n, batch), n.size) for n in epilogue.totals)]
        written, stored = super().__call__(batch, reads, sizes, saved)
        return epilogue(batch, inputs, written, shapes), stored
