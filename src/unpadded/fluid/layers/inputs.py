"""Variables that come from no other: data, constants and free parameters."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from unpadded.fluid import unique_name
from unpadded.fluid.building import Layer, apply
from unpadded.fluid.building import persistable as new_persistable
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.framework import default_main_program
from unpadded.fluid.initializer import Constant, Initializer
from unpadded.fluid.layers.basics import Sizes, actual_sizes, cast, declared_sizes, stored
from unpadded.fluid.op_types import defines
from unpadded.fluid.param_attr import Attr, weight
from unpadded.fluid.values import Value, levels_of, rows_of
from unpadded.fluid.variable import Parameter, Spec, Variable, check_variable


def checked_data(
    name: str, shape: Sequence[int | None], dtype: DType = "float32", lod_level: int = 0
) -> Variable:
    """An input whose feeds must have this shape and dtype. `None` or -1 is any size."""
    variable = data(name, shape, False, dtype, lod_level)
    variable.checks_feed = True
    return variable


def data(
    name: str,
    shape: Sequence[int | None],
    append_batch_size: bool = True,
    dtype: DType = "float32",
    lod_level: int = 0,
    *,
    stop_gradient: bool = True,
) -> Variable:
    """An input. Unless `shape` has an unknown size already, a batch axis is put before it."""
    sizes = tuple(-1 if size is None or size < 0 else int(size) for size in shape)
    if append_batch_size and -1 not in sizes:
        sizes = (-1, *sizes)
    sizes = tuple(size or -1 for size in sizes)  # 0 declares a cache that the program will fill
    if not sizes or lod_level < 0:
        raise ValueError(
            f"{name} has shape {list(shape)} and lod_level {lod_level}. It needs at least one "
            "axis, and a lod_level of 0 or more."
        )
    block = default_main_program().global_block()
    variable = block.add(Variable(block, name, Spec(sizes, as_dtype(dtype), lod_level)))
    variable.is_data, variable.stop_gradient = True, stop_gradient
    return variable


def fill_constant(
    shape: Sizes,
    dtype: DType,
    value: float,
    force_cpu: bool = False,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    sizes, computed = declared_sizes(shape)
    spec = Spec(sizes, as_dtype(dtype))
    attrs = {"shape": sizes, "dtype": spec.dtype, "value": _number(value, spec.dtype)}
    return stored(Layer("fill_constant", name).emit(_fill, [computed], attrs, specs=[spec])[0], out)


@defines("fill_constant: ShapeTensor|ShapeTensorList? -> Out", "drop")
def _fill(
    computed: Tensor | None,
    *,
    shape: Sequence[int] = (),
    dtype: torch.dtype = torch.float32,
    value: float = 0.0,
) -> Tensor:
    return full(actual_sizes(shape, computed), value, dtype, getattr(computed, "device", None))


def fill_constant_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    dtype: DType,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Variable:
    """Takes one size from `input`: if that has a LoD and the axis is 0, its number of sequences."""
    return apply(
        _fill_like_batch,
        input,
        shape=tuple(map(int, shape)),
        dtype=as_dtype(dtype),
        value=_number(value, as_dtype(dtype)),
        input_dim_idx=input_dim_idx,
        output_dim_idx=output_dim_idx,
    )


@defines("fill_constant_batch_size_like: Input -> Out", "read")
def _fill_like_batch(
    like: Value,
    *,
    shape: Sequence[int] = (),
    dtype: torch.dtype = torch.float32,
    value: float = 0.0,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Tensor:
    levels, sizes = levels_of(like), list(shape)
    is_counted = levels and input_dim_idx == 0
    sizes[output_dim_idx] = len(levels[-1]) if is_counted else rows_of(like).shape[input_dim_idx]
    return full(sizes, value, dtype, like.device)


def zeros(shape: Sizes, dtype: DType, force_cpu: bool = False) -> Variable:
    return fill_constant(shape, dtype, 0.0)


def ones(shape: Sizes, dtype: DType, force_cpu: bool = False) -> Variable:
    return fill_constant(shape, dtype, 1.0)


def zeros_like(x: Variable, out: Variable | None = None) -> Variable:
    return stored(full_like(x, 0), out)


def ones_like(x: Variable, out: Variable | None = None) -> Variable:
    return stored(full_like(x, 1), out)


def full_like(input: Variable, fill_value: float) -> Variable:
    dtype = check_variable(input, "The input of full_like").dtype
    return apply(_fill_like, input, value=_number(fill_value, dtype))


@defines("fill_any_like fill_zeros_like: X -> Out", dtype=(-1,))
def _fill_like(x: Tensor, *, value: float = 0.0) -> Tensor:
    return torch.full_like(x, _number(value, x.dtype))


def range(
    start: float | Variable, end: float | Variable, step: float | Variable, dtype: DType
) -> Variable:
    bounds = [
        cast(given, dtype) if isinstance(given, Variable) else fill_constant([1], dtype, given)
        for given in (start, end, step)
    ]
    return apply(_range, *bounds, spec=Spec((-1,), as_dtype(dtype)))


@defines("range: Start End Step -> Out", "drop")
def _range(start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    return torch.arange(start.item(), end.item(), step.item()).to(start)


def create_tensor(dtype: DType, name: str | None = None, persistable: bool = False) -> Variable:
    """A variable for another layer to write to."""
    layer = Layer("create_tensor", name)
    variable = layer.new_variable(Spec((), as_dtype(dtype)), name)
    variable.persistable = persistable
    return variable if persistable else layer.emit(unwritten, [], into=[variable])[0]


def unwritten() -> Tensor:
    return torch.empty(0)


def create_parameter(
    shape: Sequence[int],
    dtype: DType,
    name: str | None = None,
    attr: Attr = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    described = name if attr is None else attr
    default = default_initializer or (Constant() if is_bias else None)
    layer = Layer("create_parameter", name)
    return weight(layer, described, shape, as_dtype(dtype), default, "b" if is_bias else "w")


def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: DType,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Variable:
    if not persistable:
        return fill_constant(shape, dtype, value)
    spec = Spec(tuple(map(int, shape)), as_dtype(dtype))
    return new_persistable(name or unique_name.generate("global_var"), spec, value)


def full(
    shape: Sequence[int], value: float, dtype: torch.dtype, device: torch.device | None = None
) -> Tensor:
    return torch.full(tuple(shape), _number(value, dtype), dtype=dtype, device=device)


def _number(value: float, dtype: torch.dtype) -> float:
    return float(value) if dtype.is_floating_point else int(value)
