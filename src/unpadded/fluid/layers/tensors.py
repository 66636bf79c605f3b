"""Reshaping and rearranging."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.layers.activations import activate
from unpadded.fluid.layers.basics import Sizes, actual_sizes, declared_sizes
from unpadded.fluid.op_types import defines, unless_first_axis
from unpadded.fluid.variable import Spec, Variable, check_variable


def reshape(
    x: Variable,
    shape: Sizes,
    actual_shape: Variable | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """A size of 0 copies the input's. The LoD stays if the number of rows does."""
    layer, (sizes, computed) = Layer("reshape2", name), declared_sizes(shape)
    x, specs, computed = layer.variable(x), None, actual_shape or computed
    known = _with_copied(sizes, x.shape)
    given, wanted = (math.prod(size for size in s if size > 0) for s in (x.shape, known))
    if computed or (-1 in x.shape and given % wanted + (-1 not in known)):
        # Only some batch sizes fit, and the samples of shape inference may not be among them.
        specs = [Spec(tuple(known), x.dtype)]
    return activate(layer.emit(_reshape, [x, computed], {"shape": sizes}, specs=specs)[0], act)


@defines("reshape2 reshape: X Shape|ShapeTensor? -> Out; XShape")
def _reshape(x: Tensor, computed: Tensor | None, *, shape: Sequence[int] = ()) -> Tensor:
    return x.reshape(_with_copied(actual_sizes(shape, computed), x.shape))


def _with_copied(sizes: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]


def flatten(x: Variable, axis: int = 1, name: str | None = None) -> Variable:
    return apply(_flatten, x, name=name, axis=axis)


@defines("flatten2 flatten: X -> Out; XShape")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(input: Variable, axes: Sequence[int], name: str | None = None) -> Variable:
    """Without `axes`, removes those that are declared with size 1."""
    layer = Layer("squeeze2", name)
    x = layer.variable(input)
    dims = tuple(axes) or tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    specs = None
    if any(x.shape[dim] == -1 for dim in dims if -len(x.shape) <= dim < len(x.shape)):
        gone = {dim % len(x.shape) for dim in dims if x.shape[dim] in (1, -1)}
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in gone)
        specs = [Spec(shape or (1,), x.dtype, 0 if 0 in gone else x.lod_level)]
    return layer.emit(_squeeze, [x], {"axes": dims}, specs=specs)[0]


