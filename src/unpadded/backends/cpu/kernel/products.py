"""Emitting the calls of `gemm` that do a phase's products, for all the rows at hand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from unpadded.backends.cpu.codegen import BFLOAT16, BYTE, TYPES, Function, Value
from unpadded.backends.cpu.codegen.elementwise import fold
from unpadded.backends.cpu.kernel.footprints import Locate
from unpadded.backends.cpu.kernel.frame import Header
from unpadded.backends.cpu.kernel.nests import in_vectors
from unpadded.backends.cpu.kernel.rows import Rows, total_buffer
from unpadded.backends.cpu.kernel.weights import Panels, emit_for_each_form
from unpadded.backends.cpu.kernel.words import pair_rows
from unpadded.backends.cpu.plan.statements import Access, Statement
from unpadded.backends.cpu.runtime.gemm import TILE_ROWS, Product, panel_width
from unpadded.compiler.ir import Node

_LONG_SUM = 32  # terms that repay loading and storing a tile of the total


def starts_itself(total: Node) -> bool:
    """Whether a part's first tokens overwrite its share of `total`, which saves clearing it."""
    return total.kind == "contract" and not total.domain


class _Axis(NamedTuple):
    """An axis that the operands of a product run along, and their strides on it in bytes."""

    extent: Value | int
    first: int
    second: int


class Products:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.frame, self.span = rows, rows.frame, rows.span
        self.f, self.plan = self.frame.f, self.frame.plan
        self._is_odd = (self.span.step + self.frame.address[Header.ROUND]) & 1

    @contextmanager
    def _runs_of_rows(self, axis: int) -> Iterator[tuple[Locate, Value]]:
        """The first row and the length of each run of rows that lie a fixed distance apart."""
        if not axis:
            yield (
                self.rows.locator(self.rows.picks(self.span.start)),
                self.span.stop - self.span.start,
            )
            return
        with self.f.loop(self.span.stop, start=self.span.start) as slot:
            picks = self.rows.picks(slot)
            first, length = self.rows.positions(axis, picks)
            with self.f.when(length > 0):
                yield self.rows.locator(picks, first), length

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
        words = self.frame.buffer(place, self.span.part)
        pair_rows(self.f, source, (words, place.pitch), rows, node.size, BFLOAT16)
        strides = [4 * stride for stride in access.layout.strides_over(shape) or ()]
        return words + 4 * access.layout.offset, place.pitch, strides

    def emit(self, statements: Sequence[Statement]) -> None:
        """Odd steps take them backwards, to start with the weights that are still in the cache."""
        with self.f.loop(len(statements)) as count:
            turn = self._is_odd.ne(0).select(len(statements) - 1 - count, count)
            for at, statement in enumerate(statements):
                with self.f.when(turn.eq(at)):
                    self._product(statement)

    def _reads_state(self, product: Node) -> bool:
        (source, layout), loop = product.args[0].window, self.plan.loop
        is_state = source.is_map("copy") and source.args[0] in loop.states
        return is_state and layout.is_contiguous and not (loop.is_backward or product.domain)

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
            unlike = rows
            if reads_state := self._reads_state(node):
                # Sequences mostly start from the same state, and then one product serves them all.
                unlike = _rows_unless_alike(f, a, a_pitch, rows, node.args[0].nbytes)
            axes = [_Axis(unlike, a_pitch, c_pitch), _Axis(m, a_m, c_m)]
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
                        is_descending=self._is_odd,
                        team=self.frame.address[Header.TEAM],
                    ).emit(f, b.routine, TYPES[operand])

                emit_for_each_form(self.frame, node, group, multiply)
            if reads_state:
                with f.loop(rows, start=unlike) as copy:
                    f.copy(c + copy * c_pitch, c, node.nbytes)

    def _is_past_first_step(self) -> Value:
        tables, is_backward = self.frame.tables, self.plan.loop.is_backward
        origin = tables.first_slots[tables.first_steps[self.span.part + is_backward]]
        return origin.ne(self.span.stop if is_backward else self.span.start)

    def emit_total(self, statement: Statement) -> None:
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
                    c=total_buffer(self.frame, node, self.span.part) + group * (m * n * itemsize),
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


def _rows_unless_alike(f: Function, first: Value, pitch: int, rows: Value, nbytes: int) -> Value:
    """1, if there are enough rows to repay comparing them, and they all have the same bytes."""
    alike, is_same = f.variable(1), f.variable(rows >= TILE_ROWS)

    def compare(at: Value | int, lanes: int) -> None:
        a, b = ((row + at).load(BYTE.times(lanes)) for row in (first, first + alike.value * pitch))
        is_same.value &= fold(Value.__and__, a.eq(b), 1)

    top = f.mark()
    with f.when(is_same.value & (alike.value < rows), then_jump_to=top):
        in_vectors(f, nbytes, f.target.lanes(1), compare)
        alike.value += 1
    return is_same.value.select(1, rows)
