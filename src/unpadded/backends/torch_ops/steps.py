"""Running the steps of a loop. All memory is allocated, and all indices sent, before the first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded._torch import below_autograd
from unpadded.backends.batch import TimeMajor
from unpadded.backends.torch_ops.instructions import Argument, Operand, StepBuffer, StepInstructions
from unpadded.backends.torch_ops.reuse import reusing_buffers
from unpadded.backends.torch_ops.running import Running
from unpadded.backends.torch_ops.step_function import StepFunction
from unpadded.backends.torch_ops.storage import EndToEnd, Recurring, States, Storage
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.ir.evaluate import Rows, Values, flat
from unpadded.compiler.stage import Loop


class Steps:
    """They read the `given` nodes, add to the `totals`, and keep each token's `collected` ones."""

    def __init__(
        self, loop: Loop, given: Sequence[Node], collected: Sequence[Node], totals: Sequence[Node]
    ) -> None:
        step = StepInstructions(loop, given, collected, totals)
        self.states, self.given = loop.states, set(given)
        self.collected = {node: step.buffers[node] for node in collected}
        lasting = {*map(StepBuffer, (*given, *loop.states)), *self.collected.values()}
        lasting.update(StepBuffer(state, "next") for state in loop.states)
        self.function = StepFunction(reusing_buffers(step.instructions, lasting))
        self.direction = -1 if loop.is_backward else 1

    def __call__(
        self, layout: TimeMajor, first: list[Tensor], fixed: Values, values: Values, totals: Values
    ) -> list[Tensor]:
        """Adds what is collected to `values`, and returns the last states."""
        memory = _Memory(self, layout, first, values | fixed, totals)
        with below_autograd():
            self.function.run(map(memory.column, self.function.arguments))
        values |= {node: memory.of_each_token(buffer) for node, buffer in self.collected.items()}
        return [states.last(blocks) for states, blocks in memory.states.values()]


class _Memory:
    def __init__(
        self, steps: Steps, layout: TimeMajor, first: list[Tensor], given: Values, totals: Values
    ) -> None:
        self._steps, self._layout, self._given, self._totals = steps, layout, given, totals
        self._device, self._kept = layout.order.device, set(steps.collected.values())
        sizes, axes = np.array(layout.sizes, np.int64), layout.ragged_axes
        self._orders = {0: layout.order} | {at: axis.positions for at, axis in axes.items()}
        counts = {0: sizes} | {at: np.array(axis.counts)[sizes] for at, axis in axes.items()}
        self._prefixes = {at: Recurring(n * 0, n, steps.direction) for at, n in counts.items()}
        self._tokens = EndToEnd(sizes, steps.direction)
        self._storages: dict[StepBuffer, Storage] = {}

        kinds = cache(partial(States, sizes, len(layout.order), steps.direction, self._device))
        self.states: dict[Node, tuple[States, Tensor]] = {}
        for node, initial in zip(steps.states, first, strict=True):
            old, new = StepBuffer(node), StepBuffer(node, "next")
            states = kinds(old in self._kept or new in self._kept)
            self.states[node] = states, (blocks := states.allocate(initial))
            self._storages[old] = Storage(blocks, states.read, states.rows)
            self._storages[new] = Storage(blocks, states.written, states.rows)

    def column(self, argument: Argument) -> Iterable[Any]:
        if isinstance(argument, Operand):
            return self._storage(argument.buffer).column(argument)
        return map(cache(self._running), self._layout.sizes[:: self._steps.direction])

    def of_each_token(self, buffer: StepBuffer) -> Tensor:
        if buffer.node not in self.states:
            return self._storage(buffer).tensor
        states, blocks = self.states[buffer.node]
        return states.of_each_token(blocks, buffer.role == "next")

    def _storage(self, buffer: StepBuffer) -> Storage:
        if buffer not in self._storages:
            self._storages[buffer] = self._allocate(buffer)
        return self._storages[buffer]

    def _allocate(self, buffer: StepBuffer) -> Storage:
        node, axis = buffer.node, buffer.spread_axis or buffer.node.ragged_axis
        tokens, prefixes, order = len(self._layout.slots), self._prefixes[axis], self._orders[axis]
        if node.rate <= Rate.WEIGHT:
            return Storage(self._given[node].contiguous(), prefixes, order.shape[0])
        if node in self._steps.given and not buffer.spread_axis:
            if node.varies:
                return Storage(flat(self._given[node], tokens).contiguous(), self._tokens, tokens)
            return Storage(self._given[node][order].contiguous(), prefixes, order.shape[0])
        rows, spans = (tokens, self._tokens) if buffer in self._kept else (order.shape[0], prefixes)
        tensor = torch.empty(rows, node.size, dtype=node.dtype, device=self._device)
        return Storage(tensor, spans, rows)

    def _running(self, rows: int) -> Running:
        axes = self._layout.ragged_axes
        counts = {0: rows} | {at: axis.counts[rows] for at, axis in axes.items()}
        owners = {at: axis.owners[: counts[at]] for at, axis in axes.items()}
        places = {at: order[: counts[at]] for at, order in self._orders.items()}
        return Running(Rows(rows, self._device, owners), places, self._totals)
