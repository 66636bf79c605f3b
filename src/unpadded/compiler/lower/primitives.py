"""The few ops that become nodes directly. All others are written in terms of these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unpadded.compiler.ir import Layout, Node, build
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.ir.maps import COMPARISONS, MAPS, REDUCTIONS, identity
from unpadded.compiler.lower.tables import PRIMITIVES, Read, primitive

Dims = int | Sequence[int] | None


def axes_of(x: Tensor, dim: Dims) -> list[int]:
    """The axes that a reduction's `dim` names. Nothing, or an empty list, means all."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(d % x.dim() for d in dims) if dims and x.dim() else list(range(x.dim()))


def _map(op: str, read: Read, result: Tensor, *args: Any, **options: Any) -> Node:
    dtype = torch.result_type(*args) if op in COMPARISONS else result.dtype
    if dtype is torch.bool:
        op = {"add": "maximum", "mul": "minimum"}.get(op, op)
    if op in ("floor", "ceil", "trunc", "round") and not dtype.is_floating_point:
        return read(args[0])
    return build.apply(op, *(read(arg, result.shape, dtype) for arg in args))


def _reduce(
    op: str, read: Read, result: Tensor, x: Tensor, dim: Dims = None, *_: Any, **options: Any
) -> Node:
    node, shape, axes = read(x, None, result.dtype), list(x.shape), axes_of(x, dim)
    while axes:  # one run of neighbouring axes at a time, from the last
        stop = start = axes[-1] + 1
        while axes and axes[-1] == start - 1:
            start = axes.pop()
        sizes = (math.prod(part) for part in (shape[:start], shape[start:stop], shape[stop:]))
        node = build.reduce(op, node, *sizes)
        del shape[start:stop]
    return node


PRIMITIVES.update({op: partial(_map, op) for op in MAPS})
PRIMITIVES.update({op: partial(_reduce, op) for op in REDUCTIONS})


@primitive("where")
def _where(read: Read, result: Tensor, condition: Tensor, *branches: Tensor) -> Node:
    chosen = (read(branch, result.shape, result.dtype) for branch in branches)
    return build.apply("where", read(condition, result.shape, torch.bool), *chosen)


@primitive("clone", "_to_copy")
def _copy(read: Read, result: Tensor, x: Tensor, **options: Any) -> Node:
    return read(x, None, result.dtype)


@primitive("flip")
def _flip(read: Read, result: Tensor, x: Tensor, dims: Sequence[int]) -> Node:
    strides, offset = list(row_major(x.shape)), 0
    for axis in axes_of(x, dims) if dims else ():
        offset += (x.shape[axis] - 1) * strides[axis]
        strides[axis] *= -1
    return build.view(read(x), Layout.of(x.shape, strides, offset))


@primitive("cat")
def _cat(read: Read, result: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Node:
    outer = result.shape[: dim % result.dim()].numel()
    return build.concat([read(part, None, result.dtype) for part in parts], outer)


@primitive("mm", "bmm")
def _matmul(read: Read, result: Tensor, left: Tensor, right: Tensor) -> Node:
    groups, (m, k), n = left.shape[:-2].numel(), left.shape[-2:], right.shape[-1]
    return build.contract(read(left), read(right), groups, m, k, n)


@primitive("index_select")
def _index_select(read: Read, result: Tensor, x: Tensor, dim: int, index: Tensor) -> Node:
    outer, _, inner = _around(x, dim)
    rows = build.gather(read(x.movedim(dim, 0)), read(index), outer * inner)
    return _swap_leading(rows, index.numel(), outer, inner)


@primitive("index_add")
def _index_add(
    read: Read, result: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any
) -> Node:
    outer, n, inner = _around(x, dim)
    rows = build.scatter("sum", read(source.movedim(dim, 0)), read(index), n, outer * inner)
    return _combine("sum", read(x), _swap_leading(rows, n, outer, inner))


@primitive("index_copy")
def _index_copy(
    read: Read, result: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> Node:
    outer, n, inner = _around(x, dim)
    old, new = read(x.movedim(dim, 0)), read(source.movedim(dim, 0))
    return _swap_leading(build.overwrite(old, new, read(index), outer * inner), n, outer, inner)


@primitive("scatter")
def _scatter(
    read: Read, result: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> Node:
    values = read(source[tuple(map(slice, index.shape))])
    return build.overwrite(read(x), values, _flat_index(read, x, dim, index), 1)


@primitive("gather")
def _gather(read: Read, result: Tensor, x: Tensor, dim: int, index: Tensor, **options: Any) -> Node:
    return build.gather(read(x), _flat_index(read, x, dim, index), 1)


@primitive("scatter_reduce")
def _scatter_reduce(
    read: Read, result: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, op: str
) -> Node:
    values = read(source[tuple(map(slice, index.shape))])
    scattered = build.scatter(op, values, _flat_index(read, x, dim, index), x.numel(), 1)
    return _combine(op, read(x), scattered)


def _around(x: Tensor, dim: int) -> tuple[int, int, int]:
    shape = x.shape or torch.Size([1])
    dim %= len(shape)
    return shape[:dim].numel(), shape[dim], shape[dim + 1 :].numel()


def _swap_leading(node: Node, first: int, second: int, inner: int) -> Node:
    return build.view(node, Layout.of([second, first, inner], [inner, second * inner, 1]))


def _combine(op: str, base: Node, scattered: Node) -> Node:
    if base.kind == "constant" and base.number == identity(op, base.dtype):
        return scattered
    return build.apply(REDUCTIONS[op], base, scattered)


def _flat_index(read: Read, x: Tensor, dim: int, index: Tensor) -> Node:
    """Where in the flattened `x` each element of a `torch.gather` index points."""
    _, n, inner = _around(x, dim)
    strides = [0 if axis == dim % x.dim() else s for axis, s in enumerate(row_major(x.shape))]
    origins = torch.arange(x.numel()).as_strided(index.shape, strides or [0] * index.dim())
    along = build.check_index(read(index), n)
    along = build.apply("mul", along, read(inner, index.shape, torch.int64))
    origin = build.literal(origins)
    return along if origin.is_zero else build.apply("add", along, origin)
