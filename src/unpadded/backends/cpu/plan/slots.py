"""Rewriting other ways to reach a few slots of a buffer as gathers, scatters and concats of it.

Indexing a later axis is recorded as indexing a transposed view, a one-hot mask as a pass over the
whole buffer, and a trimmed window as a view of a longer one. None of those could go in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from unpadded.compiler.ir import Layout, Node, build
from unpadded.compiler.ir.layout import cut, row_major
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.loop import DWARFS


def with_plain_slots(loop: Loop, size: int) -> Loop:
    """For the buffers of so many elements."""

    def first_of(rules: Sequence[Callable[[Node], Node | None]], node: Node) -> Node:
        is_buffer = any(n.varies and n.size == size for n in (node, *(a.base for a in node.args)))
        found = (rule(node) for rule in rules if is_buffer and not node.domain)
        return next(filter(None, found), node)

    others = _masked_write, _trimmed, _gathered, _strided, _written, _scattered, _padded
    for rules in ((_masked_sum,), others):  # or the mask of a sum would be taken for a write
        loop = loop.rewritten(partial(build.rewrite, rule=partial(first_of, rules)))
    return loop


def _trimmed(node: Node) -> Node | None:
    """`cat([window, x])[1:]` as `cat([window[1:], x])`."""
    if node.kind != "view" or (whole := node.args[0]).kind != "concat" or node.size % whole.outer:
        return None
    edges, start, width = build.part_edges(whole), node.layout.offset, node.size // whole.outer
    if node.layout != Layout.of([whole.outer, width], [edges[-1], 1], start):
        return None
    cuts = [start, *(edge for edge in edges if start < edge < start + width), start + width]
    if len(cuts) == 2 or start + width > edges[-1]:
        return None
    parts = [build.columns(whole, whole.outer, *span) for span in pairwise(cuts)]
    return build.concat(parts, whole.outer)


def _gathered(node: Node) -> Node | None:
    if node.kind != "gather" or node.args[0].kind != "view" or not node.args[0].varies:
        return None
    source, layout = node.args[0].window
    rows = _rows_under(layout, node.args[1], node.inner, source.size)
    return rows and build.gather(source, *rows)


def _strided(node: Node) -> Node | None:
    """A write to slots that lie apart, which is recorded as a list of where every slot is from."""
    if node.kind != "gather" or (whole := node.args[0]).kind != "concat":
        return None
    index, edges = node.args[1], build.part_edges(whole)
    is_listed = index.is_map("check_index") and index.args[0].kind == "literal"
    if not is_listed or (node.inner, whole.outer) != (1, 1) or node.size not in edges[:-1]:
        return None
    origins = torch.frombuffer(bytearray(index.args[0].data), dtype=torch.int64)
    (places,) = (origins != torch.arange(node.size)).nonzero(as_tuple=True)
    if len(places) > node.size // DWARFS or (origins[places] < node.size).any():
        return None
    split = edges.index(node.size)
    base, new = build.concat(whole.args[:split]), build.concat(whole.args[split:])
    values = build.gather(new, build.literal(origins[places] - node.size), 1)
    return _put(base, values, build.literal(places), 1)


def _put(base: Node, values: Node, index: Node, inner: int) -> Node:
    """A write to rows that differ. Into zeros it is a scatter, which can be added in place."""
    if base.is_zero:
        return build.scatter("sum", values, index, base.size // inner, inner)
    return build.overwrite(base, values, index, inner)


def _written(node: Node) -> Node | None:
    """A write into a transposed buffer, as the transpose of a write into the buffer."""
    if (found := build.as_overwrite(node)) and _inverse(found[0]):
        (source, layout), values, index, inner = found[0].window, *found[1:]
        rows = _rows_under(layout, index, inner, source.size)
        return rows and build.view(build.overwrite(source, values, *rows), layout)
    for base, added in (node.args, node.args[::-1]) if node.is_map("add") else ():
        if (back := _inverse(base)) and (scatter := _scattered(build.view(added, back))):
            return build.view(build.apply("add", base.args[0], scatter), base.layout)
    return None


def _scattered(node: Node) -> Node | None:
    """A transposed scatter, as one to other places."""
    if not (back := _inverse(node)) or (scatter := node.args[0]).kind != "scatter":
        return None
    (values, index), (op, inner) = scatter.args, scatter.scatter
    rows = _rows_under(back, index, inner, node.size)
    return rows and build.scatter(op, values, rows[0], node.size // rows[1], rows[1])


def _padded(node: Node) -> Node | None:
    """Adding a few numbers among zeros, as the gradient of a slice does."""
    for base, added in (node.args, node.args[::-1]) if node.is_map("add") else ():
        windows = build.part_windows(added) if added.kind == "concat" else []
        few = [(p, window) for p, window in zip(added.args, windows, strict=False) if not p.is_zero]
        if 0 < sum(part.size for part, _ in few) <= node.size // DWARFS:
            values = build.concat([part for part, _ in few])
            index = build.literal(torch.cat([_positions(window) for _, window in few]))
            return build.apply("add", base, build.scatter("sum", values, index, node.size, 1))
    return None


def _positions(layout: Layout) -> Tensor:
    """Those of a window's elements in its source."""
    positions = torch.tensor([layout.offset])
    for extent, stride in zip(layout.shape, layout.strides, strict=True):
        positions = (positions[:, None] + torch.arange(extent) * stride).flatten()
    return positions


