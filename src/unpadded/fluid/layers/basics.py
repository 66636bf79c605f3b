"""Copying, casting and joining, and sizes that are known only when the program runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.lod_tensor import from_numpy
from unpadded.fluid.op_types import defines
from unpadded.fluid.values import Value, levels_of, rows_of
from unpadded.fluid.variable import Spec, Variable, check_variable

Sizes: TypeAlias = Variable | Sequence[int | Variable]
_NO_VALUES = torch.empty(0)


def assign(input: Variable | NDArray[Any], output: Variable | None = None) -> Variable:
    """A copy of a variable, or a constant with an array's values. It may overwrite `output`."""
    if isinstance(input, np.ndarray):
        values = from_numpy(np.array(input, ndmin=1))
        spec = Spec(tuple(values.shape), values.dtype)
        constant = apply(
            _constant, spec=spec, shape=spec.shape, dtype=spec.dtype, values=values.flatten()
        )
        return stored(constant, output)
    layer = Layer("assign")
    x = layer.variable(input)
    if output is None:
        return layer.emit(_assign, [x], specs=[x.spec])[0]
    output = layer.variable(output)
    if not output.shape:  # from create_tensor
        output.spec = x.spec
    return layer.emit(_assign, [x], into=[output])[0]


def stored(result: Variable, out: Variable | None) -> Variable:
    """What a layer returns, when it may have been given a variable to overwrite."""
    return result if out is None else assign(result, out)


@defines("assign rnn_memory_helper: X -> Out")
def _assign(x: Tensor) -> Tensor:
    return x.clone()


@defines("assign_value: -> Out")
def _constant(
    *,
    shape: Sequence[int] = (),
    dtype: torch.dtype = torch.float32,
    values: Tensor = _NO_VALUES,
) -> Tensor:
    return values.to(dtype, copy=True).reshape(shape)


def cast(x: Variable, dtype: DType) -> Variable:
    kind = check_variable(x, "The input of cast").dtype
    return apply(_cast, x, in_dtype=kind, out_dtype=as_dtype(dtype))


@defines("cast: X -> Out")
def _cast(
    x: Tensor, *, in_dtype: torch.dtype = torch.float32, out_dtype: torch.dtype = torch.float32
) -> Tensor:
    return x.to(out_dtype)


def concat(input: Sequence[Variable], axis: int = 0, name: str | None = None) -> Variable:
    parts = [input] if isinstance(input, Variable) else input
    return apply(_concat, *parts, name=name, axis=axis)


@defines("concat: X* -> Out", lambda attrs, rank: "read" if attrs["axis"] in (0, -rank) else "keep")
def _concat(*parts: Value, axis: int = 0) -> Value:
    if len({len(levels_of(part)) for part in parts}) > 1:
        parts = tuple(map(rows_of, parts))
    joined: Value = torch.cat(parts, 0 if levels_of(parts[0]) else axis)  # type: ignore[arg-type]
    return joined


def shape(input: Variable) -> Variable:
    """The sizes of `input` in this run, as int32. They may be given to a layer as sizes."""
    rank = len(check_variable(input, "The input of shape").shape)
    return apply(_shape, input, spec=Spec((rank,), torch.int32))


@defines("shape: Input -> Out", "drop")
def _shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int32, device=x.device)


def declared_sizes(sizes: Sizes) -> tuple[tuple[int, ...], Variable | None]:
    """The sizes with -1 for each variable among them, and if there is one, all as a variable."""
    if isinstance(sizes, Variable):
        return (-1,) * sizes.shape[0], cast(sizes, "int32")
    known = tuple(-1 if isinstance(size, Variable) else int(size) for size in sizes)
    if not any(isinstance(size, Variable) for size in sizes):
        return known, None
    parts = [
        cast(size, "int32") if isinstance(size, Variable) else assign(np.array([size], "int32"))
        for size in sizes
    ]
    return known, concat(parts)


def actual_sizes(declared: Sequence[int], computed: Tensor | None) -> Sequence[int]:
    return declared if computed is None else computed.flatten().tolist()