@defines("squeeze2 squeeze: X -> Out; XShape")
def _squeeze(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    squeezed: Tensor = torch.atleast_1d(x.squeeze(tuple(axes)) if axes else x.squeeze())
    return squeezed


def unsqueeze(input: Variable, axes: int | Sequence[int], name: str | None = None) -> Variable:
    return apply(_unsqueeze, input, name=name, axes=(axes,) if isinstance(axes, int) else (*axes,))


@defines(
    "unsqueeze2 unsqueeze: X -> Out; XShape",
    lambda attrs, rank: "drop" if 0 in attrs["axes"] else "keep",
)
def _unsqueeze(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    for axis in axes:
        x = x.unsqueeze(axis)
    return x


def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    return apply(_transpose, x, name=name, axis=tuple(perm))


@defines("transpose2 transpose: X -> Out; XShape", "drop")
def _transpose(x: Tensor, *, axis: Sequence[int] = ()) -> Tensor:
    return x.permute(*axis)


def reverse(x: Variable, axis: int | Sequence[int]) -> Variable:
    return apply(_reverse, x, axis=(axis,) if isinstance(axis, int) else tuple(axis))


@defines("reverse: X -> Out", "drop")
def _reverse(x: Tensor, *, axis: Sequence[int] = ()) -> Tensor:
    return x.flip(tuple(axis))


def expand(x: Variable, expand_times: Sizes, name: str | None = None) -> Variable:
    (times, computed), spec = declared_sizes(expand_times), None
    if computed:
        pairs = zip(check_variable(x, "The input of expand").shape, times, strict=True)
        shape = tuple(-1 if -1 in pair else math.prod(pair) for pair in pairs)
        spec = Spec(shape, x.dtype, x.lod_level if times[0] == 1 else 0)
    return apply(_expand, x, computed, name=name, spec=spec, expand_times=times)


@defines("expand: X ExpandTimes|expand_times_tensor? -> Out")
def _expand(x: Tensor, computed: Tensor | None, *, expand_times: Sequence[int] = ()) -> Tensor:
    return x.tile(actual_sizes(expand_times, computed))


def expand_as(x: Variable, target_tensor: Variable, name: str | None = None) -> Variable:
    spec = Spec(check_variable(target_tensor, "target_tensor").shape, check_variable(x, "x").dtype)
    return apply(_expand_as, x, target_tensor, name=name, spec=spec)


@defines("expand_as: X target_tensor -> Out", "drop")
def _expand_as(x: Tensor, like: Tensor) -> Tensor:
    tiled = x.tile([whole // part for whole, part in zip(like.shape, x.shape, strict=True)])
    if tiled.shape != like.shape:
        raise ValueError("Each size of target_tensor must be a multiple of the input's.")
    return tiled


def pad(
    x: Variable, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`paddings` holds what goes before and after the first axis, then the second, and so on."""
    return apply(_pad, x, name=name, paddings=tuple(paddings), pad_value=pad_value)


@defines("pad: X -> Out")
def _pad(x: Tensor, *, paddings: Sequence[int] = (), pad_value: float = 0.0) -> Tensor:
    if len(paddings) != 2 * x.dim():
        raise ValueError("paddings must have two numbers for each axis.")
    last_first = [paddings[2 * axis + end] for axis in range(x.dim())[::-1] for end in (0, 1)]
    return F.pad(x, last_first, value=pad_value)


def stack(x: Sequence[Variable], axis: int = 0) -> Variable:
    return apply(_stack, *([x] if isinstance(x, Variable) else x), axis=axis)


@defines("stack: X* -> Y", lambda attrs, rank: "keep" if attrs["axis"] else "drop")
def _stack(*parts: Tensor, axis: int = 0) -> Tensor:
    return torch.stack(parts, axis)


def unstack(x: Variable, axis: int = 0, num: int | None = None) -> list[Variable]:
    layer = Layer("unstack")
    shape = list(layer.variable(x).shape)
    size = shape.pop(axis)
    if (num or size) < 0:
        raise ValueError(f"Axis {axis} of {x} has no declared size, so unstack needs num.")
    specs = [Spec(tuple(shape), x.dtype)] * (num or size)
    return layer.emit(_unstack, [x], {"axis": axis, "num": len(specs)}, specs=specs)


@defines("unstack: X -> Y*", "drop")
def _unstack(x: Tensor, *, axis: int = 0, num: int = 0) -> Sequence[Tensor]:
    return x.unbind(axis)


def split(
    input: Variable, num_or_sections: int | Sequence[int], dim: int = -1, name: str | None = None
) -> list[Variable]:
    """Into so many equal parts, or into parts of these sizes, of which one may be -1."""
    layer = Layer("split", name)
    x, given = layer.variable(input), num_or_sections
    count, sections = (given, ()) if isinstance(given, int) else (0, tuple(map(int, given)))
    specs, axis = None, dim % len(x.shape)
    if x.shape[axis] == -1:
        shapes = [
            (*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sections or [-1] * count
        ]
        specs = [Spec(shape, x.dtype, x.lod_level if axis else 0) for shape in shapes]
    return layer.emit(_split, [x], {"axis": axis, "num": count, "sections": sections}, specs=specs)


@defines("split: X -> Out*", unless_first_axis("axis"))
def _split(
    x: Tensor, *, axis: int = 0, num: int = 0, sections: Sequence[int] = ()
) -> Sequence[Tensor]:
    size = x.shape[axis]
    sizes = [size - sum(sections) - 1 if part == -1 else part for part in sections]
    if not sections and (size % num or num > max(size, 1 << 16)):
        raise ValueError(f"An axis of size {size} cannot be split into {num} equal parts.")
    return x.split_with_sizes(sizes or [size // num] * num, axis)
