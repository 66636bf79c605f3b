"""Emitting the functions of one phase: its tasks, over a range of slots."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from unpadded.backends.cpu.codegen import BFLOAT16, INT, POINTER, TYPES, Function, Module, Value
from unpadded.backends.cpu.kernel.footprints import Locate, Slice, footprints
from unpadded.backends.cpu.kernel.frame import Frame, Header, Span, Workspace
from unpadded.backends.cpu.kernel.nests import emit_nest, start_reduction
from unpadded.backends.cpu.kernel.shifts import move_state, state_in
from unpadded.backends.cpu.kernel.weights import Panels, emit_for_each_form
from unpadded.backends.cpu.kernel.words import pair_rows
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.plan.fusion import MOST_STATEMENTS, Nest, Pass, Task, statements_in
from unpadded.backends.cpu.plan.in_place import is_update
from unpadded.backends.cpu.plan.memory import Index
from unpadded.backends.cpu.plan.statements import Access, KernelPhase, Result, Statement
from unpadded.backends.cpu.runtime.gemm import TILE_ROWS, Product, panel_width
from unpadded.compiler.ir import Node

_LONG_SUM = 32  # terms that repay loading and storing a tile of the total
_TASKS_IN_A_FUNCTION = 12  # LLVM's time grows faster than the size of a function
_Picks = dict[Index, Value | int]  # a token's row in each kind of buffer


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
    emitter = _Phase(frame, span, phase)
    for run in _independent_runs(tasks):
        if not isinstance(first := run[0], Statement):
            emitter.passes(first)
        elif first.node.is_total:
            emitter.total_product(first)
        else:
            emitter.products(run)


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


def total_buffer(frame: Frame, node: Node, part: Value) -> Value:
    """Where a part sums its share of a total over all tokens."""
    result, own = frame.plan.memory.places[node], frame.plan.own_totals[node]
    return part.eq(0).select(frame.buffer(result), frame.buffer(own, part))


def starts_itself(total: Node) -> bool:
    """Whether a part's first tokens overwrite its share of `total`, which saves clearing it."""
    return total.kind == "contract" and not total.domain


class _Axis(NamedTuple):
    """An axis that the operands of a product run along, and their strides on it in bytes."""

    extent: Value | int
    first: int
    second: int


