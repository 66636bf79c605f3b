"""Slicing, gathering and ranking."""

from __future__ import annotations

import builtins
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.layers.basics import Sizes, actual_sizes, declared_sizes
from unpadded.fluid.op_types import defines, unless_first_axis
from unpadded.fluid.variable import Spec, Variable, check_variable


def slice(input: Variable, axes: Sequence[int], starts: Sizes, ends: Sizes) -> Variable:
    return cut(input, axes, starts, ends)


def cut(
    input: Variable, axes: Sequence[int], starts: Sizes, ends: Sizes, dropped: Sequence[int] = ()
) -> Variable:
    """`slice`, which takes only the item at its start from each of the `dropped` axes."""
    layer = Layer("slice")
    x = layer.variable(input)
    (lows, computed_lows), (highs, computed_highs) = declared_sizes(starts), declared_sizes(ends)
    shape = list(x.shape)
    for axis, start, end in zip(axes, lows, highs, strict=True):
        is_unknown = shape[axis] == -1 or computed_lows or computed_highs
        shape[axis] = -1 if is_unknown else len(range(shape[axis])[start:end])
        if axis in dropped and not shape[axis]:
            raise IndexError(f"Axis {axis} of {x} has no item {start}.")
    kept = tuple(size for axis, size in enumerate(shape) if axis not in dropped)
    spec = Spec(kept or (1,), x.dtype, 0 if 0 in axes else x.lod_level)
    attrs = {"axes": (*axes,), "starts": lows, "ends": highs, "decrease_axis": (*dropped,)}
    return layer.emit(_slice, [x, computed_lows, computed_highs], attrs, specs=[spec])[0]


@defines(
    "slice: Input StartsTensor|StartsTensorList? EndsTensor|EndsTensorList? -> Out",
    unless_first_axis("axes"),
)
def _slice(
    x: Tensor,
    computed_starts: Tensor | None,
    computed_ends: Tensor | None,
    *,
    axes: Sequence[int] = (),
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    index: list[builtins.slice | int] = [builtins.slice(None)] * x.dim()
    bounds = actual_sizes(starts, computed_starts), actual_sizes(ends, computed_ends)
    for axis, start, end in zip(axes, *bounds, strict=True):
        index[axis] = start if axis in decrease_axis else builtins.slice(start, end)
    sliced: Tensor = torch.atleast_1d(x[tuple(index)])
    return sliced


def strided_slice(
    input: Variable,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int],
) -> Variable:
    return apply(
        _stride, input, axes=(*axes,), starts=(*starts,), ends=(*ends,), strides=(*strides,)
    )


@defines("strided_slice: Input -> Out", unless_first_axis("axes"), decrease_axis=((),))
def _stride(
    x: Tensor,
    *,
    axes: Sequence[int] = (),
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        # Like Paddle's, a negative stride counts from the low end, and then turns the result.
        span = (
            range(x.shape[axis])[start:end]
            if stride > 0
            else range(x.shape[axis])[start:end:-1][::-1]
        )
        x = x[(*[builtins.slice(None)] * axis, builtins.slice(span.start, span.stop, abs(stride)))]
        x = x if stride > 0 else x.flip(axis)
    return x


def gather(input: Variable, index: Variable, overwrite: bool = True) -> Variable:
    return apply(_gather, input, index)


@defines("gather: X Index -> Out", "drop")
def _gather(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows.flatten())


def gather_nd(input: Variable, index: Variable, name: str | None = None) -> Variable:
    """The last axis of `index` holds a position in the first axes of `input`."""
    return apply(_gather_nd, input, index, name=name)


@defines("gather_nd: X Index -> Out")
def _gather_nd(x: Tensor, index: Tensor) -> Tensor:
    return x[index.long().unbind(-1)]


def where(condition: Variable) -> Variable:
    """The position of each true element, as `[elements, axes]`."""
    rank = len(check_variable(condition, "condition").shape)
    return apply(_where, condition, spec=Spec((-1, rank), torch.int64))


@defines("where_index: Condition -> Out", "drop")
def _where(condition: Tensor) -> Tensor:
    return condition.nonzero()


def one_hot(input: Variable, depth: int) -> Variable:
    """float32 rows of `depth` for ids of shape `[rows, 1]`."""
    return apply(_one_hot, input, depth=depth)


def one_hot_of_any_shape(input: Variable, depth: int) -> Variable:
    """`fluid.one_hot`, which adds an axis to the ids whatever their shape."""
    return apply(_one_hot_v2, input, depth=depth)


@defines("one_hot: X -> Out")
def _one_hot(ids: Tensor, *, depth: int = 1) -> Tensor:
    return F.one_hot(plain_ids(ids), depth).float()


@defines("one_hot_v2: X -> Out")
def _one_hot_v2(ids: Tensor, *, depth: int = 1) -> Tensor:
    return _one_hot(ids.unsqueeze(-1), depth=depth)


_argmax = defines("arg_max: X -> Out", "drop")(
    lambda x, *, axis=0, keepdims=False: torch.atleast_1d(x.argmax(axis, keepdims))
)
_argmin = defines("arg_min: X -> Out", "drop")(
    lambda x, *, axis=0, keepdims=False: torch.atleast_1d(x.argmin(axis, keepdims))
)
_argsort = defines("argsort: X -> Out Indices")(
    lambda x, *, axis=-1, descending=False: (*x.sort(dim=axis, descending=descending, stable=True),)
)
_top_k = defines("top_k: X -> Out Indices")(
    # Of equal values, max gives the first, as Paddle does.
    lambda x, *, k=1: tuple(x.max(-1, keepdim=True) if k == 1 else x.topk(k))
)


def argmax(x: Variable, axis: int = 0) -> Variable:
    return apply(_argmax, x, axis=axis)


def argmin(x: Variable, axis: int = 0) -> Variable:
    return apply(_argmin, x, axis=axis)


def argsort(
    input: Variable, axis: int = -1, descending: bool = False, name: str | None = None
) -> list[Variable]:
    """The sorted values, and their indices."""
    return Layer("argsort", name).emit(_argsort, [input], {"axis": axis, "descending": descending})


def topk(input: Variable, k: int, name: str | None = None) -> list[Variable]:
    """The largest values along the last axis, and their indices. The values stop gradients."""
    layer = Layer("top_k", name)
    x, specs = layer.variable(input), None
    if x.shape[-1] == -1:
        spec = x.spec._replace(shape=(*x.shape[:-1], k))
        specs = [spec, spec._replace(dtype=torch.int64)]
    values, indices = layer.emit(_top_k, [x], {"k": k}, specs=specs)
    values.stop_gradient = True
    return [values, indices]


def plain_ids(ids: Tensor) -> Tensor:
    """int64 ids without the last axis of size 1 that Paddle gives them."""
    if ids.is_floating_point():
        raise TypeError("Ids and labels must be integers. Declare them with dtype='int64'.")
    return (ids.squeeze(-1) if ids.dim() > 1 else ids).long()
