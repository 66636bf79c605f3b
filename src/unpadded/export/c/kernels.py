"""The kernels of an object file, and calling one from generated code as `NativeLoop` does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from unpadded.backends.cpu.codegen import INT, POINTER, Function, Module, Value
from unpadded.backends.cpu.kernel import emit_kernel
from unpadded.backends.cpu.kernel.frame import Header, Workspace
from unpadded.backends.cpu.panels import with_panels
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.compiler.ir import Rate, ancestors, build
from unpadded.compiler.ir.evaluate import Values
from unpadded.compiler.ir.node import intern
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.inference import work_out
from unpadded.export.document import bytes_of

_NEVER_PAUSES = 2**62  # tiles


class Sizes(NamedTuple):
    sequences: Value
    tokens: Value
    longest: Value  # of the sequences of any ragged static


class Kernel:
    """`hoisted` are the values that it expects to have been worked out for each sequence."""

    def __init__(
        self, module: Module, name: str, loop: Loop, known: Values, is_single_step: bool = False
    ) -> None:
        self._module, self.name = module, name
        self.plan = plan = KernelPlan(with_panels(loop, module.target), True, is_single_step)
        self.loop = loop = plan.loop
        self._workspace = Workspace(plan, module.target)
        inputs = [node for node in loop.inputs if node.rate is Rate.WEIGHT]
        self.weights = dict(zip(inputs, work_out(plan.folded, known), strict=True))
        first = len(loop.inputs) + len(loop.states) + len(loop.emitted)
        self.hoisted: list[Any] = plan.memory.tensors[first:]

    def source(self) -> str:
        return emit_kernel(self.plan, self._module.target, self.name)

    def nbytes(self, sizes: Sizes) -> Value:
        """Of its frame, and then its workspace."""
        return self._frame_bytes(sizes) + self._workspace.nbytes(*sizes, sizes.tokens.like(1))

    def _frame_bytes(self, sizes: Sizes) -> Value:
        fields = len(Header) + len(self.plan.memory.tensors) + len(self.loop.ragged_axes)
        return in_whole_lines(8 * (sizes.sequences + fields + 1))

    def launch(
        self,
        f: Function,
        frame: Value,
        sizes: Sizes,
        inputs: Sequence[Value],
        others: Sequence[Value],
        axes: Mapping[int, Value] | None = None,
        write_offsets: Callable[[Value], None] | None = None,
        round: Value | int = 0,
    ) -> Value:
        """Its status. `inputs` come before its weights, and `others` after: results and hoisted."""
        read = set(ancestors([*self.loop.next_states, *self.loop.emitted], self.hoisted))
        weights = [
            Value(f, POINTER, self._module.data(bytes_of(weight)) if node in read else "null")
            for node, weight in self.weights.items()
        ]
        addresses = [*inputs, *weights, *others, *((axes or {})[n] for n in self.loop.ragged_axes)]
        fields: dict[Header, Value | int] = {
            Header.SEQUENCES: sizes.sequences,
            Header.TOKENS: sizes.tokens,
            Header.LONGEST_AXIS: sizes.longest,
            Header.PARTS: 1,
            Header.TEAM_SIZE: 1,
            Header.TILES: _NEVER_PAUSES,
            Header.WORKSPACE: frame + self._frame_bytes(sizes),
            Header.ROUND: round,
        }
        for at, value in enumerate([*(fields.get(field, 0) for field in Header), *addresses]):
            frame[at] = value
        if write_offsets:
            write_offsets(frame + 8 * (len(Header) + len(addresses)))
        return f.call(self.name, frame, returns=INT)


def in_whole_lines(nbytes: Value) -> Value:
    return (nbytes + 63) & -64


def prologue_of(kernel: Kernel) -> Loop:
    """What a `NativeLoop` leaves to torch, as a loop of one token for each sequence.

    Its states are the hoisted values that have a row for each sequence, and it emits the others.
    """
    given = [node for node in kernel.loop.inputs if node.rate is Rate.SEQUENCE]
    faster = {node: build.for_each_token(node) for node in given}
    for node in ancestors(kernel.hoisted, given):
        args = tuple(faster.get(arg, arg) for arg in node.args)
        if node.rate is Rate.SEQUENCE:
            fields = node.kind, args, node.attr, node.size, node.dtype
            faster[node] = intern(*fields, Rate.TOKEN, node.ragged_axis)
    dense = [faster.get(node, node) for node in kernel.hoisted if not node.ragged_axis]
    ragged = [faster[node] for node in kernel.hoisted if node.ragged_axis]
    states = [
        build.placeholder(f"hoisted {at}", node.size, node.dtype, Rate.STEP)
        for at, node in enumerate(dense)
    ]
    inputs = [*states, *given, *kernel.weights]
    return Loop(inputs, states, dense, ragged, [], [], False).rewritten(list)
