"""What each kind of node means, in torch ops that every exporter knows.

`ir.evaluate` is quicker, but uses strides and reads the number of rows. Here a value is always
`[rows, size]`, where a weight has one row, and the number of rows may be data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpadded.compiler.ir import Layout, Node, Rate, ancestors
from unpadded.compiler.ir.evaluate import Values
from unpadded.compiler.ir.maps import MAPS, identity
from unpadded.export.fields import name_of


class Rows(NamedTuple):
    total: int
    owners: Mapping[int, Tensor]  # for each ragged axis, the row of each of its positions
    device: torch.device


def evaluate(roots: Iterable[Node], values: Values, rows: Rows) -> None:
    """Adds `roots`, and whatever they need that is missing, to `values`."""
    for node in ancestors(roots, values):
        if node.kind == "pool":
            values[node] = _pool(node, values[node.args[0]], rows)
        elif node.args:
            args = [_argument(node, arg, values[arg], rows) for arg in node.args]
            values[node] = _KINDS[node.kind](node, *args).reshape(-1, node.size)
        elif node.kind == "literal":
            numbers = np.frombuffer(node.data, name_of(node.dtype)).tolist()
            values[node] = torch.tensor([numbers], dtype=node.dtype, device=rows.device)
        else:
            values[node] = torch.full(
                (1, node.size), node.number, dtype=node.dtype, device=rows.device
            )


def _argument(node: Node, arg: Node, value: Tensor, rows: Rows) -> Tensor:
    """With the node's own rows, or with one where the op broadcasts it."""
    owners = rows.owners[node.ragged_axis] if node.ragged_axis else None
    if arg.rate > Rate.WEIGHT:
        return value if owners is None or arg.ragged_axis else value.index_select(0, owners)
    is_table = node.kind == "gather" and arg is node.args[0]
    broadcasts = is_table or node.kind == "contract" or (node.kind == "map" and len(node.args) > 1)
    if node.rate <= Rate.WEIGHT or broadcasts:
        return value
    return value.expand(rows.total if owners is None else owners.shape[0], -1)


def _map(node: Node, *args: Tensor) -> Tensor:
    if node.op in ("cast", "copy"):
        return args[0].to(node.dtype)
    if node.op == "check_index":  # a gather refuses the bound, but would count -1 from the end
        return args[0].where(args[0] >= 0, args[1])
    if node.args[-1].dtype is torch.bool and node.op not in ("eq", "ne"):
        parts = (arg if node.op == "where" and not at else arg.int() for at, arg in enumerate(args))
        return ~args[0] if node.op == "bitwise_not" else MAPS[node.op](*parts).bool()
    return _SPELLED_OUT.get(node.op, MAPS[node.op])(*args)


