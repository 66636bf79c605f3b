"""What each kind of node means, in torch ops.

A value has a leading axis of rows, which has extent 1 for a weight or a constant. The other axes
may have any shape of the node's size, so that a broadcast need not be copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unpadded.compiler.ir.maps import MAPS, identity
from unpadded.compiler.ir.node import Contraction, Node, ancestors

Values = dict[Node, Tensor]

_BLOCK_ROWS = 4096


class Rows(NamedTuple):
    """The rows that a graph is evaluated on.

    A value with a ragged axis has a row for each of its positions, and `owners[axis]` tells whose.
    """

    total: int
    device: torch.device
    owners: Mapping[int, Tensor] = MappingProxyType({})

    def of(self, node: Node) -> int:
        return len(self.owners[node.ragged_axis]) if node.ragged_axis else self.total


def evaluate(roots: Iterable[Node], values: Values, rows: Rows) -> None:
    """Adds `roots`, and whatever they need that is missing, to `values`."""
    compute(ancestors(roots, values), values, rows)


def compute(nodes: Iterable[Node], values: Values, rows: Rows) -> None:
    """Adds `nodes` to `values`, in the order given."""
    for node in nodes:
        if not node.args:
            values[node] = _leaf(node, rows.device)
        elif node.kind == "pool":
            values[node] = _pool(node, values[node.args[0]], rows)
        elif node.is_total:
            values[node] = sum_over_rows(node, *arguments(node, values, rows))
        else:
            values[node] = _KINDS[node.kind](node, *arguments(node, values, rows))


def arguments(node: Node, values: Values, rows: Rows) -> list[Tensor]:
    """The values of a node's arguments, each with the node's own rows or with one for all."""
    if not (node.domain or node.is_total):
        return [values[arg] for arg in node.args]
    owners, found = rows.owners.get(node.domain), []
    for arg in node.args:
        value = values[arg]
        if owners is not None and not arg.ragged_axis and len(value) != 1:
            value = value[owners]
        if node.is_total or node.is_spread:
            value = value.expand(rows.total if owners is None else len(owners), *value.shape[1:])
        found.append(value)
    return found


def sum_over_rows(node: Node, *args: Tensor) -> Tensor:
    """The share that these rows have in a total over all tokens."""
    rows = _rows(args)
    if node.kind == "map":
        return args[0].sum(0).reshape(1, node.size)
    # torch adds the terms of a product or a scatter one by one, and so would lose digits.
    block = max(_BLOCK_ROWS, node.size // node.args[0].size)
    if rows > block and node.dtype is torch.float32:
        blocks = zip(*(flat(arg, rows).split(block) for arg in args), strict=True)
        return reduce(Tensor.add_, (sum_over_rows(node, *each) for each in blocks))
    if node.kind == "contract":
        (groups, m, k, n), args = node.contraction, tuple(arg.to(node.dtype) for arg in args)
        left = _shaped(args[0], rows, groups, m, k).permute(1, 2, 0, 3).flatten(2)
        right = _shaped(args[1], rows, groups, k, n).transpose(0, 1).flatten(1, 2)
        return torch.bmm(left, right).view(1, node.size)
    values, index = (flat(arg, rows).flatten()[None] for arg in args)
    return _scatter(node, values, index)


def flat(value: Tensor, rows: int | None = None) -> Tensor:
    """`value` as `[rows, size]`."""
    value = value.flatten(1)
    return value if rows is None else value.expand(rows, -1)


def _rows(args: Iterable[Tensor]) -> int:
    return next((arg.shape[0] for arg in args if arg.shape[0] != 1), 1)


def _shaped(value: Tensor, rows: int, *shape: int) -> Tensor:
    return value.reshape(value.shape[0], *shape).expand(rows, *shape)


def _leaf(node: Node, device: torch.device) -> Tensor:
    if node.kind == "constant":
        # Through a tensor, so that a number too large for the dtype becomes an infinity.
        value = torch.tensor(node.number, dtype=node.dtype)
        return value.to(device).expand(1, node.size)
    if node.kind == "literal":
        return torch.frombuffer(bytearray(node.data), dtype=node.dtype).to(device)[None]
    raise AssertionError(f"No value was given for {node}.")


def _map(node: Node, *args: Tensor) -> Tensor:
    if node.op in ("cast", "copy"):
        return args[0].to(node.dtype)
    if node.op == "check_index":
        return _check_index(args[0], int(node.args[1].number))
    if max(map(Tensor.dim, args)) > 2:
        shape = max((arg.shape[1:] for arg in args), key=len)
        args = tuple(arg.reshape(arg.shape[0], *shape) for arg in args)
    return MAPS[node.op](*args)


def _check_index(index: Tensor, bound: int) -> Tensor:
    # torch's own check, which on a GPU does not make the host wait.
    zeros = index.new_zeros(1).expand(bound)
    try:
        return index + zeros.gather(0, index.flatten()).view(index.shape)
    except RuntimeError:
        if not index.is_cpu:
            raise
        raise index_error(int(index[(index < 0) | (index >= bound)][0]), bound) from None


def division_error() -> RuntimeError:
    return RuntimeError("ZeroDivisionError: the step divided an integer by zero.")


def index_error(index: int, bound: int) -> IndexError:
    return IndexError(f"The step used index {index}, which is out of range for a size of {bound}.")


def _view(node: Node, source: Tensor) -> Tensor:
    source, layout = flat(source), node.layout
    row_stride, unit = source.stride()
    window = source.as_strided(
        (source.shape[0], *(layout.shape or [1])),
        (row_stride, *([abs(stride) * unit for stride in layout.strides] or [0])),
        source.storage_offset() + layout.bounds[0] * unit,
    )
    backwards = [axis + 1 for axis, stride in enumerate(layout.strides) if stride < 0]
    return window.flip(backwards) if backwards else window


def _concat(node: Node, *parts: Tensor) -> Tensor:
    rows, outer = _rows(parts), node.outer
    widths = [part.size // outer for part in node.args]
    return torch.cat([_shaped(p, rows, outer, w) for p, w in zip(parts, widths, strict=True)], 2)


def _reduce(node: Node, source: Tensor) -> Tensor:
    op, *shape = node.reduction
    reduced: Tensor = getattr(torch, op)(source.reshape(source.shape[0], *shape), 2)
    return reduced.to(node.dtype)


def _contract(node: Node, left: Tensor, right: Tensor) -> Tensor:
    if node.is_widening:
        exact = node.dtype if node.dtype.is_floating_point else torch.float64
        return _product(node.contraction, left.to(exact), right.to(exact)).to(node.dtype)
    return _product(node.contraction, left, right)


def _product(contraction: Contraction, left: Tensor, right: Tensor) -> Tensor:
    (groups, m, k, n), rows = contraction, left.shape[0]
    left, right = left.reshape(rows, groups, m, k), right.reshape(right.shape[0], groups, k, n)
    if k == 1 or not left.is_floating_point():
        return (left.unsqueeze(-1) * right.unsqueeze(2)).sum(3, dtype=left.dtype)
    if right.shape[0] != 1:
        return left @ right
    product = torch.bmm(left.transpose(0, 1).flatten(1, 2), right[0])
    return flat(product.view(groups, rows, m * n).transpose(0, 1))


def _gather(node: Node, source: Tensor, index: Tensor) -> Tensor:
    inner, index = node.inner, flat(index)
    source = source.reshape(source.shape[0], node.args[0].size // inner, inner)
    if source.shape[0] == 1:
        return source[0][index].flatten(1)
    return source.gather(
        1, index[..., None].expand(source.shape[0], index.shape[1], inner)
    ).flatten(1)


def _scatter(node: Node, values: Tensor, index: Tensor) -> Tensor:
    (op, inner), index = node.scatter, flat(index)
    rows = _rows((values, index))
    values = _shaped(values, rows, index.shape[1], inner)
    result = values.new_full((rows, node.size // inner, inner), identity(op, node.dtype))
    return result.scatter_reduce_(1, index[..., None].expand_as(values), values, op).flatten(1)


def _pool(node: Node, source: Tensor, rows: Rows) -> Tensor:
    owners = rows.owners[node.domain]
    source = flat(source, len(owners))
    result = source.new_full((rows.total, node.size), identity(node.op, node.dtype))
    if node.op == "sum":
        return result.index_add_(0, owners, source)
    return result.scatter_reduce_(0, owners[:, None].expand_as(source), source, node.op)


def _opaque(node: Node, *args: Tensor) -> Tensor:
    rows = zip(*(flat(arg, _rows(args)) for arg in args), strict=True)
    return torch.stack([node.function.compute(*row).reshape(node.size) for row in rows])


_KINDS: dict[str, Callable[..., Any]] = {
    "map": _map,
    "view": _view,
    "concat": _concat,
    "reduce": _reduce,
    "contract": _contract,
    "gather": _gather,
    "scatter": _scatter,
    "opaque": _opaque,
}
