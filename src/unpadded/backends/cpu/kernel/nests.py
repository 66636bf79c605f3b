"""Emitting one nest of fused statements, for one row, in vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import NamedTuple

import torch

from unpadded.backends.cpu.codegen import TYPES, Function, Value, Variable
from unpadded.backends.cpu.codegen.elementwise import (
    INSTRUCTIONS,
    accumulate,
    cast,
    fold,
    fold_each,
)
from unpadded.backends.cpu.codegen.shuffles import gathered
from unpadded.backends.cpu.kernel.frame import Progress, Status
from unpadded.backends.cpu.plan.fusion import Nest
from unpadded.backends.cpu.plan.slices import cut
from unpadded.backends.cpu.plan.statements import Access, Result, Statement
from unpadded.compiler.ir import Node
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.ir.maps import REDUCTIONS, TRANSCENDENTAL, identity

# The start of an array's row, or None if the array is never in memory.
Locate = Callable[[Node | Result], Value | None]

_JAMMED_LINES = 4
_MOST_JAMMED_STATEMENTS = 64


class Slice(NamedTuple):
    """One of so many equal parts of every loop nest."""

    at: Value
    of: int


class Window(NamedTuple):
    """What one slice of a nest touches of an array in memory. Strides are in elements."""

    start: Value
    strides: tuple[int, ...]
    itemsize: int


def windows(
    f: Function, nest: Nest, locate: Locate, slice: Slice
) -> tuple[tuple[int, ...], dict[Access, Window]]:
    """With the shape of the slice."""
    outer, inner = cut(nest.shape, slice.of) or ((), ())
    shape, found = inner or (1,), {}
    places = zip(outer, row_major(outer), strict=True)
    digits = [slice.at / place % extent for extent, place in places]
    accesses = {a: s.node for s in nest.statements for a in (*s.reads, s.write)}
    rows = {access.array: locate(access.array) for access in accesses}
    for access, node in accesses.items():
        if (row := rows[access.array]) is not None:
            strides = access.layout.strides_over((*outer, *shape)) or ()
            offset = sum(map(Value.__mul__, digits, strides), access.layout.offset)
            itemsize = (access.array if isinstance(access.array, Node) else node).dtype.itemsize
            found[access] = Window(row + offset * itemsize, strides[len(outer) :], itemsize)
    return shape, found


def emit_nest(f: Function, nest: Nest, locate: Locate, progress: Value, slice: Slice) -> None:
    """Its reductions have to have been started."""
    _Nest(f, nest, locate, progress, slice).emit()


def start_reduction(f: Function, statement: Statement, row: Value | None, slice: Slice) -> None:
    """Sets a slice of its result to the identity."""
    assert row is not None
    node, itemsize = statement.node, statement.node.dtype.itemsize
    address = row + slice.at * (node.nbytes // slice.of)

    def store(index: Value | int, lanes: int) -> None:
        type = TYPES[node.dtype].times(lanes)
        (address + index * itemsize).store(f.constant(_identity(statement), type))

    in_vectors(f, node.size // slice.of, f.target.lanes(itemsize), store)


def in_vectors(
    f: Function, count: int, lanes: int, body: Callable[[Value | int, int], None]
) -> None:
    """Calls `body(index, lanes)` for whole vectors, and then for a shorter one if any is left."""
    whole = count - count % lanes
    if whole > lanes:
        with f.loop(whole, step=lanes) as index:
            body(index, lanes)
    elif whole:
        body(0, lanes)
    if whole < count:
        body(whole, count - whole)


class _Nest:
    """Vectors run along one `axis`, in *lines*. Where that shortens a reduction or a transpose, a
    few lines that are neighbours on another axis are *jammed*: they go through together."""

    def __init__(
        self, f: Function, nest: Nest, locate: Locate, progress: Value, slice: Slice
    ) -> None:
        self.f, self.statements, self.progress = f, nest.statements, progress
        self.shape, found = windows(f, nest, locate, slice)
        self.starts = {access: window.start for access, window in found.items()}
        self.strides = {access: window.strides for access, window in found.items()}
        reads = (r for s in nest.statements for r in (s.reads[1:] if s.op == "gather" else s.reads))
        self.plain_reads = {
            read: read.array
            for read in reads
            if read in self.strides and isinstance(read.array, Node)
        }
        nodes = [n for s in nest.statements for n in (s.node, *s.node.args)]
        floats = [node for node in nodes if node.dtype.is_floating_point]
        lanes = f.target.lanes(max(4, *(node.dtype.itemsize for node in floats or nodes)))
        self.axis = min(reversed(range(len(self.shape))), key=lambda a: self._cost(a, lanes))
        self.jammed = self._jammed_axis()
        interleaving = self._interleaving() if self.jammed is None else 1
        self.lanes = min(lanes * interleaving, self.shape[self.axis])

    def _cost(self, axis: int, lanes: int) -> float:
        """The instructions for each element, if vectors run along `axis`."""
        extent = self.shape[axis]
        vectors, used = math.ceil(extent / lanes), min(extent, lanes)
        scattered = sum(strides[axis] not in (0, 1) for strides in self.strides.values())
        scattered += sum(self._is_scattered(statement, axis) for statement in self.statements)
        folded = sum(self._is_folded(statement, axis) for statement in self.statements)
        return (vectors * (self._weight() + 2 * used * scattered) + 8 * folded) / extent

    def _weight(self) -> int:
        return sum(16 if s.op in TRANSCENDENTAL else 1 for s in self.statements)

    def _interleaving(self) -> int:
        """Wider vectors are split into independent instructions, which hides their latency."""
        if any(strides[self.axis] not in (0, 1) for strides in self.strides.values()):
            return 1
        return 4 if self._weight() <= 8 else 2 if self._weight() <= 256 else 1

    def _is_scattered(self, statement: Statement, axis: int) -> bool:
        return statement.op in ("gather", "scatter") and self.strides[statement.reads[1]][axis] != 0

    def _is_folded(self, statement: Statement, axis: int) -> bool:
        """Whether the lanes are reduced into one element."""
        is_reduce = statement.reduction is not None and statement.op != "scatter"
        return is_reduce and self.strides[statement.write][axis] == 0

    def _jammed_axis(self) -> int | None:
        """One that lines are reduced along, else one that a read lies along, else any, to fold."""
        sums = [statement for statement in self.statements if statement.reduction == "sum"]
        # Slow ops gain more from wide vectors, whose instructions the processor overlaps.
        is_slow = any(s.op in TRANSCENDENTAL or s.op == "scatter" for s in self.statements)
        if is_slow or len(self.statements) > _MOST_JAMMED_STATEMENTS:
            return None
        axes = [at for at in reversed(range(len(self.shape))) if at != self.axis]
        axes = [at for at in axes if self.shape[at] >= _JAMMED_LINES]
        reduced = [at for at in axes if any(not self.strides[s.write][at] for s in sums)]
        is_folding = any(self._is_folded(statement, self.axis) for statement in sums)
        crossing = [self.strides.get(read) for s in self.statements for read in s.reads]
        along = [at for at in axes if any(s and s[at] == 1 < s[self.axis] for s in crossing)]
        return next(iter(reduced or along or axes * is_folding), None)

    def emit(self) -> None:
        with ExitStack() as loops:
            outer = [at for at in range(len(self.shape)) if at not in (self.axis, self.jammed)]
            self.indices: dict[int | None, Value | int] = {
                axis: loops.enter_context(self.f.loop(self.shape[axis])) for axis in outer
            }
            lines = 1 if self.jammed is None else self.shape[self.jammed]
            in_vectors(self.f, lines, _JAMMED_LINES, self._emit_lines)

    def _emit_lines(self, first: Value | int, count: int) -> None:
        f, lines = self.f, [first + at for at in range(count)]
        self.partials: dict[Statement, list[Variable]] = {}
        for statement in self.statements:
            if self._is_folded(statement, self.axis):
                start = f.constant(
                    _identity(statement), TYPES[statement.node.dtype].times(self.lanes)
                )
                own = count if self._line_stride(statement.write) else 1
                self.partials[statement] = [f.variable(start) for _ in range(own)]
        scalars = [self._load_scalars(line) for line in lines]
        emit_vectors = partial(self._emit_vectors, lines, scalars)
        in_vectors(f, self.shape[self.axis], self.lanes, emit_vectors)
        self.indices[self.jammed] = first
        for statement, partials in self.partials.items():
            self._fold_into_memory(statement, [variable.value for variable in partials])

    def _line_stride(self, access: Access) -> int:
        return 0 if self.jammed is None else self.strides[access][self.jammed]

    def _load_scalars(self, line: Value | int) -> dict[Access, Value]:
        """The reads that are the same all along a line, which LLVM would not dare to hoist."""
        self.indices[self.jammed] = line
        return {
            read: self._address(read, node.dtype, 0).load(TYPES[node.dtype])
            for read, node in self.plain_reads.items()
            if not self.strides[read][self.axis]
        }

    def _emit_vectors(
        self,
        lines: Sequence[Value | int],
        scalars: Sequence[dict[Access, Value]],
        index: Value | int,
        lanes: int,
    ) -> None:
        """One vector of each line. What they all read is loaded once, and reduced to once."""
        self.shared_loads: dict[Access, Value] = {}
        self.indices[self.jammed] = lines[0]
        turned = self._load_transposed(index, lanes) if len(lines) == _JAMMED_LINES else {}
        terms: dict[Statement, list[Value]] = {}
        for at, line in enumerate(lines):
            self.indices[self.jammed] = line
            self.scalars = scalars[at]
            self.shared_loads |= {access: vectors[at] for access, vectors in turned.items()}
            values: dict[Node | Result, Value] = {}
            for statement in self.statements:
                value = self._compute(statement, values, index, lanes)
                if statement.is_elementwise:
                    values[statement.node] = value
                if statement.op == "scatter":
                    self._scatter(statement, value, index)
                elif statement.reduction:
                    terms.setdefault(statement, []).append(value)
                elif statement.write in self.strides:
                    self._write(statement, index, value)
        for statement, vectors in terms.items():
            self._reduce(statement, lines, index, vectors)

    def _reduce(
        self,
        statement: Statement,
        lines: Sequence[Value | int],
        index: Value | int,
        vectors: list[Value],
    ) -> None:
        combine = _combiner(statement)
        if not self._line_stride(statement.write):
            vectors = [reduce(combine, vectors)]
        if statement not in self.partials:
            for line, vector in zip(lines, vectors, strict=False):
                self.indices[self.jammed] = line
                self._write(statement, index, vector)
        elif vectors[0].type.lanes == self.lanes:
            for variable, vector in zip(self.partials[statement], vectors, strict=True):
                variable.value = combine(variable.value, vector)
        else:
            self.indices[self.jammed] = lines[0]
            self._fold_into_memory(statement, vectors)

    def _write(self, statement: Statement, index: Value | int, value: Value) -> None:
        address = self._address(statement.write, statement.node.dtype, index)
        self._store(statement, address, self.strides[statement.write][self.axis], value)

    def _compute(
        self,
        statement: Statement,
        values: dict[Node | Result, Value],
        index: Value | int,
        lanes: int,
    ) -> Value:
        node, op = statement.node, statement.op
        if op == "gather":
            rows = self._indexed(statement, statement.reads[0], node.inner, index, lanes)
            type = TYPES[node.dtype].times(lanes // len(rows))
            return self.f.vector([address.load(type) for address in rows])
        reads = statement.reads[:1] if op == "scatter" else statement.reads
        args = [values.get(read.array) or self._load(read, index, lanes) for read in reads]
        if op == "scatter":
            return args[0]
        if op == "cast":
            return cast(args[0], TYPES[node.dtype])
        if op == "check_index":
            is_bad = (args[0] < 0) | (args[0] >= args[1])
            args[0] = self._report(Status.BAD_INDEX, is_bad, args[0], 0, int(node.args[1].number))
            return args[0]
        if op in ("div", "fmod") and not node.dtype.is_floating_point:
            args[1] = self._report(Status.DIVIDED_BY_ZERO, args[1].eq(0), args[1], 1)
        return INSTRUCTIONS[op](*args)

    def _report(
        self, status: Status, is_bad: Value, value: Value, safe: int, bound: int = 0
    ) -> Value:
        """Notes a fault, and gives a value with which the tile can safely run to its end."""
        with self.f.when(fold(Value.__or__, is_bad, 0) & self.progress[Progress.STATUS].eq(0)):
            self.progress[Progress.STATUS] = status
            if status is Status.BAD_INDEX:
                lanes = [(is_bad.lane(at), value.lane(at)) for at in range(value.type.lanes)]
                culprit = reduce(
                    lambda rest, lane: lane[0].select(lane[1], rest), lanes, lanes[0][1]
                )
                self.progress[Progress.FAULT_INDEX] = culprit
                self.progress[Progress.FAULT_BOUND] = bound
        return is_bad.select(safe, value)

    def _address(self, access: Access, dtype: torch.dtype, index: Value | int) -> Value:
        address, strides = self.starts[access], self.strides[access]
        for axis, position in (*self.indices.items(), (self.axis, index)):
            if axis is not None and strides[axis]:
                address += position * (strides[axis] * dtype.itemsize)
        return address

    def _load(self, access: Access, index: Value | int, lanes: int) -> Value:
        node = access.array
        assert isinstance(node, Node)
        type = TYPES[node.dtype]
        if node.kind == "constant":
            return self.f.constant(node.number, type.times(lanes))
        if (known := self.shared_loads.get(access)) and known.type.lanes == lanes:
            return known
        if (stride := self.strides[access][self.axis]) == 0:
            value = self.scalars[access].splat(lanes)
        else:
            address = self._address(access, node.dtype, index)
            value = self._load_strided(address, stride * node.dtype.itemsize, node.dtype, lanes)
        if not self._line_stride(access):
            self.shared_loads[access] = value
        return value

    def _load_transposed(self, index: Value | int, lanes: int) -> dict[Access, Sequence[Value]]:
        """A vector for each line, of the reads that are contiguous from line to line."""
        found, count = {}, _JAMMED_LINES
        for access, node in self.plain_reads.items():
            stride = self.strides[access][self.axis]
            if (
                self._line_stride(access) == 1 < stride
                and lanes >= count
                and lanes.bit_count() == 1
            ):
                first, strip = (
                    self._address(access, node.dtype, index),
                    TYPES[node.dtype].times(count),
                )
                strips = [
                    (first + at * stride * node.dtype.itemsize).load(strip) for at in range(lanes)
                ]
                found[access] = gathered(strips)
        return found

    def _load_strided(self, address: Value, stride: int, dtype: torch.dtype, lanes: int) -> Value:
        if stride == dtype.itemsize:
            return address.load(TYPES[dtype].times(lanes))
        return self.f.vector([(address + at * stride).load(TYPES[dtype]) for at in range(lanes)])

    def _store(self, statement: Statement, address: Value, stride: int, value: Value) -> None:
        dtype, lanes = statement.node.dtype, value.type.lanes
        if statement.reduction:
            old = self._load_strided(address, stride * dtype.itemsize, dtype, lanes)
            value = _combiner(statement)(old, value)
        if stride == 1:
            address.store(value)
        else:
            for at in range(lanes):
                (address + at * stride * dtype.itemsize).store(value.lane(at))

    def _fold_into_memory(self, statement: Statement, vectors: Sequence[Value]) -> None:
        """Each vector becomes an element, from that of the line at hand on."""
        value = fold_each(_combiner(statement), vectors, _identity(statement))
        address = self._address(statement.write, statement.node.dtype, 0)
        self._store(statement, address, self._line_stride(statement.write) or 1, value)

    def _indexed(
        self, statement: Statement, access: Access, inner: int, index: Value | int, lanes: int
    ) -> Sequence[Value]:
        """One address if the whole vector lies in one indexed row, or else one for each lane."""
        dtype, indices = statement.node.dtype, statement.reads[1]
        start, stride = self._address(access, dtype, index), self.strides[access][self.axis]
        count = 1 if stride == 1 else lanes
        rows = self._load(indices, index, count)
        return [
            start + (rows.lane(at) * inner + at * stride) * dtype.itemsize for at in range(count)
        ]

    def _scatter(self, statement: Statement, value: Value, index: Value | int) -> None:
        inner, lanes = statement.write.layout.bounds[1] + 1, value.type.lanes
        rows = self._indexed(statement, statement.write, inner, index, lanes)
        for at, address in enumerate(rows):  # one by one, since two lanes may have the same index
            self._store(statement, address, 1, value if len(rows) == 1 else value.lane(at))


def _identity(statement: Statement) -> float:
    return identity(statement.reduction or "", statement.node.dtype)


def _combiner(statement: Statement) -> Callable[[Value, Value], Value]:
    op = REDUCTIONS[statement.reduction or ""]
    if statement.node.dtype is torch.bool:
        op = {"add": "maximum", "mul": "minimum"}.get(op, op)
    return accumulate if op == "add" else INSTRUCTIONS[op]
