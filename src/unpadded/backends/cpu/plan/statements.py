"""Nodes as assignments over a loop nest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

from unpadded.backends.cpu.plan.in_place import OVERWRITE, is_update
from unpadded.compiler.ir import Layout, Node, Rate, ancestors, build, users
from unpadded.compiler.ir.layout import common_shape
from unpadded.compiler.stage import Loop, Phase


class KernelPhase(IntEnum):
    """A `Phase`, or the replay of a segment ahead of its backward steps."""

    BEFORE = 0
    REPLAY = 1
    LOOP = 2
    AFTER = 3

    @property
    def is_stepped(self) -> bool:
        return self in (KernelPhase.REPLAY, KernelPhase.LOOP)


class Result(NamedTuple):
    """Memory that the caller sees: the state at `position`, or what is emitted there."""

    kind: Literal["state", "emitted"]
    position: int


class Access(NamedTuple):
    array: Node | Result
    layout: Layout


@dataclass(eq=False)
class Statement:
    """`write[i] = op(reads[0][i], ...)` for each `i`. A `reduction` folds it into `write[i]`.

    The ops are those of a map, "contract", and these two, which move by `index` rows of `inner`:
    "gather" reads `(source, index)`, and "scatter" reads `(values, index)`.
    """

    node: Node
    phase: KernelPhase
    op: str
    reads: list[Access]
    write: Access
    reduction: str | None = None
    follows: Node | None = None  # a value that must be read before this is written
    waits_for: Sequence[Node] = ()  # values that must be complete before any of this is written
    moves_state: bool = False  # whether the start of the state that it writes moves first

    @property
    def is_product(self) -> bool:
        return self.op == "contract"

    @property
    def domain(self) -> int:
        """The ragged axis at each of whose positions this runs, or 0."""
        return self.node.domain if self.write.array is self.node else self.node.ragged_axis

    @property
    def is_elementwise(self) -> bool:
        """Whether each element is complete as soon as it is computed, and in order."""
        return (
            self.write.array is self.node
            and self.node.kind in ("map", "gather")
            and not self.reduction
        )

    @property
    def shape(self) -> tuple[int, ...]:
        shape = common_shape(self.write.layout.shape, *(read.layout.shape for read in self.reads))
        assert shape is not None, f"{self.node} was not normalized"
        return shape


def statements(
    loop: Loop, phases: Mapping[Node, Phase], replayed: int = 0, most_emitted_late: int = 0
) -> Iterator[Statement]:
    """All the work of a normalized loop, with every value ahead of its uses.

    Its last states are `replayed`. What is emitted waits for the last phase, up to the size given.
    """
    own = len(loop.states) - replayed
    replays = _replays(loop, own)
    when = {
        node: KernelPhase["REPLAY" if phase is Phase.LOOP and node in replays else phase.name]
        for node, phase in phases.items()
    }
    used_by = users(loop.nodes)
    # A pool of scatters has each position write straight into it, and not a row of its own.
    pooled = {
        node
        for node, readers in used_by.items()
        if node.kind == "scatter"
        and [r.kind == "pool" and r.op for r in readers] == [node.scatter.op]
    }.difference(loop.emitted)
    # The parts of a next state go straight into the state, if nothing else wants them together.
    in_parts = {node for node in loop.next_states if node.kind == "concat" and not used_by[node]}
    in_parts.difference_update(loop.emitted, loop.stored)
    for node, phase in when.items():
        if node.args[0] in pooled:
            (scatter,) = _statements_of(node.args[0], phase)
            yield replace(scatter, node=node, write=scatter.write._replace(array=node))
        elif node not in pooled and node not in in_parts:
            yield from _statements_of(node, phase)
    for at, node in enumerate(loop.emitted):
        phase = when.get(node.base, KernelPhase.LOOP)
        if node.base.size <= most_emitted_late and phase.is_stepped:
            phase = KernelPhase.AFTER
        yield Statement(node, phase, "copy", [_read(node)], _whole(Result("emitted", at), node))
    for at, (state, node) in enumerate(zip(loop.states, loop.next_states, strict=True)):
        write, old = _whole(Result("state", at), node), build.apply("copy", state)
        phase = KernelPhase.LOOP if at < own else KernelPhase.REPLAY
        if node in in_parts:
            for part in _statements_of(node, phase):
                yield replace(part, write=part.write._replace(array=write.array), waits_for=[old])
        elif not is_update(node):
            yield Statement(node, phase, "copy", [_read(node)], write, follows=old)


def _replays(loop: Loop, own: int) -> set[Node]:
    """All that the replayed states need, and the reductions that need no other state."""
    replayed = set(loop.states[own:])
    for node in loop.nodes:
        stepped = [arg for arg in node.args if arg.rate is Rate.STEP]
        if stepped and node.varies and replayed.issuperset(stepped):
            replayed.add(node)
    reductions = (node for node in replayed if node.kind == "reduce")
    return set(ancestors([*loop.next_states[own:], *reductions]))


def _statements_of(node: Node, phase: KernelPhase) -> Iterator[Statement]:
    reads = [_read(arg) for arg in node.args]
    match node.kind:
        case "map" | "contract":
            op = node.op if node.kind == "map" else "contract"
            yield Statement(
                node, phase, op, reads, _whole(node, node), "sum" if node.is_total else None
            )
        case "reduce":
            reduction, outer, n, inner = node.reduction
            write = Access(node, Layout.of([outer, n, inner], [inner, 0, 1]))
            yield Statement(node, phase, "copy", reads, write, reduction)
        case "pool":
            yield Statement(node, phase, "copy", reads, _whole(node, node), node.op)
        case "concat":
            for read, window in zip(reads, build.part_windows(node), strict=True):
                yield Statement(node, phase, "copy", [read], Access(node, window))
        case "shift":
            by, windows = node.shift
            waits_for = [node.args[0], *node.args[1 + len(windows) :]]
            for read, window in zip(reads[1:], windows, strict=False):
                part = Statement(node, phase, "copy", [read], Access(node, window))
                yield replace(part, waits_for=waits_for, moves_state=bool(by))
                waits_for, by = [node], 0
        case "gather":
            index, within_row = _indexed(node.args[1], node.inner)
            reads = [Access(node.args[0], within_row), index]
            yield Statement(node, phase, "gather", reads, _whole(node, node))
        case "scatter":
            reduction, inner = node.scatter
            index, within_row = _indexed(node.args[1], inner)
            write = Access(node, within_row)
            folds = None if reduction == OVERWRITE else reduction
            reads = [reads[0], index]
            yield Statement(node, phase, "scatter", reads, write, folds, waits_for=node.args[2:])


def _read(node: Node) -> Access:
    return Access(*node.window)


def _whole(array: Node | Result, node: Node) -> Access:
    return Access(array, Layout.of([node.size]))


def _indexed(index: Node, inner: int) -> tuple[Access, Layout]:
    shape = [index.size, inner]
    return Access(index, Layout.of(shape, [1, 0])), Layout.of(shape, [0, 1])
