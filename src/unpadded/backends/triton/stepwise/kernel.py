"""The source of a kernel that does part of one step, for all the running rows.

The token of rank `r` is in slot `first_slot + r`. A kernel of one stage has a program for each
block of columns of each row. One of several stages has a program for each row, which goes through
the columns itself: only the threads of one program can wait for each other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from unpadded.backends.triton import tiles
from unpadded.backends.triton.arithmetic import Arithmetic
from unpadded.backends.triton.elementwise import nearest
from unpadded.backends.triton.jit import STEP_PARAMETER
from unpadded.backends.triton.source import Source
from unpadded.backends.triton.stepwise.elements import Elements, Lanes
from unpadded.backends.triton.stepwise.nests import StepNest, Store
from unpadded.backends.triton.stepwise.plan import Array, Stage, StepPlan
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.ir.maps import REDUCTIONS

_WARPS = 4


class StepKernel:
    """Its parameters are `faults`, the `arrays`, and `first_slot`. A row has `blocks` programs."""

    def __init__(
        self, name: str, plan: StepPlan, stages: Sequence[Sequence[StepNest]], checks: list[Node]
    ) -> None:
        self.name, self._plan = name, plan
        self.arrays: dict[Array, str] = {}
        self.blocks = max(nest.blocks for nest in stages[0]) if len(stages) == 1 else 1
        self._source = source = Source()
        self._arithmetic = Arithmetic(source, checks)
        source.line(f"rank = (tl.program_id(0) // {self.blocks}).to(tl.int64)")
        source.line(f"block = tl.program_id(0) % {self.blocks}")
        source.line(f"slot = {STEP_PARAMETER} + rank")
        for at, nests in enumerate(stages):
            if at:
                source.line("tl.debug_barrier()")
            for nest in nests:
                self._write(nest)
        self.parameters = {"faults": torch.int64}
        self.parameters |= {name: array.dtype for array, name in self.arrays.items()}
        header = f"def {name}({', '.join(self.parameters)}, {STEP_PARAMETER}):"
        self.text = "\n".join([header, *source.lines, ""])

    def options(self) -> dict[str, int | str]:
        return {"num_warps": _WARPS, "num_stages": 1}

    def _write(self, nest: StepNest) -> None:
        source, (width, _) = self._source, nest.tile
        with ExitStack() as stack:
            if self.blocks == 1:
                first = stack.enter_context(source.chunks(nest.size, width, "column"))
            else:
                first = f"block{'.to(tl.int64)' * self._plan.is_huge} * {width}"
                if nest.blocks < self.blocks:
                    stack.enter_context(source.block(f"if block < {nest.blocks}"))
            columns = source.let(f"{first} + {self._counter(width)}")
            live = (source.let(f"{columns} < {nest.size}"),) if nest.size % width else ()
            lanes = Lanes(columns, live)
            values = self._folds(nest, lanes) if nest.terms > 1 else self._maps(nest, lanes)
            for store, value in zip(nest.stores, values, strict=True):
                self._store(store, value, lanes)

    def _maps(self, nest: StepNest, lanes: Lanes) -> list[str]:
        elements = self._elements(nest.stage, f"[{nest.tile[0]}]")
        return [elements.at(store.node, lanes) for store in nest.stores]

    def _folds(self, nest: StepNest, lanes: Lanes) -> Iterator[str]:
        """Each lane folds its own terms, and the lanes are combined once, at the end."""
        source, arithmetic, (width, depth) = self._source, self._arithmetic, nest.tile
        dims = f"[{width}, {depth}]"
        elements = self._elements(nest.stage, dims)
        folds = [(store.node, _op_of(store.node)) for store in nest.stores]
        partials = [source.variable(elements.identity(op, node)) for node, op in folds]
        columns = source.let(f"tl.broadcast_to({lanes.element}[:, None], {dims})")
        with source.chunks(nest.terms, depth) as start:
            numbers = f"({start} + {self._counter(depth)})[None, :]"
            numbers = source.let(f"tl.broadcast_to({numbers}, {dims})")
            inside = [f"{numbers} < {nest.terms}"] if nest.terms % depth else []
            live = (*(f"{condition}[:, None]" for condition in lanes.live), *inside)
            for (node, op), so_far in zip(folds, partials, strict=True):
                term = elements.term(node, Lanes(columns, live), numbers)
                term = source.where(inside, term, elements.identity(op, node))
                combined = arithmetic.apply(REDUCTIONS[op], node.dtype, so_far, term)
                source.line(f"{so_far} = {combined}")
        for (node, op), terms in zip(folds, partials, strict=True):
            yield source.let(nearest(arithmetic.fold(op, node.dtype, terms, dims, 1), node.dtype))

    def _store(self, store: Store, value: str, lanes: Lanes) -> None:
        address = f"{self._row(store.array)} + {tiles.through(store.layout, lanes.element)}"
        mask = f", {tiles.all_of(lanes.live)}" if lanes.live else ""
        if store.array.kind == "share":
            value = f"tl.load({address}{mask}) + {value}"
        self._source.line(f"tl.store({address}, {value}{mask})")

    def _elements(self, stage: Stage, dims: str) -> Elements:
        return Elements(self._source, self._arithmetic, partial(self._address, stage), dims)

    def _address(self, stage: Stage, node: Node) -> str | None:
        return self._row(self._plan.homes[node]) if self._plan.is_loaded(node, stage) else None

    def _row(self, array: Array) -> str:
        name = self.arrays.setdefault(array, f"{array.kind}{len(self.arrays)}")
        if array.kind == "given" and array.node.rate <= Rate.WEIGHT:
            return name
        return f"{name} + {'slot' if array.is_by_slot else 'rank'} * {array.node.size}"

    def _counter(self, extent: int) -> str:
        return f"tl.arange(0, {extent})" + (".to(tl.int64)" if self._plan.is_huge else "")


def _op_of(fold: Node) -> str:
    if fold.kind == "contract":
        return "sum"
    return fold.reduction.op if fold.kind == "reduce" else fold.scatter.op