def _inverse(node: Node) -> Layout | None:
    """The window that undoes a view, if that only reorders the axes of its source."""
    if node.kind != "view" or node.size != node.args[0].size:
        return None
    shape, strides, offset = node.layout
    axes = sorted(zip(strides, shape, row_major(shape), strict=True), reverse=True)
    strides, shape, places = zip(*axes, strict=True)
    is_whole = Layout.of(shape, strides, offset).is_whole(node.size)
    return Layout.of(shape, places) if is_whole else None


def _rows_under(layout: Layout, index: Node, inner: int, size: int) -> tuple[Node, int] | None:
    """The rows `index` of a window, as rows of its source of `size` elements, and their width."""
    if not (axes := cut(layout.shape, layout.size // inner)) or not axes[0]:
        return None
    (outer, row), strides = axes, layout.strides_over((*axes[0], *axes[1])) or ()
    is_run = row and strides[-1] == 1
    width = math.gcd(row[-1], size, layout.offset, *strides[:-1]) if is_run else 1
    starts = _positions(Layout(row, strides[len(outer) :], layout.offset))[::width] // width

    def each(op: str, node: Node, number: int) -> Node:
        return build.apply(op, node, build.constant(number, node.size, node.dtype))

    digits = (
        each("mul", each("fmod", each("div", index, place), extent), stride // width)
        for extent, place, stride in zip(outer, row_major(outer), strides, strict=False)
    )
    first = reduce(partial(build.apply, "add"), digits)
    first = build.view(first, Layout.of([index.size, len(starts)], [1, 0]))
    return build.apply("add", first, build.literal(starts.repeat(index.size))), width


class _Masked(NamedTuple):
    """`where(arange(rows) == row, chosen, rest)`, in which the row may be out of range."""

    row: Node  # kept in range
    is_in_range: Node
    width: int
    chosen: Node
    rest: Node

    def slot(self) -> Node:
        """The values that the row ends up with."""
        rows = (build.gather(n, self.row, self.width) for n in (self.chosen, self.rest))
        mask = build.view(self.is_in_range, Layout.of([self.width], [0]))
        return build.apply("where", mask, *map(_read_directly, rows))


def _read_directly(gather: Node) -> Node:
    source = gather.args[0]
    if source.kind == "constant":
        return build.constant(source.number, gather.size, gather.dtype)
    return _gathered(gather) or gather


def _as_masked(node: Node) -> _Masked | None:
    if not node.is_map("where") or not (mask := node.args[0].window[0]).is_map("eq", "ne"):
        return None
    sides = (build.view(side, node.args[0].window[1]).window for side in mask.args)
    (labels, layout), (position, window) = sorted(sides, key=lambda side: side[0].varies)
    rows, width = labels.size, node.size // labels.size
    if not position.varies or any(window.strides):
        return None
    if rows < DWARFS or layout != Layout.of([rows, width], [1, 0]) or not _counts_up(labels):
        return None
    row = build.view(position, Layout.of([1], [1], window.offset))
    low, high = (build.constant(edge, 1, row.dtype) for edge in (0, rows - 1))
    kept = build.apply("minimum", build.apply("maximum", row, low), high)
    chosen, rest = node.args[1:] if mask.op == "eq" else node.args[:0:-1]
    return _Masked(kept, build.apply("eq", kept, row), width, chosen, rest)


def _counts_up(labels: Node) -> bool:
    numbers = (torch.arange(labels.size, dtype=dtype) for dtype in (torch.int64, torch.int32))
    return labels in map(build.literal, numbers)


def _masked_write(node: Node) -> Node | None:
    masked = _as_masked(node)
    return masked and _put(masked.rest, masked.slot(), masked.row, masked.width)


def _masked_sum(node: Node) -> Node | None:
    if node.kind != "reduce" or not (masked := _as_masked(node.args[0])):
        return None
    op, outer, _, inner = node.reduction
    is_slot = masked.rest.is_zero and (op, outer, inner) == ("sum", 1, masked.width)
    return masked.slot() if is_slot else None
