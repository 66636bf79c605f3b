"""Layers that work along the innermost sequences.

Sums, means, softmax and `sequence_expand` never read a length into Python, so that attention in a
recurrent block stays on the native loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.errors import refuse
from unpadded.fluid.layers.activations import activate
from unpadded.fluid.layers.arithmetic import elementwise_add
from unpadded.fluid.op_types import defines
from unpadded.fluid.param_attr import Attr, bias, weight
from unpadded.fluid.values import Value, levels_of, nest, rows_of, sequences
from unpadded.fluid.variable import Variable
from unpadded.ragged import Ragged

_POOLS = ("sum", "average", "sqrt", "max", "first", "last")


def sequence_pool(
    input: Variable, pool_type: str, is_test: bool = False, pad_value: float = 0.0
) -> Variable:
    """One row for each innermost sequence, and `pad_value` for an empty one."""
    if pool_type.lower() not in _POOLS:
        raise ValueError(f"pool_type must be one of {', '.join(_POOLS)}, but is {pool_type!r}.")
    return apply(_pool, input, pooltype=pool_type.upper(), pad_value=pad_value)


def sequence_first_step(input: Variable) -> Variable:
    return sequence_pool(input, "first")


def sequence_last_step(input: Variable) -> Variable:
    return sequence_pool(input, "last")


@defines("sequence_pool: X -> Out; MaxIndex", "read", pooltype=tuple(map(str.upper, _POOLS)))
def _pool(value: Value, *, pooltype: str = "AVERAGE", pad_value: float = 0.0) -> Any:
    kind, pad = pooltype.lower(), pad_value
    *outer, x = levels_of(sequences(value))
    if kind in ("first", "last"):
        pooled = x.first(default=pad) if kind == "first" else x.last(default=pad)
    elif kind == "max":
        # Unlike amax, max sends the gradient of a tie to the first row.
        lengths = x.lengths.numpy()
        filled = np.flatnonzero(lengths)
        pooled = x.flat_values.new_full((len(x), *x.flat_values.shape[1:]), pad)
        pooled[filled] = Ragged.from_lengths(x.values, lengths[filled]).max(1).values
    else:
        pooled = x.sum(1).to(x.dtype)
        if kind != "sum" or pad:
            counts = (_zero_for_each_token(x, x.flat_values) + 1).sum(1)
            divisor = counts.clamp(min=1) ** {"sum": 0, "sqrt": 0.5, "average": 1}[kind]
            pooled = (pooled / divisor).masked_fill(counts == 0, pad)
    return nest(pooled, [level.offsets for level in outer])


def _zero_for_each_token(x: Ragged, like: Tensor) -> Ragged:
    """Zeros in the sequences of `x` that broadcast against the features of `like`."""
    column = x.flat_values.unsqueeze(-1).flatten(1)[:, 0]
    zeros = torch.zeros_like(column, dtype=like.dtype)
    return x.with_flat_values(zeros[(..., *[None] * (like.dim() - 1))])


def sequence_softmax(input: Variable, use_cudnn: bool = False, name: str | None = None) -> Variable:
    return apply(_softmax, input, name=name)


@defines("sequence_softmax: X -> Out", "read")
def _softmax(value: Value) -> Ragged:
    x = sequences(value)
    if x.flat_values.shape[1:].numel() != 1:
        raise ValueError("The input must have one score for each token, as [tokens, 1].")
    return x.softmax(x.depth)


def sequence_expand(
    x: Variable, y: Variable, ref_level: int = -1, name: str | None = None
) -> Variable:
    """Repeats row or sequence `i` of `x` by the length of sequence `i` at a level of `y`."""
    return apply(_expand, x, y, name=name, ref_level=ref_level)


@defines("sequence_expand: X Y -> Out", "read")
def _expand(x: Value, y: Value, *, ref_level: int = -1) -> Value:
    levels = levels_of(sequences(y, "y"))
    if not -1 <= ref_level < len(levels):
        raise ValueError(f"ref_level is {ref_level}, but y has {len(levels)} levels.")
    if len(levels_of(x)) > 1:
        raise ValueError("x may have one LoD level at most.")
    return _repeat(x, levels[ref_level])


def sequence_expand_as(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """Repeats row `i` of `x` for each token of sequence `i` of `y`, and takes the LoD of `y`."""
    return apply(_expand_as, x, y, name=name)


@defines("sequence_expand_as: X Y -> Out", "read")
def _expand_as(x: Value, y: Value) -> Ragged:
    y = sequences(y, "y")
    return y.with_flat_values(rows_of(_repeat(rows_of(x), levels_of(y)[-1])))


def _repeat(x: Value, like: Ragged) -> Value:
    if len(x) != len(like):
        kind = "sequences" if isinstance(x, Ragged) else "rows"
        raise ValueError(f"x has {len(x)} {kind}, but must have one for each of {len(like)} in y.")
    if isinstance(x, Tensor) and like.depth == 1:
        return (_zero_for_each_token(like, x) + x.unsqueeze(1)).flat_values
    repeated: Value = x[torch.from_numpy(np.arange(len(x)).repeat(like.lengths.numpy()))]
    return repeated


def sequence_reverse(x: Variable, name: str | None = None) -> Variable:
    return apply(_reverse, x, name=name)


@defines("sequence_reverse: X -> Y", "read")
def _reverse(value: Value) -> Ragged:
    x = sequences(value)
    return x.flip(x.depth)


def sequence_concat(input: Sequence[Variable], name: str | None = None) -> Variable:
    return apply(_concat, *input, name=name)


@defines("sequence_concat: X* -> Out", "read")
def _concat(*values: Value) -> Value:
    parts: list[Any] = [levels_of(sequences(value))[-1] for value in values]
    return torch.cat(parts, 1)


def sequence_conv(
    input: Variable,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: Attr = None,
    param_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """Row `t` reads the rows from `t + padding_start` on, and zeros outside its sequence."""
    refuse("sequence_conv", filter_stride=filter_stride != 1, padding=not padding)
    layer = Layer("sequence_conv", name)
    x = layer.variable(input)
    filters = weight(layer, param_attr, [filter_size * x.shape[-1], num_filters], x.dtype)
    offset = bias(layer, bias_attr, [num_filters], x.dtype)
    start = -(filter_size // 2) if padding_start is None else padding_start
    (y,) = layer.emit(
        _convolve, [x, filters], {"contextStart": start, "contextLength": filter_size}
    )
    return activate(y if offset is None else elementwise_add(y, offset), act)


@defines("sequence_conv: X Filter -> Out", "read", contextStride=(1,), paddingTrainable=(False,))
def _convolve(
    value: Value, filters: Tensor, *, contextStart: int = 0, contextLength: int = 1
) -> Value:
    x = sequences(value)
    if contextLength * x.flat_values.shape[1] != len(filters):
        raise ValueError(
            f"The filter has {len(filters)} rows, which {contextLength} tokens do not fill."
        )
    return x.with_flat_values(_windows(x, contextStart, contextLength, 0).flatten(1) @ filters)


def sequence_enumerate(
    input: Variable, win_size: int, pad_value: int = 0, name: str | None = None
) -> Variable:
    """Row `t` holds the `win_size` ids from `t` on, and `pad_value` past its sequence's end."""
    return apply(_enumerate, input, name=name, win_size=win_size, pad_value=pad_value)


