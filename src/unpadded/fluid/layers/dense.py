"""Layers of single rows that have weights, and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.errors import refuse
from unpadded.fluid.initializer import Constant
from unpadded.fluid.layers.activations import activate
from unpadded.fluid.layers.arithmetic import total
from unpadded.fluid.layers.indexing import plain_ids
from unpadded.fluid.op_types import defines
from unpadded.fluid.param_attr import Attr, bias, weight
from unpadded.fluid.variable import Variable


def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Attr | Sequence[Attr] = None,
    bias_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """The sum of each input times its own `[width, size]` weight. It has the first input's LoD."""
    layer = Layer("fc", name)
    inputs = [layer.variable(x) for x in (input if isinstance(input, (list, tuple)) else [input])]
    attrs: list[Any] = list(param_attr) if isinstance(param_attr, (list, tuple)) else [param_attr]
    if not inputs or len(attrs) not in (1, len(inputs)):
        raise ValueError(
            f"fc has {len(inputs)} inputs and {len(attrs)} param_attr. Give it at least one input, "
            "and one param_attr for all or one for each."
        )
    weights = [
        weight(layer, attrs[at % len(attrs)], [_width(x.shape[num_flatten_dims:]), size], x.dtype)
        for at, x in enumerate(inputs)
    ]
    offset = bias(layer, bias_attr, [size], inputs[0].dtype)
    settings, offsets = {"in_num_col_dims": num_flatten_dims}, [offset, *[None] * len(inputs)]
    terms = [
        layer.emit(_fc, given, settings)[0] for given in zip(inputs, weights, offsets, strict=False)
    ]
    return activate(layer.emit(total, terms)[0] if terms[1:] else terms[0], act)


@defines("fc: Input W Bias? -> Out", activation_type=("",), padding_weights=(False,))
def _fc(x: Tensor, weights: Tensor, offset: Tensor | None, *, in_num_col_dims: int = 1) -> Tensor:
    return F.linear(x.flatten(in_num_col_dims), weights.T, offset)


def _width(sizes: Sequence[int]) -> int:
    return -1 if -1 in sizes or not sizes else math.prod(sizes)


def embedding(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Attr = None,
    dtype: DType = "float32",
) -> Variable:
    """Turns ids `[rows, 1]` into `[rows, width]`. The gradient is dense whatever `is_sparse` is."""
    refuse("embedding", is_distributed=is_distributed)
    return _look_up(input, size, padding_idx, param_attr, dtype, keeps_last_axis=False)


def embedding_of_any_shape(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Attr = None,
    dtype: DType = "float32",
) -> Variable:
    """`fluid.embedding`, which adds an axis to the ids whatever their shape."""
    refuse("embedding", is_distributed=is_distributed)
    return _look_up(input, size, padding_idx, param_attr, dtype, keeps_last_axis=True)


def _look_up(
    ids: Variable,
    size: Sequence[int],
    padding_idx: int | None,
    param_attr: Attr,
    dtype: DType,
    keeps_last_axis: bool,
) -> Variable:
    layer = Layer("embedding")
    if len(size) != 2 or not -size[0] <= (padding_idx or 0) < size[0]:
        raise ValueError(
            f"embedding has size {list(size)} and padding_idx {padding_idx}. size must be "
            "[ids, width], and padding_idx one of those ids."
        )
    attrs = {"padding_idx": -1 if padding_idx is None else padding_idx % size[0]}
    table = weight(layer, param_attr, size, as_dtype(dtype))
    return layer.emit(_lookup_v2 if keeps_last_axis else _lookup, [ids, table], attrs)[0]


@defines("lookup_table: Ids W -> Out")
def _lookup(ids: Tensor, table: Tensor, *, padding_idx: int = -1) -> Tensor:
    ids = plain_ids(ids)
    rows = F.embedding(ids, table)
    return rows if padding_idx == -1 else rows.masked_fill((ids == padding_idx).unsqueeze(-1), 0.0)


@defines("lookup_table_v2: Ids W -> Out")
def _lookup_v2(ids: Tensor, table: Tensor, *, padding_idx: int = -1) -> Tensor:
    return _lookup(ids.unsqueeze(-1), table, padding_idx=padding_idx)


def bilinear_tensor_product(
    x: Variable,
    y: Variable,
    size: int,
    act: str | None = None,
    name: str | None = None,
    param_attr: Attr = None,
    bias_attr: Attr = None,
) -> Variable:
    layer = Layer("bilinear_tensor_product", name)
    x, y = layer.variable(x), layer.variable(y)
    weights = weight(layer, param_attr, [size, x.shape[1], y.shape[1]], x.dtype)
    offset = bias(layer, bias_attr, [1, size], x.dtype)
    return activate(layer.emit(_bilinear, [x, y, weights, offset])[0], act)


@defines("bilinear_tensor_product: X Y Weight Bias? -> Out")
def _bilinear(x: Tensor, y: Tensor, weights: Tensor, offset: Tensor | None) -> Tensor:
    return F.bilinear(x, y, weights, None if offset is None else offset.flatten())


def layer_norm(
    input: Variable,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    layer = Layer("layer_norm", name)
    x = layer.variable(input)
    shape = [_width(x.shape[begin_norm_axis:])]
    gain = weight(layer, param_attr, shape, x.dtype, Constant(1.0)) if scale else None
    offset = bias(layer, bias_attr, shape, x.dtype) if shift else None
    attrs = {"begin_norm_axis": begin_norm_axis, "epsilon": epsilon}
    return activate(layer.emit(_layer_norm, [x, gain, offset], attrs)[0], act)


@defines("layer_norm: X Scale? Bias? -> Y; Mean Variance")
def _layer_norm(
    x: Tensor,
    gain: Tensor | None,
    offset: Tensor | None,
    *,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    flat = x.flatten(begin_norm_axis)
    return F.layer_norm(flat, flat.shape[-1:], gain, offset, epsilon).reshape_as(x)


def dropout(
    x: Variable,
    dropout_prob: float,
    is_test: bool = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Variable:
    """By default it scales down at test time, where torch scales up in training.

    With a `seed`, every run drops the same elements.
    """
    if dropout_implementation not in ("downgrade_in_infer", "upscale_in_train"):
        raise ValueError(
            "dropout_implementation must be 'downgrade_in_infer' or 'upscale_in_train', but is "
            f"{dropout_implementation!r}."
        )
    return apply(
        _dropout,
        x,
        name=name,
        dropout_prob=float(dropout_prob),
        dropout_implementation=dropout_implementation,
        is_test=is_test,
        fix_seed=seed is not None,
        seed=seed or 0,
    )


@defines("dropout: X -> Out; Mask")
def _dropout(
    x: Tensor,
    *,
    dropout_prob: float = 0.5,
    dropout_implementation: str = "downgrade_in_infer",
    is_test: bool = False,
    fix_seed: bool = False,
    seed: int = 0,
) -> Tensor:
    if fix_seed and not is_test and dropout_prob < 1:
        draws = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        x = x * (draws >= dropout_prob).to(x) / (1 - dropout_prob)
    else:
        x = F.dropout(x, dropout_prob, not is_test)
    return x * (1 - dropout_prob) if dropout_implementation == "downgrade_in_infer" else x
