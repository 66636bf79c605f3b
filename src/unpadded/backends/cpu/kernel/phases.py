"""Emitting the functions of one phase: its tasks, over a range of slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unpadded.backends.cpu.codegen import INT, POINTER, Function, Module, Value
from unpadded.backends.cpu.kernel.footprints import Locate, Slice, footprints
from unpadded.backends.cpu.kernel.frame import Frame, Span, Workspace
from unpadded.backends.cpu.kernel.nests import emit_nest, start_reduction
from unpadded.backends.cpu.kernel.products import Products
from unpadded.backends.cpu.kernel.rows import Picks, Rows
from unpadded.backends.cpu.kernel.shifts import move_state
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.plan.fusion import MOST_STATEMENTS, Nest, Pass, Task, statements_in
from unpadded.backends.cpu.plan.in_place import is_update
from unpadded.backends.cpu.plan.statements import KernelPhase, Statement

_TASKS_IN_A_FUNCTION = 12  # LLVM's time grows faster than the size of a function


def emit_phase(
    module: Module, plan: KernelPlan, workspace: Workspace, phase: KernelPhase
) -> list[Function]:
    """The functions that make up a phase, to be called in turn."""
    groups: list[list[Task]] = []
    for task in plan.tasks[phase]:
        joined = [*groups[-1], task] if groups else []
        if (
            0 < len(joined) <= _TASKS_IN_A_FUNCTION
            and sum(map(statements_in, joined)) <= MOST_STATEMENTS
        ):
            groups[-1] = joined
        else:
            groups.append([task])
    functions, parameters = [], (POINTER, *[INT] * len(Span._fields))
    for number, tasks in enumerate(groups):
        functions.append(module.function(f"{phase.name.lower()}{number or ''}", *parameters))
        f = functions[-1]
        emit_tasks(Frame(f, f.args[0], plan, workspace), Span(*f.args[1:]), tasks, phase)
    return functions


def emit_tasks(frame: Frame, span: Span, tasks: Sequence[Task], phase: KernelPhase) -> None:
    passes, products = _Passes(Rows(frame, span), phase), Products(Rows(frame, span))
    for run in _independent_runs(tasks):
        if not isinstance(first := run[0], Statement):
            passes.emit(first)
        elif first.node.is_total:
            products.emit_total(first)
        else:
            products.emit(run)


def _independent_runs(tasks: Sequence[Task]) -> list[list[Any]]:
    """Neighbouring products that may be done in any order go together. All else is alone."""
    runs: list[list[Any]] = []
    for task in tasks:
        others = runs[-1] if runs and _is_product(task) and _is_product(runs[-1][0]) else None
        if others and all(_is_apart(task, other) for other in others):
            others.append(task)
        else:
            runs.append([task])
    return runs


def _is_product(task: Task) -> bool:
    return isinstance(task, Statement) and not task.node.is_total


def _is_apart(product: Any, earlier: Statement) -> bool:
    return all(read.array is not earlier.write.array for read in product.reads)


class _Passes:
    def __init__(self, rows: Rows, phase: KernelPhase) -> None:
        self.rows, self.frame, self.span = rows, rows.frame, rows.span
        self.f, self.plan = self.frame.f, self.frame.plan
        self.is_descending = self.plan.is_descending(phase)
        self.slice = Slice(self.span.slice, self.plan.slices if phase.is_stepped else 1)

    def emit(self, passes: Sequence[Pass]) -> None:
        f, progress = self.f, self.frame.scratch(self.span.part)
        with f.loop(self.span.stop - self.span.start) as at:
            slot = self.span.stop - 1 - at if self.is_descending else self.span.start + at
            picks = self.rows.picks(slot)
            for axis, nests in passes:
                for nest in nests:
                    self._prefetch_next_token(nest, slot)
                    self._start_reductions(nest, self.rows.locator(picks), ["pool"])
                first, length = self.rows.positions(axis, picks) if axis else (0, 1)
                with f.loop(length) as position:
                    for nest in nests:
                        self._move_states(nest, picks)
                        locate = self.rows.locator(picks, first, position)
                        self._start_reductions(nest, locate, ["reduce", "scatter"])
                        emit_nest(f, nest, locate, progress, self.slice)

    def _move_states(self, nest: Nest, picks: Picks) -> None:
        for node in (statement.node for statement in nest.statements if statement.moves_state):
            place = self.plan.memory.places[node]
            row = self.frame.buffer(place) + picks["sequence"] * place.pitch
            move_state(self.f, row, place, node.nbytes)

    def _start_reductions(self, nest: Nest, locate: Locate, kinds: Sequence[str]) -> None:
        """The first slice of a bundle starts what they all reduce into."""
        for statement in nest.statements:
            node, (at, slices) = statement.node, self.slice
            is_ongoing = node.is_total or is_update(node)
            if statement.reduction and node.kind in kinds and not is_ongoing:
                together = slices // self.plan.bundles if node in self.plan.outgoing else 1
                with self.f.when((at % together).eq(0)):
                    share = Slice(at / together, slices // together)
                    start_reduction(self.f, statement, locate(node), share)

    def _prefetch_next_token(self, nest: Nest, slot: Value) -> None:
        """A slice touches a little of each token, too far apart for the processor to guess."""
        if self.slice.of == 1:
            return
        last, written = self.frame.tokens - 1, {statement.write for statement in nest.statements}
        following = (slot - 1).at_least(0) if self.is_descending else (slot + 1).at_most(last)
        shape, found = footprints(nest, self.rows.locator(self.rows.picks(following)), self.slice)
        for access, footprint in found.items():
            if self.plan.memory.places[access.array].keyed_by in ("token", "slot", "tile"):
                footprint.prefetch(shape, for_writing=access in written)