def _has_sign(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


def _copysign(magnitude: Tensor, x: Tensor) -> Tensor:
    return torch.where(_has_sign(x), -magnitude.abs(), magnitude.abs())


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    acute = (y / x).where((y != 0) | (x != 0), 0).abs().atan()
    return _copysign(torch.where(_has_sign(x), torch.pi - acute, acute), y)


def _log1p(x: Tensor) -> Tensor:
    """Kahan's way: the quotient undoes the rounding of `1 + x`. `_expm1` does likewise."""
    whole = 1 + x
    return x.where((whole == 1) | (x == torch.inf), whole.log() * (x / (whole - 1)))


def _expm1(x: Tensor) -> Tensor:
    whole = x.exp()
    near_zero = x.where(whole == 1, (whole - 1) * (x / whole.log()))
    return near_zero.where(x.abs() < 1, whole - 1)


# Those that the ONNX exporter lacks, or writes in a way that loses digits.
_SPELLED_OUT: dict[str, Callable[..., Tensor]] = {
    "atan2": _atan2,
    "copysign": _copysign,
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "log1p": _log1p,
    "expm1": _expm1,
}


def _view(node: Node, source: Tensor) -> Tensor:
    layout, size = node.layout, node.args[0].size
    if layout.is_contiguous:
        return source.narrow(1, layout.offset, layout.size)
    box = _as_box(source, size, layout)
    if box is not None:
        return box
    index = torch.full((), layout.offset, device=source.device)
    for extent, stride in zip(layout.shape, layout.strides, strict=True):
        index = index.unsqueeze(-1) + stride * torch.arange(extent, device=source.device)
    return source.index_select(1, index.flatten())


def _as_box(source: Tensor, size: int, layout: Layout) -> Tensor | None:
    """By slicing, transposing and broadcasting, if the window is a box in some shape."""
    moving = sorted(
        (at for at, s in enumerate(layout.strides) if s), key=lambda at: -layout.strides[at]
    )
    lines = [size, *(layout.strides[at] for at in moving), 1]
    if any(inner <= 0 or outer % inner for outer, inner in pairwise(lines)):
        return None
    shape = [outer // inner for outer, inner in pairwise(lines)]
    starts = [layout.offset % outer // inner for outer, inner in pairwise(lines)]
    extents = [*(layout.shape[at] for at in moving), 1]
    if any(
        start + extent > whole for start, extent, whole in zip(starts, extents, shape, strict=True)
    ):
        return None
    box = source.reshape(-1, *shape)
    for axis, (start, extent, whole) in enumerate(zip(starts, extents, shape, strict=True), 1):
        box = box.narrow(axis, start, extent) if extent < whole else box
    box = box.permute(0, *(1 + moving.index(at) for at in sorted(moving)), len(shape))
    kept = [extent if stride else 1 for extent, stride in zip(*layout[:2], strict=True)]
    return box.reshape(-1, *kept).expand(-1, *layout.shape)


def _concat(node: Node, *parts: Tensor) -> Tensor:
    shapes = ((-1, node.outer, arg.size // node.outer) for arg in node.args)
    return torch.cat([*map(Tensor.reshape, parts, shapes)], 2)


def _reduce(node: Node, source: Tensor) -> Tensor:
    op, *shape = node.reduction
    source = source.int() if node.dtype is torch.bool else source
    reduced: Tensor = getattr(torch, op)(source.reshape(-1, *shape), 2)
    return reduced.to(node.dtype)


def _contract(node: Node, left: Tensor, right: Tensor) -> Tensor:
    (groups, m, k, n), exact = node.contraction, node.dtype
    if not exact.is_floating_point:
        exact = torch.int32 if node.is_widening else torch.int64
    left, right = left.to(exact), right.to(exact)
    if groups == 1 and node.args[1].rate <= Rate.WEIGHT:
        return (left.reshape(-1, k) @ right.reshape(k, n)).to(node.dtype)
    return (left.reshape(-1, groups, m, k) @ right.reshape(-1, groups, k, n)).to(node.dtype)


def _gather(node: Node, source: Tensor, index: Tensor) -> Tensor:
    rows, inner = node.args[0].size // node.inner, node.inner
    if node.args[0].rate <= Rate.WEIGHT:
        return source.reshape(rows, inner).index_select(0, index.flatten())
    return source.reshape(-1, rows, inner).gather(1, index.unsqueeze(2).expand(-1, -1, inner))


def _scatter(node: Node, values: Tensor, index: Tensor) -> Tensor:
    op, inner = node.scatter
    index = index.unsqueeze(2).expand(-1, -1, inner)
    shape = (index.shape[0], node.size // inner, inner)
    return _folded(op, shape, 1, index, values.reshape(-1, node.args[1].size, inner))


def _pool(node: Node, source: Tensor, rows: Rows) -> Tensor:
    index = rows.owners[node.domain].unsqueeze(1).expand(-1, node.size)
    return _folded(node.op, (rows.total, node.size), 0, index, source)


def _folded(op: str, shape: tuple[int, ...], axis: int, index: Tensor, values: Tensor) -> Tensor:
    dtype, start = values.dtype, identity(op, values.dtype)
    values = values.int() if dtype is torch.bool else values
    return values.new_full(shape, start).scatter_reduce(axis, index, values, op).to(dtype)


_KINDS: dict[str, Callable[..., Tensor]] = {
    "map": _map,
    "view": _view,
    "concat": _concat,
    "reduce": _reduce,
    "contract": _contract,
    "gather": _gather,
    "scatter": _scatter,
    "opaque": lambda node, *args: node.function.compute(*(arg[0] for arg in args)),
}
