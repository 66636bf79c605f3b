"""One step of a loop as a list of torch calls, each of which writes into a buffer.

None of them makes a view: an operand is a window on a buffer, which is cut out ahead of its step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from unpadded.backends.torch_ops.running import Running, add_to_total, interpret, spread
from unpadded.compiler.ir import Layout, Node, Rate, ancestors
from unpadded.compiler.ir.layout import common_shape, row_major
from unpadded.compiler.ir.maps import MAPS
from unpadded.compiler.stage import Loop


class StepBuffer(NamedTuple):
    """A contiguous `[rows, size]` for a node's value, or for the next value of a state.

    With a `spread_axis`, each row is repeated for its positions along that ragged axis.
    """

    node: Node
    role: Literal["value", "next"] = "value"
    spread_axis: int = 0


class Operand(NamedTuple):
    """A window on one row of a buffer. The other rows continue it along `axis`, if it has one."""

    buffer: StepBuffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    axis: int | None


Argument = Operand | type[Running]


class Instruction(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Argument]
    out: Operand | None = None
    options: Mapping[str, Any] = {}


class StepInstructions:
    """Computes the next states and what is `wanted` from what is `given`, and adds to `totals`."""

    def __init__(
        self, loop: Loop, given: Sequence[Node], wanted: Sequence[Node], totals: Sequence[Node]
    ) -> None:
        self.instructions: list[Instruction] = []
        self.buffers = {node: StepBuffer(node) for node in (*given, *loop.states)}
        self._spread: set[StepBuffer] = set()
        roots = [*loop.next_states, *wanted, *(arg for total in totals for arg in total.args)]
        nodes = ancestors(roots, self.buffers)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        once = {node for node in nodes if uses[node] == 1}
        terms = {node: term for node in nodes if (term := _fusable_product(node, once))}
        pairs = zip(loop.states, loop.next_states, strict=True)
        following = {StepBuffer(state, "next"): node for state, node in pairs}
        self._homes, fused = {node: home for home, node in following.items()}, set(terms.values())

        for node in nodes:
            if node in terms:
                self._product(terms[node], node, node.args[node.args[0] is terms[node]])
            elif node not in fused and (node.kind != "view" or _is_flip(node)):
                self._compute(node)
        for home, node in following.items():
            if self.buffers.get(node) != home:
                self._copy(node, home)
        for total in totals:
            arguments: list[Argument] = [Running, *map(self._as_it_lies, total.args)]
            self.instructions.append(Instruction(partial(add_to_total, total), arguments))

    def _compute(self, node: Node) -> None:
        is_float = node.dtype.is_floating_point
        if node.is_map("copy", "cast"):
            self._copy(node.args[0], self._define(node), node.domain)
        elif node.is_map("div"):
            rounding = {} if is_float else {"rounding_mode": "trunc"}
            self._elementwise(torch.div, node, node.args, **rounding)
        elif node.is_map(*MAPS):
            self._elementwise(MAPS[node.op], node, node.args)
        elif node.kind == "concat":
            parts = [
                self._rows(part, (node.outer, part.size // node.outer), node.domain, repeats=True)
                for part in node.args
            ]
            self._emit(_cat, node, parts, (node.outer, node.size // node.outer))
        elif node.kind == "reduce" and is_float:
            op, outer, n, inner = node.reduction
            source = self._rows(node.args[0], (outer, n, inner), node.domain)
            self._emit(getattr(torch, op), node, [source], (outer, inner), dim=2)
        elif _is_plain_product(node):
            self._product(node, node)
        else:
            arguments = [Running, *map(self._as_it_lies, node.args)]
            self._emit(partial(interpret, node), node, arguments, (node.size,))

    def _elementwise(self, function: Any, node: Node, args: Sequence[Node], **options: Any) -> None:
        shape: tuple[int, ...] = (node.size,)
        for arg in args:
            shape = common_shape(shape, self._window(arg)[1].shape) or shape
        operands = [self._rows(arg, shape, node.domain) for arg in args]
        self._emit(function, node, operands, shape, **options)

    def _product(self, product: Node, result: Node, *addend: Node) -> None:
        (groups, m, k, n), (left, right), domain = product.contraction, product.args, product.domain
        if k == 1:
            column, row = self._rows(left, (groups, m, 1), domain), (groups, 1, n)
            self._emit(torch.mul, result, [column, self._rows(right, row, domain)], (groups, m, n))
        elif right.rate > Rate.WEIGHT:
            operands = [self._stack(left, (groups, m, k), domain)]
            operands.append(self._stack(right, (groups, k, n), domain))
            out = self._stack(self._new(result), (groups, m, n), domain)
            self.instructions.append(Instruction(torch.bmm, operands, out))
        elif groups == 1:
            operands = [self._rows(each, (n,), domain) for each in addend]
            operands += [self._stack(left, (m, k), domain), self._weight(right, (k, n))]
            out = self._stack(self._new(result), (m, n), domain)
            self.instructions.append(
                Instruction(torch.addmm if addend else torch.mm, operands, out)
            )
        elif m == 1:
            operands = [_groups_first(self._rows(left, (groups, k), domain))]
            operands.append(self._weight(right, (groups, k, n)))
            out = _groups_first(self._rows(self._new(result), (groups, n), domain))
            self.instructions.append(Instruction(torch.bmm, operands, out))
        else:
            operands = [
                self._rows(left, (groups, m, k), domain),
                self._weight(right, (groups, k, n)),
            ]
            self._emit(torch.matmul, result, operands, (groups, m, n))

    def _emit(
        self, function: Any, node: Node, arguments: Any, shape: Sequence[int], **options: Any
    ) -> None:
        out = _over_rows(self._define(node), Layout.of([node.size]), shape)
        self.instructions.append(Instruction(function, arguments, out, options))

    def _define(self, node: Node) -> StepBuffer:
        self.buffers[node] = self._homes.get(node, StepBuffer(node))
        return self.buffers[node]

    def _new(self, node: Node) -> Node:
        self._define(node)
        return node

    def _copy(self, node: Node, target: StepBuffer, domain: int = 0) -> None:
        shape = self._window(node)[1].shape
        ends = _over_rows(target, Layout.of([node.size]), shape), self._rows(node, shape, domain)
        self.instructions.append(Instruction(Tensor.copy_, ends))

    def _window(self, node: Node) -> tuple[StepBuffer, Layout]:
        if node in self.buffers:
            return self.buffers[node], Layout.of([node.size])
        return self._in_a_buffer(node.args[0]), node.layout

    def _in_a_buffer(self, node: Node) -> StepBuffer:
        if node not in self.buffers:
            self._copy(node, buffer := self._homes.get(node, StepBuffer(node)))
            self.buffers[node] = buffer
        return self.buffers[node]

    def _as_it_lies(self, node: Node) -> Operand:
        return self._rows(node, self._window(node)[1].shape or (1,))

    def _rows(
        self, node: Node, shape: Sequence[int], domain: int = 0, repeats: bool = False
    ) -> Operand:
        """As `[rows, *shape]`. A weight has a single row, unless it `repeats`."""
        buffer, layout = self._window(node)
        if layout.strides_over(shape) is None:
            buffer, layout = self._in_a_buffer(node), Layout.of([node.size])
        if node.rate <= Rate.WEIGHT:
            row = _over_rows(buffer._replace(spread_axis=domain * repeats), layout, shape)
            return row._replace(strides=(0, *row.strides[1:]), axis=0 if repeats else None)
        if domain and not node.ragged_axis:
            buffer = self._spread_over(buffer, domain)
        return _over_rows(buffer, layout, shape)

    def _spread_over(self, buffer: StepBuffer, axis: int) -> StepBuffer:
        if (repeated := buffer._replace(spread_axis=axis)) not in self._spread:
            size = buffer.node.size
            source, out = (_over_rows(b, Layout.of([size]), [size]) for b in (buffer, repeated))
            self.instructions.append(Instruction(spread, [Running, source], out, {"axis": axis}))
            self._spread.add(repeated)
        return repeated

    def _stack(self, node: Node, shape: Sequence[int], domain: int) -> Operand:
        """As `[rows * shape[0], *shape[1:]]`."""
        buffer, _, (pitch, stride, *strides), offset, _ = self._rows(node, shape, domain)
        if shape[0] > 1 and stride * shape[0] != pitch:
            self._in_a_buffer(node)
            return self._stack(node, shape, domain)
        return Operand(buffer, tuple(shape), (pitch // shape[0], *strides), offset, 0)

    def _weight(self, node: Node, shape: Sequence[int]) -> Operand:
        buffer, _, (_, *strides), offset, _ = self._rows(node, shape)
        return Operand(buffer, tuple(shape), tuple(strides), offset, None)


def _over_rows(buffer: StepBuffer, layout: Layout, shape: Sequence[int]) -> Operand:
    # BLAS refuses a stride of 0 even on an axis of one element, and torch would then copy.
    pairs = zip(shape, layout.strides_over(shape) or (), row_major(shape), strict=True)
    strides = [stride if extent > 1 else plain for extent, stride, plain in pairs]
    return Operand(buffer, (1, *shape), (buffer.node.size, *strides), layout.offset, 0)


def _groups_first(operand: Operand) -> Operand:
    buffer, (rows, groups, width), (pitch, stride, unit), offset, _ = operand
    return Operand(buffer, (groups, rows, width), (stride, pitch, unit), offset, 1)


def _cat(*parts: Tensor, out: Tensor) -> None:
    torch.cat(parts, 2, out=out)


def _is_flip(view: Node) -> bool:
    return any(stride < 0 for stride in view.layout.strides)


def _is_plain_product(node: Node) -> bool:
    return node.kind == "contract" and node.dtype.is_floating_point and not node.is_widening


def _fusable_product(node: Node, once: set[Node]) -> Node | None:
    """One with a weight, that only this sum uses.

    There is no `addcmul`: it rounds once, and the backward pass must find the same bits again.
    """
    for term in node.args if node.is_map("add") else ():
        if term in once and _is_plain_product(term) and term.domain == node.domain:
            groups, m, k, _ = term.contraction
            if groups * m == 1 < k and term.args[1].rate <= Rate.WEIGHT:
                return term
    return None