@defines("sequence_enumerate: X -> Out", "read")
def _enumerate(value: Value, *, win_size: int = 2, pad_value: int = 0) -> Value:
    x = sequences(value)
    return x.with_flat_values(_windows(x, 0, win_size, pad_value).flatten(1))


def row_conv(
    input: Variable, future_context_size: int, param_attr: Attr = None, act: str | None = None
) -> Variable:
    """Each feature is a weighted sum of itself over this token and the next ones."""
    layer = Layer("row_conv")
    x = layer.variable(input)
    filters = weight(layer, param_attr, [future_context_size + 1, x.shape[-1]], x.dtype)
    return activate(layer.emit(_look_ahead, [x, filters])[0], act)


@defines("row_conv: X Filter -> Out", "read")
def _look_ahead(value: Value, filters: Tensor) -> Value:
    x = sequences(value)
    return x.with_flat_values((_windows(x, 0, len(filters), 0) * filters).sum(1))


def _windows(x: Ragged, start: int, size: int, filler: int) -> Tensor:
    """`[tokens, size, width]`: each token's neighbours, and `filler` outside its sequence."""
    tokens, offsets = x.flat_values, levels_of(x)[-1].offsets.numpy()
    first, stop = (bound.repeat(np.diff(offsets))[:, None] for bound in (offsets[:-1], offsets[1:]))
    window = np.arange(len(tokens))[:, None] + np.arange(start, start + size)
    window[(window < first) | (window >= stop)] = len(tokens)
    padded = torch.cat([tokens, tokens.new_full((1, tokens.shape[1]), filler)])
    return F.embedding(torch.from_numpy(window).to(tokens.device), padded)
