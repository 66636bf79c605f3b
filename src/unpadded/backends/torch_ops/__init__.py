"""The `torch` backend: a staged loop in torch ops, on any device and in any dtype."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from unpadded._cached import cached
from unpadded.backends.batch import Batch, Outcome, Shapes, TimeMajor, rows_of
from unpadded.backends.invariants import Invariants, without_autocast
from unpadded.backends.torch_ops.running import Running, add_to_total
from unpadded.backends.torch_ops.steps import Steps
from unpadded.compiler.ir import Node, Rate, ancestors
from unpadded.compiler.ir.evaluate import Rows, Values, compute, flat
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

    def run(self, values: Values, running: Running) -> None:
        compute(self.steps, values, running.rows)
        for node in self.totals:
            add_to_total(node, running, *(values[arg] for arg in node.args))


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
        self, batch: Batch, inputs: Sequence[Tensor], shapes: Shapes, saved: Sequence[Tensor]
    ) -> Outcome:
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
            slots = Running(Rows(batch.tokens, batch.device), {0: layout.sequences}, totals)
            self._before.run(values, slots)
            last = self._run_steps(layout, first, fixed, values, totals)
            self._after.run(values, slots)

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
        return self._steps(layout, first, fixed, values, totals)

    @cached
    def _steps(self) -> Steps:
        return Steps(self.loop, self._during.reads, self._collected, self._during.totals)
