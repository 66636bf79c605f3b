"""Constructors of nodes. Each verifies its arguments, and simplifies where no bit of the result
can change, so every graph is well formed and in a normal form from the start."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from unpadded.compiler.ir.layout import Layout
from unpadded.compiler.ir.maps import COMPARISONS, MAPS, REDUCTIONS, identity
from unpadded.compiler.ir.node import (
    Contraction,
    Node,
    Opaque,
    Rate,
    Reduction,
    Scatter,
    ancestors,
    intern,
)

_WIDENING = {
    (torch.bfloat16, torch.bfloat16, torch.float32),
    (torch.int8, torch.int8, torch.int32),
    (torch.uint8, torch.int8, torch.int32),
}


def placeholder(name: str, size: int, dtype: torch.dtype, rate: Rate, axis: int = 0) -> Node:
    return intern("input", (), name, size, dtype, rate, axis)


def constant(value: float, size: int, dtype: torch.dtype) -> Node:
    kind = float if dtype.is_floating_point else bool if dtype is torch.bool else int
    return intern("constant", (), kind(value), size, dtype)


def literal(tensor: Tensor) -> Node:
    flat = tensor.detach().flatten().cpu().clone(memory_format=torch.contiguous_format)
    if len(flat) == 0:
        return constant(0, 0, flat.dtype)
    data = flat.view(torch.uint8).numpy().tobytes()
    if data == data[: flat.element_size()] * len(flat):
        return constant(flat[0].item(), len(flat), flat.dtype)
    return intern("literal", (), data, len(flat), flat.dtype)


def apply(op: str, *args: Node) -> Node:
    """An elementwise operation, on arguments of one size and one dtype."""
    last = args[-1]
    operands = args[1:] if op == "where" else args
    _verify(op in MAPS or op in ("copy", "check_index"), op, args)
    _verify(all(arg.size == last.size for arg in args), op, args)
    _verify(all(arg.dtype is last.dtype for arg in operands), op, args)
    if op == "mul" and args[0].kind == "constant":
        args, last = args[::-1], args[0]
    if op in ("mul", "div") and last.kind == "constant" and last.number == 1:
        return args[0]
    if op == "where" and args[0].kind == "constant":
        return args[1] if args[0].number else last
    return intern("map", args, op, last.size, torch.bool if op in COMPARISONS else last.dtype)


def cast(node: Node, dtype: torch.dtype) -> Node:
    if node.dtype is dtype:
        return node
    if node.kind == "constant":
        return constant(
            torch.tensor(node.number, dtype=node.dtype).to(dtype).item(), node.size, dtype
        )
    return intern("map", (node,), "cast", node.size, dtype)


def check_index(index: Node, bound: int) -> Node:
    """`index`, which raises an `IndexError` when it is computed unless `0 <= index < bound`."""
    if index.is_map("check_index") and index.args[1].number <= bound:
        return index
    return apply("check_index", cast(index, torch.int64), constant(bound, index.size, torch.int64))


def view(node: Node, layout: Layout) -> Node:
    if layout.is_whole(node.size):
        return node
    if node.kind == "constant" or layout.size == 0:
        return constant(node.number if layout.size else 0, layout.size, node.dtype)
    _verify(layout.bounds[0] >= 0 and layout.bounds[1] < node.size, layout, (node,))
    if node.kind == "view" and (composed := layout.through(node.layout)):
        return view(node.args[0], composed)
    if node.kind == "concat" and (part := _view_of_one_part(node, layout)):
        return part
    return intern("view", (node,), layout, layout.size, node.dtype)


def columns(node: Node, rows: int, start: int, stop: int) -> Node:
    """`node[:, start:stop]`, taking the node as a matrix of so many `rows`."""
    return view(node, Layout.of([rows, stop - start], [node.size // rows, 1], start))


def transpose(node: Node, groups: int, rows: int, width: int) -> Node:
    """Swaps the last two axes of `[groups, rows, width]`."""
    return view(node, Layout.of([groups, width, rows], [rows * width, 1, width]))


def concat(parts: Sequence[Node], outer: int = 1) -> Node:
    dtype = parts[0].dtype
    _verify(all(p.dtype is dtype and p.size % max(outer, 1) == 0 for p in parts), "concat", parts)
    flat = [q for p in parts for q in (p.args if p.kind == "concat" and p.outer == outer else [p])]
    merged: list[Node] = []
    for is_zero, group in groupby((p for p in flat if p.size), lambda p: p.is_zero):
        run = list(group)
        merged += [constant(0, sum(p.size for p in run), dtype)] if is_zero else run
    if len(merged) == 1:
        return merged[0]
    return intern("concat", tuple(merged), outer, sum(p.size for p in merged), dtype)


def part_edges(node: Node) -> list[int]:
    """The column at which each part of a concat starts, and then its whole width."""
    return [0, *accumulate(part.size // node.outer for part in node.args)]


def part_windows(node: Node) -> list[Layout]:
    """Where each part of a concat lies in it."""
    edges = part_edges(node)
    return [Layout.of([node.outer, b - a], [edges[-1], 1], a) for a, b in pairwise(edges)]


def reduce(op: str, node: Node, outer: int, n: int, inner: int) -> Node:
    _verify(op in REDUCTIONS and node.size == outer * n * inner, op, (node,))
    if n == 0:
        return constant(identity(op, node.dtype), outer * inner, node.dtype)
    if n == 1:
        return node
    return intern("reduce", (node,), Reduction(op, outer, n, inner), outer * inner, node.dtype)


def contract(
    left: Node, right: Node, groups: int, m: int, k: int, n: int, dtype: torch.dtype | None = None
) -> Node:
    """A batch of matrix products, summed in `dtype`. A weight always ends up on the right."""
    fits, dtype = left.size == groups * m * k and right.size == groups * k * n, dtype or left.dtype
    dtypes = (left.dtype, right.dtype, dtype)
    _verify(fits and (len(set(dtypes)) == 1 or dtypes in _WIDENING), "contract", (left, right))
    if k == 0:
        return constant(0, groups * m * n, dtype)
    if left.rate <= Rate.WEIGHT < right.rate:
        left, right = transpose(right, groups, k, n), transpose(left, groups, m, k)
        return transpose(contract(left, right, groups, n, k, m, dtype), groups, n, m)
    return intern("contract", (left, right), Contraction(groups, m, k, n), groups * m * n, dtype)


def gather(source: Node, index: Node, inner: int) -> Node:
    if index.size * inner == 0:
        return constant(0, 0, source.dtype)
    _verify(source.size > 0 and source.size % inner == 0, "gather", (source,))
    args = (source, check_index(index, source.size // inner))
    return intern("gather", args, inner, index.size * inner, source.dtype)


def scatter(op: str, values: Node, index: Node, n: int, inner: int) -> Node:
    _verify(op in REDUCTIONS and values.size == index.size * inner, "scatter", (values, index))
    if values.size == 0:
        return constant(identity(op, values.dtype), n * inner, values.dtype)
    return intern(
        "scatter", (values, check_index(index, n)), Scatter(op, inner), n * inner, values.dtype
    )


def overwrite(base: Node, values: Node, index: Node, inner: int) -> Node:
    """`base` with its rows `index` set to `values`. The last write to a row wins."""
    if values.size == 0:
        return base
    n, rows = base.size // inner, torch.arange((base.size + values.size) // inner)
    origins = apply("maximum", literal(rows[:n]), scatter("amax", literal(rows[n:]), index, n, 1))
    return gather(concat([base, values]), origins, inner)


def as_overwrite(node: Node) -> tuple[Node, Node, Node, int] | None:
    """The arguments that `overwrite` made this node from, if it did."""
    if node.kind != "gather" or node.args[0].kind != "concat":
        return None
    if not node.args[1].is_map("check_index"):  # it was saved, and does not show where it is from
        return None
    parts, edges, origins = node.args[0].args, part_edges(node.args[0]), node.args[1].args[0]
    if not (origins.is_map("maximum") and origins.args[1].kind == "scatter"):
        return None
    index = origins.args[1].args[1]
    if node.size not in edges or edges[-1] != node.size + index.size * node.inner:
        return None
    base, values = concat(parts[: edges.index(node.size)]), concat(parts[edges.index(node.size) :])
    found = base, values, index, node.inner
    # An index that the forward pass has checked and saved is not checked again.
    unchecked = {check_index(index, base.size // node.inner): index}
    return found if substitute([overwrite(*found)], unchecked) == [node] else None


def opaque(function: Opaque, args: Sequence[Node], size: int, dtype: torch.dtype) -> Node:
    return intern("opaque", tuple(args), function, size, dtype)


def spread(node: Node, axis: int) -> Node:
    """`node` as a value that each position of a ragged axis has, even if all have the same."""
    if node.ragged_axis == axis:
        return node
    _verify(not node.ragged_axis, "spread", (node,))
    rate = max(node.rate, Rate.SEQUENCE)
    return intern("map", (node,), "copy", node.size, node.dtype, rate, axis)


def pool(op: str, node: Node) -> Node:
    _verify(op in REDUCTIONS and (node.ragged_axis > 0 or node.size == 0), "pool", (node,))
    return intern("pool", (node,), op, node.size, node.dtype, ragged_axis=0)


def for_each_token(node: Node) -> Node:
    """`node` as a value that each token has, even if all have the same."""
    if node.varies:
        return node
    return intern("map", (node,), "copy", node.size, node.dtype, Rate.TOKEN)


def total(node: Node, rate: Rate) -> Node:
    """`node` summed over all its rows (`WEIGHT`), or over the tokens of each `SEQUENCE`.

    A product or a scatter is summed as one operation, so its value for a single row, which is as
    large as a weight, never exists.
    """
    _verify(node.dtype.is_floating_point and (node.rate > rate or not node.size), "total", (node,))
    is_product = node.kind == "contract" and all(arg.rate > Rate.WEIGHT for arg in node.args)
    is_fused = is_product or (node.kind == "scatter" and node.scatter.op == "sum")
    if node.is_total or not (is_fused and rate is Rate.WEIGHT):
        node = apply("copy", node)
    axis = node.ragged_axis if rate is Rate.SEQUENCE else 0
    return intern(node.kind, node.args, node.attr, node.size, node.dtype, rate, axis)


def with_args(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments."""
    if tuple(args) == node.args:
        return node
    if node.kind == "view":
        return view(args[0], node.layout)
    if node.kind == "concat":
        return concat(args, node.outer)
    if (node.kind == "pool" or node.is_total) and not any(arg.ragged_axis for arg in args):
        args = [spread(args[0], node.domain), *args[1:]]  # each position still counts
    fields = (node.kind, tuple(args), node.attr, node.size, node.dtype)
    if node.is_total or node.is_map("copy"):
        return intern(*fields, node.rate, node.ragged_axis)
    return intern(*fields, ragged_axis=0 if node.kind == "pool" else None)


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Rebuilds a graph from its leaves up. `rule` gets each node, on its rebuilt arguments."""
    done: dict[Node, Node] = {}
    for node in ancestors(roots):
        done[node] = rule(with_args(node, [done[arg] for arg in node.args]))
    return [done[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    done = dict(replacements)
    for node in ancestors(roots, done):
        done[node] = with_args(node, [done[arg] for arg in node.args])
    return [done[root] for root in roots]


def _view_of_one_part(node: Node, layout: Layout) -> Node | None:
    outer, edges = node.outer, part_edges(node)
    shape = (outer, edges[-1])
    column = layout.through(Layout(shape, (0, 1), 0))
    for part, start, stop in zip(node.args, edges, edges[1:], strict=False):
        if column and start <= column.bounds[0] and column.bounds[1] < stop:
            inside = layout.through(Layout(shape, (stop - start, 1), -start))
            return view(part, inside) if inside else None
    return None


def _verify(holds: bool, what: object, args: Sequence[Node]) -> None:
    if not holds:
        raise AssertionError(f"Malformed node: {what} of {list(args)}")
