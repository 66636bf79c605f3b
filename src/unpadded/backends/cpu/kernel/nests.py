"""Emitting one nest of fused statements, for one row, in vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import product

import torch

from unpadded.backends.cpu.codegen import TYPES, Function, Value, Variable
from unpadded.backends.cpu.codegen.elementwise import (
    INSTRUCTIONS,
    accumulate,
    cast,
    fold,
    fold_each,
)
from unpadded.backends.cpu.codegen.shuffles import gathered, joined, split
from unpadded.backends.cpu.kernel.footprints import Locate, Slice, footprints
from unpadded.backends.cpu.kernel.frame import Progress, Status
from unpadded.backends.cpu.plan.fusion import Nest
from unpadded.backends.cpu.plan.statements import Access, Result, Statement
from unpadded.compiler.ir import Node
from unpadded.compiler.ir.maps import REDUCTIONS, TRANSCENDENTAL, identity

_JAMMED_LINES = 4
_MOST_JAMMED_WEIGHT = 64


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


@dataclass
class _Line:
    at: Value | int  # on the jammed axis
    # The reads that are the same all along it, which LLVM would not dare to hoist.
    scalars: dict[Access, Value] = field(default_factory=dict)
    # What has been computed or loaded for the vector at hand.
    vectors: dict[Node | Result | Access, Value] = field(default_factory=dict)


class _Nest:
    """Vectors run along one `axis`, in *lines*. Where that shortens a reduction or a transpose, a
    few lines that are neighbours on another axis are *jammed*: they go through together."""

    def __init__(
        self, f: Function, nest: Nest, locate: Locate, progress: Value, slice: Slice
    ) -> None:
        self.f, self.statements, self.progress = f, nest.statements, progress
        self.shape, self.footprints = footprints(nest, locate, slice)
        self.strides = {access: footprint.strides for access, footprint in self.footprints.items()}
        self.is_slow = any(statement.op in TRANSCENDENTAL for statement in nest.statements)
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
        if self._weight() > _MOST_JAMMED_WEIGHT or any(s.op == "scatter" for s in self.statements):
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
            self.outer = {at: loops.enter_context(self.f.loop(self.shape[at])) for at in outer}
            lines = 1 if self.jammed is None else self.shape[self.jammed]
            in_vectors(self.f, lines, _JAMMED_LINES, self._emit_lines)

    def _emit_lines(self, first: Value | int, count: int) -> None:
        f, lines = self.f, [self._start_line(first + at) for at in range(count)]
        self.partials: dict[Statement, list[Variable]] = {}
        for statement in self.statements:
            if self._is_folded(statement, self.axis):
                start = f.constant(
                    _identity(statement), TYPES[statement.node.dtype].times(self.lanes)
                )
                own = count if self._line_stride(statement.write) else 1
                self.partials[statement] = [f.variable(start) for _ in range(own)]
        in_vectors(f, self.shape[self.axis], self.lanes, partial(self._emit_vectors, lines))
        for statement, partials in self.partials.items():
            self._fold_into_memory(statement, lines[0], [variable.value for variable in partials])

    def _line_stride(self, access: Access) -> int:
        return 0 if self.jammed is None else self.strides[access][self.jammed]

    def _start_line(self, at: Value | int) -> _Line:
        line = _Line(at)
        for read, node in self.plain_reads.items():
            if not self.strides[read][self.axis]:
                line.scalars[read] = self._address(read, line, 0).load(TYPES[node.dtype])
        return line

    def _emit_vectors(self, lines: Sequence[_Line], index: Value | int, lanes: int) -> None:
        """One vector of each line. What they all read is loaded once, and reduced to once."""
        self.shared_loads: dict[Access, Value] = {}
        turned = (
            self._load_transposed(lines[0], index, lanes) if len(lines) == _JAMMED_LINES else {}
        )
        for at, line in enumerate(lines):
            line.vectors = {access: vectors[at] for access, vectors in turned.items()}
        # One line after another takes the fewest registers, but leaves a slow op waiting on itself.
        together = [lines] if self.is_slow and lanes > 1 else [[line] for line in lines]
        terms: dict[Statement, list[Value]] = {}
        for some, statement in product(together, self.statements):
            values = self._compute_together(statement, some, index, lanes)
            for line, value in zip(some, values, strict=True):
                if statement.is_elementwise:
                    line.vectors[statement.node] = value
                if statement.op == "scatter":
                    self._scatter(statement, line, value, index)
                elif statement.reduction:
                    terms.setdefault(statement, []).append(value)
                elif statement.write in self.strides:
                    self._write(statement, line, index, value)
        for statement, vectors in terms.items():
            self._reduce(statement, lines, index, vectors)

    def _reduce(
        self, statement: Statement, lines: Sequence[_Line], index: Value | int, vectors: list[Value]
    ) -> None:
        combine = _combiner(statement)
        if not self._line_stride(statement.write):
            vectors = [reduce(combine, vectors)]
        if statement not in self.partials:
            for line, vector in zip(lines, vectors, strict=False):
                self._write(statement, line, index, vector)
        elif vectors[0].type.lanes == self.lanes:
            for variable, vector in zip(self.partials[statement], vectors, strict=True):
                variable.value = combine(variable.value, vector)
        else:
            self._fold_into_memory(statement, lines[0], vectors)

    def _write(self, statement: Statement, line: _Line, index: Value | int, value: Value) -> None:
        address = self._address(statement.write, line, index)
        self._store(statement, address, self.strides[statement.write][self.axis], value)

    def _compute_together(
        self, statement: Statement, lines: Sequence[_Line], index: Value | int, lanes: int
    ) -> list[Value]:
        if statement.op not in TRANSCENDENTAL:
            return [self._compute(statement, line, index, lanes) for line in lines]
        args = ([self._read(r, line, index, lanes) for line in lines] for r in statement.reads)
        return split(INSTRUCTIONS[statement.op](*map(joined, args)), len(lines))

    def _compute(self, statement: Statement, line: _Line, index: Value | int, lanes: int) -> Value:
        node, op = statement.node, statement.op
        if op == "gather":
            rows = self._indexed(statement, statement.reads[0], node.inner, line, index, lanes)
            type = TYPES[node.dtype].times(lanes // len(rows))
            return self.f.vector([address.load(type) for address in rows])
        if op == "scatter":
            return self._read(statement.reads[0], line, index, lanes)
        args = [self._read(read, line, index, lanes) for read in statement.reads]
        if op == "cast":
            return cast(args[0], TYPES[node.dtype])
        if op == "check_index":
            is_bad = (args[0] < 0) | (args[0] >= args[1])
            return self._report(Status.BAD_INDEX, is_bad, args[0], 0, int(node.args[1].number))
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

    def _address(self, access: Access, line: _Line, index: Value | int) -> Value:
        address, strides, itemsize = self.footprints[access]
        for axis, position in (*self.outer.items(), (self.jammed, line.at), (self.axis, index)):
            if axis is not None and strides[axis]:
                address += position * (strides[axis] * itemsize)
        return address

    def _read(self, access: Access, line: _Line, index: Value | int, lanes: int) -> Value:
        known = line.vectors.get(access.array) or line.vectors.get(access)
        return known or self._load(access, line, index, lanes)

    def _load(self, access: Access, line: _Line, index: Value | int, lanes: int) -> Value:
        node = access.array
        assert isinstance(node, Node)
        if node.kind == "constant":
            return self.f.constant(node.number, TYPES[node.dtype].times(lanes))
        if (known := self.shared_loads.get(access)) and known.type.lanes == lanes:
            return known
        if (stride := self.strides[access][self.axis]) == 0:
            value = line.scalars[access].splat(lanes)
        else:
            address = self._address(access, line, index)
            value = self._load_strided(address, stride * node.dtype.itemsize, node.dtype, lanes)
        if not self._line_stride(access):
            self.shared_loads[access] = value
        return value

    def _load_transposed(
        self, first: _Line, index: Value | int, lanes: int
    ) -> dict[Access, Sequence[Value]]:
        """A vector for each line, of the reads that are contiguous from line to line."""
        found, is_square = {}, lanes >= _JAMMED_LINES and lanes.bit_count() == 1
        for access, node in self.plain_reads.items():
            stride = self.strides[access][self.axis]
            if is_square and self._line_stride(access) == 1 < stride:
                start, pitch = self._address(access, first, index), stride * node.dtype.itemsize
                strip = TYPES[node.dtype].times(_JAMMED_LINES)
                found[access] = gathered([(start + at * pitch).load(strip) for at in range(lanes)])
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

    def _fold_into_memory(
        self, statement: Statement, first: _Line, vectors: Sequence[Value]
    ) -> None:
        """Each vector becomes an element, from that of the `first` line on."""
        value = fold_each(_combiner(statement), vectors, _identity(statement))
        address = self._address(statement.write, first, 0)
        self._store(statement, address, self._line_stride(statement.write) or 1, value)

    def _indexed(
        self,
        statement: Statement,
        access: Access,
        inner: int,
        line: _Line,
        index: Value | int,
        lanes: int,
    ) -> Sequence[Value]:
        """One address if the whole vector lies in one indexed row, or else one for each lane."""
        dtype, indices = statement.node.dtype, statement.reads[1]
        start, stride = self._address(access, line, index), self.strides[access][self.axis]
        count = 1 if stride == 1 else lanes
        rows = self._load(indices, line, index, count)
        return [
            start + (rows.lane(at) * inner + at * stride) * dtype.itemsize for at in range(count)
        ]

    def _scatter(self, statement: Statement, line: _Line, value: Value, index: Value | int) -> None:
        inner, lanes = statement.write.layout.bounds[1] + 1, value.type.lanes
        rows = self._indexed(statement, statement.write, inner, line, index, lanes)
        for at, address in enumerate(rows):  # one by one, since two lanes may have the same index
            self._store(statement, address, 1, value if len(rows) == 1 else value.lane(at))


def _identity(statement: Statement) -> float:
    return identity(statement.reduction or "", statement.node.dtype)


def _combiner(statement: Statement) -> Callable[[Value, Value], Value]:
    op = REDUCTIONS[statement.reduction or ""]
    if statement.node.dtype is torch.bool:
        op = {"add": "maximum", "mul": "minimum"}.get(op, op)
    return accumulate if op == "add" else INSTRUCTIONS[op]
