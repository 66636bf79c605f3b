"""The functions that C calls. They do what `FrozenRunner` does in Python, in one workspace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from unpadded.backends.cpu.codegen import (
    BOOL,
    BYTE,
    INT,
    INT32,
    POINTER,
    TYPES,
    Function,
    Module,
    Value,
)
from unpadded.backends.cpu.kernel.frame import Status
from unpadded.backends.cpu.runtime.gemm import emit_gemm
from unpadded.backends.cpu.runtime.schedule import emit_schedule, emit_schedule_rows
from unpadded.backends.cpu.search.selection import random_bits
from unpadded.backends.cpu.target import Target
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.record import Derived
from unpadded.compiler.stage.inference import single_step
from unpadded.export.c.kernels import Kernel, Sizes, in_whole_lines, prologue_of
from unpadded.export.c.signature import Code, Signature
from unpadded.export.program import FrozenProgram

_MOST = 2**31  # of any count, so that no size in bytes overflows
_ALIGNMENT = 64
_CODES = {Status.BAD_INDEX: Code.BAD_INDEX, Status.DIVIDED_BY_ZERO: Code.DIVIDED_BY_ZERO}


class _Given:
    """The arguments of a call, from `x` on."""

    def __init__(self, signature: Signature, values: Sequence[Value]) -> None:
        self.arrays: dict[str, list[Value]] = {root: [] for root in ("x", "state", "static", "y")}
        self.offsets: list[tuple[int, Value]] = []  # of each ragged static, with its axis
        rest = iter(values)
        for array in signature.arrays:
            self.arrays[array.root].append(next(rest))
            if array.ragged_axis:
                self.offsets.append((array.ragged_axis, next(rest)))
        self.axes = dict(self.offsets)
        self.leaves = [*self.arrays["x"], *self.arrays["state"], *self.arrays["static"]]
        self.seed = values[-2]  # if it has one
        address = values[-1].convert("ptrtoint", INT)
        self.workspace = values[-1] + (-address & (_ALIGNMENT - 1))


class Entries:
    def __init__(self, program: FrozenProgram, signature: Signature, target: Target) -> None:
        self._program, self._signature, self._module = program, signature, Module(target)
        module, loop, weights = self._module, program.loop, program.weight_values
        self._scan = Kernel(module, "scan.kernel", loop, weights)
        self._prologue = self._frame = None
        if self._scan.hoisted:
            prologue = prologue_of(self._scan)
            self._prologue = Kernel(module, "prologue.kernel", prologue, self._scan.weights)
        if program.has_plain_frames:
            statics = [node for node in loop.inputs if node.rate is Rate.SEQUENCE]
            self._frame = Kernel(module, "frame.kernel", single_step(loop, statics), weights, True)

        # What a call keeps in its workspace, ahead of a kernel's own memory.
        first = len(program.interface.arguments.leaves)
        self._derived = [*self._scan.loop.inputs[first:][: len(program.derived)]]
        self._flags = [*loop.emitted[len(program.interface.ys) :]]
        self._scan_buffers = [*self._derived, *self._scan.hoisted, *self._flags]
        self._frame_buffers = [*loop.states, *self._flags]

        arrays = len(signature.arrays) + sum(bool(a.ragged_axis) for a in signature.arrays)
        self._parameters = [*[POINTER] * arrays, *[INT] * signature.has_seed, POINTER]
        scan = self._emit_scan()
        self.exports = [f.name for f in (self._emit_workspace_bytes(), scan, self._emit_step(scan))]

    def sources(self) -> list[str]:
        """Modules of LLVM IR that need only each other and the C library."""
        kernels = [kernel for kernel in (self._scan, self._prologue, self._frame) if kernel]
        products = [s.node for kernel in kernels for s in kernel.plan.statements if s.is_product]
        runtime = Module(self._module.target)
        for element in dict.fromkeys(TYPES[product.args[0].dtype] for product in products):
            emit_gemm(runtime, element)
        emit_schedule(runtime)
        emit_schedule_rows(runtime)
        f = runtime.function("torch_parallel_for", INT, INT, INT, POINTER, POINTER, returns=INT32)
        start, stop, _, body, data = f.args
        body.call(start, stop, data)
        f.leave(f.constant(0, INT32))
        return [str(self._module), str(runtime), *(kernel.source() for kernel in kernels)]

    def _emit_workspace_bytes(self) -> Function:
        counts = [INT] * (2 + self._signature.is_ragged)
        f = self._module.function(f"{self._signature.name}_workspace_bytes", *counts, returns=INT)
        sizes = Sizes(*[*f.args, f.constant(0)][:3])
        with f.when(_is_too_large(sizes)):
            f.leave(-1)
        own = self._scan.nbytes(sizes)
        if self._prologue:
            own = own.at_least(self._prologue.nbytes(sizes))
        scan = _starts(f, self._scan_buffers, sizes)[-1] + own
        if self._frame:
            frame = _starts(f, self._frame_buffers, sizes)[-1] + self._frame.nbytes(sizes)
        else:
            frame = scan + 8 * (sizes.sequences + 1)
        f.leave(scan.at_least(frame) + _ALIGNMENT)
        return f

    def _emit_scan(self) -> Function:
        name = f"{self._signature.name}_scan"
        f = self._module.function(name, INT, POINTER, *self._parameters, returns=INT32)
        (sequences, offsets, *rest), program = f.args, self._program
        given = _Given(self._signature, rest)
        sizes = self._checked_sizes(f, sequences, offsets, given)
        *buffers, memory = (given.workspace + at for at in _starts(f, self._scan_buffers, sizes))
        places = dict(zip(self._scan_buffers, buffers, strict=True))
        for node, what in zip(self._derived, program.derived, strict=True):
            _derive(f, what, places[node], sizes, given)
        inputs = [*given.leaves, *map(places.__getitem__, self._derived)]
        if self._prologue:
            places |= dict(zip(self._scan.loop.inputs, inputs, strict=False))
            self._launch_prologue(f, memory, sizes, offsets, places, given.axes)

        flags = buffers[len(buffers) - len(self._flags) :]
        hoisted = buffers[len(self._derived) :][: len(self._scan.hoisted)]
        others = [*given.arrays["state"], *given.arrays["y"], *flags, *hoisted]

        def write_offsets(address: Value) -> None:
            f.copy(address, offsets, 8 * (sequences + 1))

        status = self._scan.launch(f, memory, sizes, inputs, others, given.axes, write_offsets)
        _check_run(f, status, flags, sizes.tokens)
        _leave(f, Code.OK)
        return f

    def _checked_sizes(self, f: Function, sequences: Value, offsets: Value, given: _Given) -> Sizes:
        _leave(f, Code.BAD_OFFSETS, (sequences < 0) | (sequences > _MOST))
        for cuts in (offsets, *given.axes.values()):
            _leave(f, Code.BAD_OFFSETS, cuts[0].ne(0))
            with f.loop(sequences) as at:
                _leave(f, Code.BAD_OFFSETS, cuts[at + 1] < cuts[at])
        longest = f.variable(0)
        for axis, cuts in given.offsets:
            with f.loop(sequences + 1) as at:
                _leave(f, Code.BAD_OFFSETS, cuts[at].ne(given.axes[axis][at]))
            with f.loop(sequences) as at:
                length = cuts[at + 1] - cuts[at]
                longest.value = longest.value.at_least(length)
                if axis in self._program.nonempty:
                    _leave(f, Code.BAD_OFFSETS, length.eq(0) & (offsets[at + 1] > offsets[at]))
        sizes = Sizes(sequences, offsets[sequences], longest.value)
        _leave(f, Code.BAD_OFFSETS, _is_too_large(sizes))
        _leave(f, Code.OK, sizes.tokens.eq(0))
        return sizes

    def _launch_prologue(
        self,
        f: Function,
        memory: Value,
        sizes: Sizes,
        offsets: Value,
        places: Mapping[Node, Value],
        axes: Mapping[int, Value],
    ) -> None:
        """An empty sequence gets no token, so that it meets no fault that no step would have."""

        def write_offsets(address: Value) -> None:
            address[0] = 0
            with f.loop(sizes.sequences) as at:
                address[at + 1] = address[at] + (offsets[at + 1] > offsets[at]).select(1, 0)

        assert self._prologue
        tokens, hoisted = f.variable(0), self._scan.hoisted
        with f.loop(sizes.sequences) as at:
            tokens.value += (offsets[at + 1] > offsets[at]).select(1, 0)
        dense = [places[node] for node in hoisted if not node.ragged_axis]
        ragged = [places[node] for node in hoisted if node.ragged_axis]
        statics = [places[node] for node in self._scan.loop.inputs if node.rate is Rate.SEQUENCE]
        sizes, arrays = sizes._replace(tokens=tokens.value), (dense + statics, dense + ragged)
        _check_run(f, self._prologue.launch(f, memory, sizes, *arrays, axes, write_offsets))

    def _emit_step(self, scan: Function) -> Function:
        name = f"{self._signature.name}_step"
        f = self._module.function(name, INT, *self._parameters, returns=INT32)
        rows, *rest = f.args
        _leave(f, Code.BAD_OFFSETS, (rows < 0) | (rows > _MOST))
        _leave(f, Code.OK, rows.eq(0))
        if not self._frame:
            offsets = rest[-1]
            with f.loop(rows + 1) as at:
                offsets[at] = at
            workspace = offsets + 8 * (rows + 1)
            f.leave(f.call(scan.name, rows, offsets, *rest[:-1], workspace, returns=INT32))
            return f

        given, sizes = _Given(self._signature, rest), Sizes(rows, rows, f.constant(0))
        *buffers, memory = (given.workspace + at for at in _starts(f, self._frame_buffers, sizes))
        states = self._program.loop.states
        next_states, flags = buffers[: len(states)], buffers[len(states) :]
        others = [*next_states, *given.arrays["y"], *flags]
        # Alternate calls read the weights in opposite orders, and so find some still in the cache.
        round = Value(f, POINTER, self._module.counter()).advance()
        status = self._frame.launch(f, memory, sizes, given.leaves, others, round=round)
        _check_run(f, status, flags, rows)
        for node, state, new in zip(states, given.arrays["state"], next_states, strict=True):
            f.copy(state, new, rows * node.nbytes)
        _leave(f, Code.OK)
        return f


def _starts(f: Function, nodes: Sequence[Node], sizes: Sizes) -> list[Value]:
    """Where a buffer for each node starts, and then where the last ends."""
    starts = [f.constant(0)]
    for node in nodes:
        rows = sizes.tokens if node.rate is Rate.TOKEN else sizes.sequences
        rows = sizes.sequences * sizes.longest if node.ragged_axis else rows
        starts.append(starts[-1] + in_whole_lines(rows * node.nbytes))
    return starts


def _is_too_large(sizes: Sizes) -> Value:
    is_bad = sizes.sequences * sizes.longest > _MOST
    for count in sizes:
        is_bad |= (count < 0) | (count > _MOST)
    return is_bad


def _derive(f: Function, what: Derived, buffer: Value, sizes: Sizes, given: _Given) -> None:
    if what.kind == "seeds":
        with f.loop(sizes.tokens) as token:
            buffer[token] = random_bits(given.seed, token)
        return
    offsets = given.axes[what.ragged_axis]
    with f.loop(sizes.sequences) as at:
        if what.kind == "lengths":
            buffer[at] = offsets[at + 1] - offsets[at]
        else:
            with f.loop(offsets[at + 1], start=offsets[at]) as position:
                buffer[position] = position - offsets[at]


def _check_run(
    f: Function, status: Value, flags: Sequence[Value] = (), rows: Value | int = 0
) -> None:
    for fault, code in _CODES.items():
        _leave(f, code, status.eq(fault))
    for buffer in flags:
        with f.loop(rows) as at:
            _leave(f, Code.FAILED_CHECK, (buffer + at).load(BYTE).ne(0))


def _leave(f: Function, code: Code, condition: Value | None = None) -> None:
    with f.when(condition or f.constant(True, BOOL)):
        f.leave(f.constant(code, INT32))
