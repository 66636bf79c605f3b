"""The `torch` backend: a staged loop in torch ops, on any device and in any dtype."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from unpadded.backends.batch import Batch, TimeMajor, rows_of
from unpadded.backends.invariants import Invariants, without_autocast
from unpadded.compiler.ir import Node, Rate, ancestors
from unpadded.compiler.ir.evaluate import Rows, Values, arguments, compute, flat, sum_over_rows
from unpadded.compiler.stage import Loop, Phase
from unpadded.compiler.stage.listing import list_loop


class _Block:
    """The work of one phase, and the values that it takes from elsewhere."""

    def __init__(self, loop: Loop, work: Sequence[Node], wanted: Iterable[Node]) -> None:
        self.totals = [node for node in work if node.is_total]
        roots = [*(n for n in work if not n.is_total), *(a for n in self.totals for a in n.args)]
        roots += wanted
        is_mine = set(work).union(
            node for node in loop.nodes if node.kind == "view" and node.varies
        )
        self.steps = ancestors(roots, set(loop.nodes) - is_mine)
        args = [*roots, *(arg for node in self.steps for arg in node.args)]
        self.reads = [node for node in dict.fromkeys(args) if node not in is_mine]

    def run(self, values: Values, rows: Rows, places: Mapping[int, Tensor], totals: Values) -> None:
        """`places[0]` has the sequence of each row, and `places[axis]` each position's own."""
        compute(self.steps, values, rows)
        for node in self.totals:
            args = arguments(node, values, rows)
            if node.rate is Rate.SEQUENCE:
                totals[node].index_add_(0, places[node.ragged_axis], flat(args[0]))
            else:
                totals[node] += sum_over_rows(node, *args)


class TorchLoop:
    def __init__(self, loop: Loop) -> None:
        # All that can leave the loop does, since every op in it is paid for at every step.
        phase_of = loop.phases(lambda node: True)
        self.loop = loop
        self.phases: Mapping[Node, Phase] = phase_of
        before, during, after = ([n for n in phase_of if phase_of[n] is p] for p in Phase)
        self._after = _Block(loop, after, [*loop.emitted, *loop.stored])
        stepped = {*during, *loop.states}
        self._collected = [n for n in self._after.reads if n in stepped]
        self._during = _Block(loop, during, [*loop.next_states, *self._collected])
        self._before = _Block(loop, before, [])
        reads = (*self._before.reads, *self._during.reads, *self._after.reads)
        self._fixed = [node for node in dict.fromkeys(reads) if not node.varies]
        self._prologue, self._epilogue = Invariants(loop, self._fixed), Invariants(loop, loop.sums)

    def source(self) -> str:
        return list_loop(self.loop, self.phases)

    def __call__(
        self,
        batch: Batch,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        saved: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        loop = self.loop
        layout, given = batch.time_major, dict(zip(loop.inputs, inputs, strict=True))
        fixed = dict(zip(self._fixed, self._prologue(batch, inputs, {}), strict=True))
        totals = {
            node: torch.zeros(
                rows_of(node, batch), node.size, dtype=node.dtype, device=batch.device
            )
            for node in loop.totals
        }
        values = dict(zip(loop.saved, saved, strict=False))
        outside = {*self._before.reads, *self._after.reads}
        for node in outside.union(self._during.reads) - values.keys():
            if node.kind == "input" and node.rate is Rate.TOKEN:
                values[node] = given[node].reshape(batch.tokens, node.size)[layout.tokens]
            elif node.rate is Rate.SEQUENCE and node in outside:
                values[node] = fixed[node][layout.sequences]
            elif node.rate <= Rate.WEIGHT:
                values[node] = fixed[node]
        first = [given[n].reshape(batch.sequences, n.size)[layout.order] for n in loop.states]

        with without_autocast(batch.device):
            slots = Rows(batch.tokens, batch.device)
            self._before.run(values, slots, {0: layout.sequences}, totals)
            last = self._run_steps(layout, first, fixed, values, totals)
            self._after.run(values, slots, {0: layout.sequences}, totals)

        rows = [*last, *(flat(values[node], batch.tokens) for node in loop.emitted)]
        orders = [layout.ranks] * len(last) + [layout.slots] * len(loop.emitted)
        results = [t.reshape(s)[order] for t, order, s in zip(rows, orders, shapes, strict=False)]
        sums = self._epilogue(batch, inputs, totals)
        results += [t.reshape(shape) for t, shape in zip(sums, shapes[len(rows) :], strict=True)]
        return results, [flat(values[node], batch.tokens) for node in loop.stored]

    def _run_steps(
        self, layout: TimeMajor, first: list[Tensor], fixed: Values, values: Values, totals: Values
    ) -> list[Tensor]:
        """Adds to `values` what is needed after the loop, and returns the last states."""
        loop, block = self.loop, self._during
        weights = {node: fixed[node] for node in block.reads if node.rate <= Rate.WEIGHT}
        orders = {0: layout.order} | {at: m.positions for at, m in layout.ragged_axes.items()}
        statics = {
            n: fixed[n][orders[n.ragged_axis]] for n in block.reads if n.rate is Rate.SEQUENCE
        }
        hoisted = {
            n: flat(values[n], len(layout.slots)) for n in block.reads if n.rate is Rate.TOKEN
        }
        steps = list(zip(accumulate(layout.sizes), layout.sizes, strict=True))
        direction = -1 if loop.is_backward else 1

        states = [_State(initial) for initial in first]
        collected: dict[Node, list[Tensor]] = {node: [] for node in self._collected}
        for stop, rows in steps[::direction]:
            counts = {0: rows} | {at: m.counts[rows] for at, m in layout.ragged_axes.items()}
            owners = {at: m.owners[: counts[at]] for at, m in layout.ragged_axes.items()}
            step = weights | {
                node: value[: counts[node.ragged_axis]] for node, value in statics.items()
            }
            step |= {node: value[stop - rows : stop] for node, value in hoisted.items()}
            step |= {
                node: state.take(rows) for node, state in zip(loop.states, states, strict=True)
            }
            places = {at: order[: counts[at]] for at, order in orders.items()}
            block.run(step, Rows(rows, layout.order.device, owners), places, totals)
            for state, node in zip(states, loop.next_states, strict=True):
                state.running = flat(step[node], rows)
            for node, pieces in collected.items():
                pieces.append(flat(step[node], rows))
        values |= {node: torch.cat(pieces[::direction]) for node, pieces in collected.items()}
        return [state.last() for state in states]


class _State:
    """One state of all the sequences, longest first. Those that are running are a prefix."""

    def __init__(self, initial: Tensor) -> None:
        self.running, self._waiting = initial[:0], initial
        self._finished: list[Tensor] = []

    def take(self, rows: int) -> Tensor:
        joining = rows - len(self.running)
        if joining > 0:
            self.running = torch.cat([self.running, self._waiting[:joining]])
            self._waiting = self._waiting[joining:]
        elif joining < 0:
            self._finished.append(self.running[rows:].clone())
            self.running = self.running[:rows]
        return self.running

    def last(self) -> Tensor:
        return torch.cat([self.running, *reversed(self._finished), self._waiting])
