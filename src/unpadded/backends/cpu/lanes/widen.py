"""Rewriting a loop so that each of its rows stands for a group of sequences, one in each lane.

A value of `[size]` becomes one of `[size, LANES]`. A group runs for as long as its longest
sequence. A lane whose own has ended is *idle*: it keeps its state, adds nothing and meets no fault.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from unpadded.backends.cpu.plan.lanes import LANES, LENGTHS, TIME
from unpadded.compiler.ir import Layout, Node, Rate, build
from unpadded.compiler.stage import Loop

_WIDEST_ROW = 8  # elements: half of the widest vector
_MOST_WORK = 2**12  # elements and multiply-adds for a token


def is_narrow(loop: Loop) -> bool:
    """Whether one row leaves most of a vector's lanes empty."""
    moved = [*(node for node in loop.inputs if node.varies), *loop.emitted]
    work = sum(n.size * (n.contraction.k if n.kind == "contract" else 1) for n in loop.work)
    is_plain = not loop.ragged_axes and not any(node.is_widening for node in loop.work)
    is_small = work <= _MOST_WORK and all(node.size <= _WIDEST_ROW for node in moved)
    return is_plain and is_small and saves_little(loop)


def saves_little(loop: Loop) -> bool:
    return all(node.size <= _WIDEST_ROW**2 for node in loop.saved)


class Widened(NamedTuple):
    """Its inputs stand for `reads`, and its sums are the narrow loop's totals."""

    loop: Loop
    reads: list[Node]  # the inputs that it needs, and what it needs of the work on sequences


def widened(loop: Loop) -> Widened:
    lanes = _Lanes(build.apply("lt", build.view(TIME, Layout.of([LANES], [0])), LENGTHS))

    per_token = [node for node in loop.nodes if node.varies or node in loop.totals]
    statics = [arg for node in per_token for arg in node.args if arg.rate is Rate.SEQUENCE]
    inputs = [node for node in loop.inputs if node.rate is not Rate.SEQUENCE]
    reads = list(dict.fromkeys([*inputs, *statics]))
    for at, node in enumerate([*reads, *(loop.saved if loop.is_backward else ())]):
        if node.rate > Rate.WEIGHT:
            # Only the kernel has a static in lanes, so nothing may be derived from it ahead.
            rate = Rate.STEP if node.rate is Rate.SEQUENCE else node.rate
            name = node.name if node.kind == "input" else "static"
            lanes.wide[node] = build.placeholder(
                f"{name} {at}", node.size * LANES, node.dtype, rate
            )
    for node in per_token:
        if node.varies and node not in lanes.wide:
            lanes.wide[node] = build.for_each_token(lanes.compute(node))

    pairs = zip(loop.states, loop.next_states, strict=True)
    next_states = [lanes.unless_idle(lanes.of(new), lanes.of(old)) for old, new in pairs]
    wide = Loop(
        inputs=[lanes.wide.get(node, node) for node in reads],
        states=list(map(lanes.of, loop.states)),
        next_states=next_states,
        emitted=list(map(lanes.of, loop.emitted)),
        sums=list(map(lanes.total, loop.totals)),
        saved=list(map(lanes.of, loop.saved)),
        is_backward=loop.is_backward,
    )
    return Widened(wide.rewritten(list), reads)


class _Lanes:
    def __init__(self, is_running: Node) -> None:
        self._is_running, self.wide = is_running, dict[Node, Node]()

    def of(self, node: Node) -> Node:
        """All the lanes share a weight."""
        return self.wide.get(node) or build.view(node, Layout.of([node.size, LANES], [1, 0]))

    def unless_idle(self, value: Node, other: Node | int) -> Node:
        if not isinstance(other, Node):
            other = build.constant(other, value.size, value.dtype)
        mask = build.view(self._is_running, Layout.of([value.size // LANES, LANES], [0, 1]))
        return build.apply("where", mask, value, other)

    def compute(self, node: Node) -> Node:
        args = list(map(self.of, node.args))
        match node.kind:
            case "map":
                return self._map(node, args)
            case "view":
                shape, strides, offset = node.layout
                strides = (*(stride * LANES for stride in strides), 1)
                return build.view(args[0], Layout.of([*shape, LANES], strides, offset * LANES))
            case "concat":
                return build.concat(args, node.outer)
            case "reduce":
                op, outer, n, inner = node.reduction
                return build.reduce(op, args[0], outer, n, inner * LANES)
            case "contract":
                g, m, k, n = node.contraction
                left = Layout.of([g * m * k, n, LANES], [LANES, 0, 1])
                right = Layout.of([g, m, k * n * LANES], [k * n * LANES, 0, 1])
                terms = build.apply("mul", build.view(args[0], left), build.view(args[1], right))
                return build.reduce("sum", terms, g * m, k, n * LANES)
            case "gather" if node.args[0].rate <= Rate.WEIGHT:
                rows = build.gather(node.args[0], args[1], node.inner)
                return build.transpose(rows, node.args[1].size, LANES, node.inner)
            case "gather":
                return build.gather(args[0], _elements(args[1], node.inner), 1)
        op, inner = node.scatter
        return build.scatter(op, args[0], _elements(args[1], inner), node.size * LANES, 1)

    def _map(self, node: Node, args: list[Node]) -> Node:
        if node.op == "cast":
            return build.cast(args[0], node.dtype)
        if node.op == "check_index":
            args[0] = self.unless_idle(args[0], 0)
        if node.is_map("div", "fmod") and not node.dtype.is_floating_point:
            args[1] = self.unless_idle(args[1], 1)
        return args[0] if node.op == "copy" else build.apply(node.op, *args)

    def total(self, node: Node) -> Node:
        """A table is one for all the lanes. Any other weight's sum is theirs, added up."""
        if node.kind == "scatter":
            (values, index), inner = map(self.of, node.args), node.scatter.inner
            rows = build.transpose(self.unless_idle(values, 0), node.args[1].size, inner, LANES)
            return build.total(
                build.scatter("sum", rows, index, node.size // inner, inner), node.rate
            )
        sums = build.total(self.unless_idle(self.compute(node), 0), node.rate)
        return (
            sums if node.rate is Rate.SEQUENCE else build.reduce("sum", sums, node.size, LANES, 1)
        )


def _elements(index: Node, inner: int) -> Node:
    """Where the elements of each lane's rows `index` lie, in `[rows, inner, LANES]`."""
    count, row = index.size // LANES, inner * LANES
    rows = build.view(index, Layout.of([count, inner, LANES], [LANES, 0, 1]))
    starts = build.apply("mul", rows, build.constant(row, rows.size, torch.int64))
    return build.apply("add", starts, build.literal(torch.arange(row).repeat(count)))