class _Phase:
    def __init__(self, frame: Frame, rows: Span, phase: KernelPhase) -> None:
        self.f, self.frame, self.plan = frame.f, frame, frame.plan
        self.is_descending = self.plan.is_descending(phase)
        slices = self.plan.slices if phase.is_stepped else 1
        self.part, self.rows, self.slice = rows.part, rows, Slice(rows.slice, slices)
        self.is_odd = (rows.step + frame.address[Header.ROUND]) & 1

    def passes(self, passes: Sequence[Pass]) -> None:
        f, progress = self.f, self.frame.scratch(self.part)
        with f.loop(self.rows.stop - self.rows.start) as at:
            slot = self.rows.stop - 1 - at if self.is_descending else self.rows.start + at
            picks = self._picks(slot)
            for axis, nests in passes:
                for nest in nests:
                    self._prefetch_next_token(nest, slot)
                    self._start_reductions(nest, self._locator(picks), ["pool"])
                first, length = self._span(axis, picks) if axis else (0, 1)
                with f.loop(length) as position:
                    for nest in nests:
                        self._move_states(nest, picks)
                        locate = self._locator(picks, first, position)
                        self._start_reductions(nest, locate, ["reduce", "scatter"])
                        emit_nest(f, nest, locate, progress, self.slice)

    def _move_states(self, nest: Nest, picks: _Picks) -> None:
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
        shape, found = footprints(nest, self._locator(self._picks(following)), self.slice)
        for access, footprint in found.items():
            if self.plan.memory.places[access.array].keyed_by in ("token", "slot", "tile"):
                footprint.prefetch(shape, for_writing=access in written)

    def _picks(self, slot: Value) -> _Picks:
        tables = self.frame.tables
        return {
            "token": tables.tokens[slot],
            "sequence": tables.sequences[slot],
            "slot": slot,
            "tile": slot - self.rows.tile,
            "segment": slot - tables.first_slots[self.rows.step],
            "step": slot - self.rows.start,
            "none": 0,
        }

    def _span(self, axis: int, picks: _Picks) -> tuple[Value, Value]:
        """Where a sequence's positions start in the whole ragged axis, and how many it has."""
        offsets = self.frame.offsets(axis)
        first = offsets[picks["sequence"]]
        return first, offsets[picks["sequence"] + 1] - first

    def _locator(self, picks: _Picks, first: Value | int = 0, position: Value | int = 0) -> Locate:
        frame, plan = self.frame, self.plan

        def locate(array: Node | Result) -> Value | None:
            if isinstance(array, Node) and array in plan.tile_totals:
                return frame.buffer(plan.tile_totals[array], self.part)
            if isinstance(array, Node) and array in plan.own_totals:
                return total_buffer(frame, array, self.part)
            if (place := plan.memory.places.get(array)) is None:
                return None
            row = picks[place.keyed_by]
            if place.ragged_axis:
                row = position + (first if place.region == "tensor" else row * frame.longest_axis)
            offset = (row + place.rows_ahead) * place.pitch
            if not place.slice_bytes:
                return state_in(frame.buffer(place, self.part) + offset, place)
            # Where the whole row would start, if the other slices were there too.
            offset = self.rows.slice * -place.slice_bytes + offset
            return frame.buffer(place, self.rows.thread) + offset

        return locate

    @contextmanager
    def _runs_of_rows(self, axis: int) -> Iterator[tuple[Locate, Value]]:
        """The first row and the length of each run of rows that lie a fixed distance apart."""
        if not axis:
            yield self._locator(self._picks(self.rows.start)), self.rows.stop - self.rows.start
            return
        with self.f.loop(self.rows.stop, start=self.rows.start) as slot:
            picks = self._picks(slot)
            first, length = self._span(axis, picks)
            with self.f.when(length > 0):
                yield self._locator(picks, first), length

    def _matrices(
        self, access: Access, shape: Sequence[int], locate: Locate
    ) -> tuple[Value, int, list[int]]:
        """A row's address, the pitch of the rows, and the strides of `shape`, in bytes."""
        row = locate(access.array)
        assert isinstance(access.array, Node) and row is not None
        itemsize = access.array.dtype.itemsize
        strides = [stride * itemsize for stride in access.layout.strides_over(shape) or ()]
        pitch = self.plan.memory.places[access.array].pitch
        return row + access.layout.offset * itemsize, pitch, strides

    def _paired(
        self, rows: Value, access: Access, shape: Sequence[int], locate: Locate
    ) -> tuple[Value, int, list[int]]:
        """As `_matrices`, for a copy in which each row holds two, in words."""
        node, row = access.array, locate(access.array)
        assert isinstance(node, Node) and row is not None
        place, source = self.plan.pairs[node], (row, self.plan.memory.places[node].pitch)
        words = self.frame.buffer(place, self.part)
        pair_rows(self.f, source, (words, place.pitch), rows, node.size, BFLOAT16)
        strides = [4 * stride for stride in access.layout.strides_over(shape) or ()]
        return words + 4 * access.layout.offset, place.pitch, strides

    def products(self, statements: Sequence[Statement]) -> None:
        """Odd steps take them backwards, to start with the weights that are still in the cache."""
        with self.f.loop(len(statements)) as count:
            turn = self.is_odd.ne(0).select(len(statements) - 1 - count, count)
            for at, statement in enumerate(statements):
                with self.f.when(turn.eq(at)):
                    self._product(statement)

    def _product(self, statement: Statement) -> None:
        """`[rows, groups, m, k] @ [groups, k, n]`. Either the rows or `m` are the matrix's rows."""
        f, node = self.f, statement.node
        (groups, m, k, n), operand = node.contraction, node.args[0].dtype
        terms = node.dtype.itemsize // operand.itemsize  # in a word
        with self._runs_of_rows(node.domain) as (row, rows):
            a, a_pitch, (a_group, a_m, a_k) = self._matrices(
                statement.reads[0], (groups, m, k), row
            )
            assert not node.is_widening or a_k == operand.itemsize, "A word's terms lie together."
            c, c_pitch, (c_group, c_m, _) = self._matrices(statement.write, (groups, m, n), row)
            axes = [_Axis(rows, a_pitch, c_pitch), _Axis(m, a_m, c_m)]
            looped, height = axes if m >= TILE_ROWS else axes[::-1]
            with f.loop(groups) as group, f.loop(looped.extent) as at:

                def multiply(b: Panels) -> None:
                    Product(
                        a=a + group * a_group + at * looped.first,
                        b=b.address,
                        c=c + group * c_group + at * looped.second,
                        a_row=height.first,
                        a_term=a_k * terms,
                        b_term=b.term,
                        b_panel=b.panel,
                        c_row=height.second,
                        m=height.extent,
                        k=k // terms,
                        n=n,
                        accumulate=False,
                        is_descending=self.is_odd,
                        team=self.frame.address[Header.TEAM],
                    ).emit(f, b.routine, TYPES[operand])

                emit_for_each_form(self.frame, node, group, multiply)

    def _is_past_first_step(self) -> Value:
        tables, is_backward = self.frame.tables, self.plan.loop.is_backward
        origin = tables.first_slots[tables.first_steps[self.part + is_backward]]
        return origin.ne(self.rows.stop if is_backward else self.rows.start)

    def total_product(self, statement: Statement) -> None:
        """`[groups, m, k] @ [groups, k, n]`, summed over the rows. They or `k` are the terms."""
        f, node = self.f, statement.node
        (groups, m, k, n), itemsize = node.contraction, node.dtype.itemsize
        with self._runs_of_rows(node.domain) as (row, rows):
            operand = partial(self._paired, rows) if node.is_widening else self._matrices
            a, a_pitch, (a_group, a_m, a_k) = operand(statement.reads[0], (groups, m, k), row)
            b, b_pitch, (b_group, b_k, _) = operand(statement.reads[1], (groups, k, n), row)
            rows = (rows + 1) >> 1 if node.is_widening else rows
            axes = [_Axis(rows, a_pitch, b_pitch), _Axis(k, a_k, b_k)]
            looped, terms = axes if k >= _LONG_SUM else axes[::-1]
            with f.loop(groups) as group, f.loop(looped.extent) as at:
                accumulates = self._is_past_first_step() | at.ne(0) | (not starts_itself(node))
                Product(
                    a=a + group * a_group + at * looped.first,
                    b=b + group * b_group + at * looped.second,
                    c=total_buffer(self.frame, node, self.part) + group * (m * n * itemsize),
                    a_row=a_m,
                    a_term=terms.first,
                    b_term=terms.second,
                    b_panel=panel_width(f.target, itemsize) * itemsize,
                    c_row=n * itemsize,
                    m=m,
                    k=terms.extent,
                    n=n,
                    accumulate=accumulates.select(1, 0),
                    is_descending=False,
                    team=self.frame.address[Header.TEAM],
                ).emit(f, "gemm", TYPES[node.args[0].dtype])
