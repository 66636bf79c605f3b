"""How a call is shared among threads."""

from __future__ import annotations

from typing import TypeAlias

import torch

from unpadded.backends.batch import Batch
from unpadded.backends.cpu.plan import KernelPlan, cost_of

# Times are in multiply-adds.
_WAKING_A_THREAD = 100_000
_HANDING_OVER = 30_000  # a product, to threads that are waiting for it
_CACHED_BYTES = 2**19  # weights up to this size stay in a core's own cache


# The number of parts, each with a thread and sequences of its own, or else the size of the team
# that shares the products and the slices of the one part.
Split: TypeAlias = tuple[int, int]

ALONE = (1, 1)


class Splitter:
    def __init__(self, plan: KernelPlan) -> None:
        self._token = plan.cost()
        self._positions = {axis: plan.cost(axis) for axis in plan.loop.ragged_axes}
        products = [s for s in plan.statements if s.is_product and not s.domain]
        sliced = [s for s in plan.statements if s.phase.is_stepped and plan.slices > 1]
        self._shared = sum(map(cost_of, products + sliced))
        self._is_single_step = is_single = plan.is_single_step
        looped = [s.node.args[1] for s in products if is_single or s.phase.is_stepped]
        # Every step reads these weights, which takes as long as a few rows of arithmetic.
        streamed = sum(weight.nbytes for weight in looped)
        self._step = streamed // (4 if streamed <= _CACHED_BYTES else 2)
        self._forks, self._lanes = len(looped), plan.lanes

    def token_cost(self, batch: Batch) -> int:
        cost = self._token
        for axis, each in self._positions.items():
            cost += each * int(batch.ragged_axes[axis][-1]) // batch.sequences
        return cost

    def __call__(self, batch: Batch, parts: int = 0) -> Split:
        """A backward pass has to keep the `parts` of its forward pass."""
        if parts > 1:
            return parts, 1
        threads, token = torch.get_num_threads(), self.token_cost(batch)
        work = batch.tokens * token // self._lanes
        if threads == 1 or work < 2 * _WAKING_A_THREAD:
            return ALONE
        rows = batch.tokens if self._is_single_step else -(-batch.sequences // self._lanes)
        if parts == 1 or rows == 1:
            return (1, threads) if self._shared else ALONE
        parts = min(threads, rows, work // _WAKING_A_THREAD)
        if self._lanes > 1:  # a widened loop has no product for a team to share
            return parts, 1
        steps = 1 if self._is_single_step else batch.longest()
        by_rows = max(work / parts, steps * token) + steps * self._step
        shared = batch.tokens * self._shared + steps * self._step
        serial = work - batch.tokens * self._shared + steps * self._forks * _HANDING_OVER
        # Operands and results cross between the cores' caches at every product.
        by_columns = 1.15 * shared / threads + serial
        return (1, threads) if by_columns < by_rows else (parts, 1)
