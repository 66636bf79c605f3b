"""Tensor arrays, in which a `While` loop keeps a value for each step."""

from __future__ import annotations

import torch
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.op_types import defines
from unpadded.fluid.values import TensorArray, Value, rows_of
from unpadded.fluid.variable import Spec, Variable, check_variable


def create_array(dtype: DType) -> Variable:
    (array,) = Layer("array").emit(empty_array, [], specs=[Spec((), as_dtype(dtype))])
    array.is_array = True
    return array


def empty_array() -> TensorArray:
    return TensorArray({})


def array_write(x: Variable, i: Variable, array: Variable | None = None) -> Variable:
    layer = Layer("array_write")
    x = layer.variable(x)
    array = layer.variable(checked_array(array or create_array(x.dtype)))
    if not array.shape:
        array.spec = x.spec
    return layer.emit(_write, [x, i, array], into=[array])[0]


@defines("write_to_array: X I Out -> Out", "read")
def _write(x: Value, index: Value, array: TensorArray) -> TensorArray:
    if (at := _position(index)) < 0:
        raise IndexError(f"An array cannot be written at {at}.")
    return TensorArray({**array.items, at: x})


def array_read(array: Variable, i: Variable) -> Variable:
    return Layer("array_read").emit(_read, [array, i], specs=[checked_array(array).spec])[0]


@defines("read_from_array: X I -> Out", "read")
def _read(array: TensorArray, index: Value) -> Value:
    return array[_position(index)]


def array_length(array: Variable) -> Variable:
    return apply(_length, checked_array(array), spec=Spec((1,), torch.int64))


@defines("lod_array_length: X -> Out", "read")
def _length(array: TensorArray) -> Tensor:
    return torch.tensor([len(array)], device=array.device)


def tensor_array_to_tensor(
    input: Variable, axis: int = 1, name: str | None = None, use_stack: bool = False
) -> list[Variable]:
    """The items joined or stacked along `axis`, and the size of each along that axis."""
    shape = list(checked_array(input).shape)
    at = axis % (len(shape) + use_stack)
    shape[at : at + (not use_stack)] = [-1]
    specs = [Spec(tuple(shape), input.dtype), Spec((-1,), torch.int32)]
    layer = Layer("tensor_array_to_tensor", name)
    return layer.emit(_join, [input], {"axis": axis, "use_stack": use_stack}, specs=specs)


@defines("tensor_array_to_tensor: X -> Out OutIndex", "read")
def _join(array: TensorArray, *, axis: int = 0, use_stack: bool = False) -> tuple[Tensor, Tensor]:
    parts = [rows_of(item) for item in array.tolist()]
    joined = torch.stack(parts, axis) if use_stack else torch.cat(parts, axis)
    sizes = [part.shape[axis] if axis < part.dim() else 1 for part in parts]
    return joined, torch.tensor(sizes, dtype=torch.int32, device=joined.device)


def checked_array(array: Variable) -> Variable:
    if not check_variable(array, "array").is_array:
        raise TypeError(f"{array} is no tensor array. Make one with create_array or array_write.")
    return array


def _position(index: Value) -> int:
    return int(rows_of(index).item())
