"""Layers that cut rows into other sequences, or pad them.

Most of their shapes depend on values, and so are declared and not inferred.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.layers.basics import actual_sizes, declared_sizes
from unpadded.fluid.op_types import defines
from unpadded.fluid.values import Value, levels_of, nest, rows_of, sequences, unpadded
from unpadded.fluid.variable import Spec, Variable, check_variable
from unpadded.ragged import Ragged
from unpadded.ragged.offsets import spans


def sequence_pad(
    x: Variable, pad_value: Variable, maxlen: int | None = None, name: str | None = None
) -> list[Variable]:
    """`[sequences, maxlen, ...]`, and the int64 lengths. `pad_value` is a number or a token."""
    layer = Layer("sequence_pad", name)
    x, size = layer.variable(x), maxlen or -1
    specs = [Spec((-1, size, *x.shape[1:]), x.dtype), Spec((-1,), torch.int64)]
    return layer.emit(_pad, [x, pad_value], {"padded_length": size}, specs=specs)


@defines("sequence_pad: X PadValue -> Out Length", "read")
def _pad(value: Value, filler: Value, *, padded_length: int = -1) -> tuple[Tensor, Tensor]:
    x = levels_of(sequences(value))[0]
    if x.depth > 1:
        x = x.flatten(1, x.depth)
    total = None if padded_length == -1 else padded_length
    padded, is_real = x.to_padded(total_length=total), x.mask(total_length=total)
    is_real = is_real[(..., *[None] * (padded.dim() - 2))]
    return padded.where(is_real, rows_of(filler).detach()), x.lengths.to(x.device)


def sequence_unpad(x: Variable, length: Variable, name: str | None = None) -> Variable:
    spec = Spec((-1, *(check_variable(x, "x").shape[2:] or [1])), x.dtype, 1)
    return apply(_unpad, x, length, name=name, spec=spec)


@defines("sequence_unpad: X Length -> Out", "drop")
def _unpad(padded: Tensor, lengths: Tensor) -> Value:
    return unpadded(padded.unsqueeze(-1) if padded.dim() == 2 else padded, lengths)


def sequence_mask(
    x: Variable,
    maxlen: int | Variable | None = None,
    dtype: DType = "int64",
    name: str | None = None,
) -> Variable:
    """1 at the first `x[...]` places of a new last axis, and 0 after them."""
    (size,), computed = declared_sizes([maxlen or -1])
    spec = Spec((*check_variable(x, "x").shape, size), as_dtype(dtype))
    return apply(_mask, x, computed, name=name, spec=spec, maxlen=size, out_dtype=spec.dtype)


@defines("sequence_mask: X MaxLenTensor? -> Y", "drop")
def _mask(
    lengths: Tensor,
    computed: Tensor | None,
    *,
    maxlen: int = -1,
    out_dtype: torch.dtype = torch.int64,
) -> Tensor:
    (size,) = actual_sizes([maxlen], computed)
    longest = size if size > 0 else int(lengths.max()) if lengths.numel() else 0
    return (torch.arange(longest, device=lengths.device) < lengths.unsqueeze(-1)).to(out_dtype)


def sequence_slice(
    input: Variable, offset: Variable, length: Variable, name: str | None = None
) -> Variable:
    """From each sequence, `length` tokens from its `offset` on."""
    return apply(_slice, input, offset, length, name=name, spec=_recut(input))


@defines("sequence_slice: X Offset Length -> Out", "read")
def _slice(value: Value, *bounds: Value) -> Value:
    *outer, x = levels_of(sequences(value))
    starts, lengths = (rows_of(bound).flatten().cpu().numpy() for bound in bounds)
    if not len(starts) == len(lengths) == len(x):
        raise ValueError(f"offset and length must have a row for each of {len(x)} sequences.")
    is_outside = (starts < 0) | (lengths < 0) | (lengths > x.lengths.numpy() - starts)
    if is_outside.any():
        at = int(np.argmax(is_outside))
        raise ValueError(
            f"Sequence {at} has {int(x.lengths[at])} tokens, so it has no {lengths[at]} from "
            f"offset {starts[at]} on."
        )
    kept = torch.from_numpy(spans(x.offsets.numpy()[:-1] + starts, lengths))
    sliced = Ragged.from_lengths(x.flat_values[kept], lengths)
    return nest(sliced, [level.offsets for level in outer])


def sequence_erase(input: Variable, tokens: Sequence[int], name: str | None = None) -> Variable:
    return apply(_erase, input, name=name, spec=_recut(input), tokens=tuple(tokens))


@defines("sequence_erase: X -> Out", "read")
def _erase(value: Value, *, tokens: Sequence[int] = ()) -> Value:
    ids = rows_of(value).flatten()
    return only_tokens(value, ~torch.isin(ids, ids.new_tensor(tokens)))


def only_tokens(value: Value, is_kept: Tensor) -> Value:
    *outer, x = levels_of(sequences(value))
    before = F.pad(is_kept.cumsum(0), (1, 0)).cpu()
    return nest(x.flat_values[is_kept], [*(level.offsets for level in outer), before[x.offsets]])


def sequence_reshape(input: Variable, new_dim: int) -> Variable:
    """Cuts the numbers of each sequence into tokens of width `new_dim`."""
    return apply(_reshape, input, spec=_recut(input)._replace(shape=(-1, new_dim)), new_dim=new_dim)


@defines("sequence_reshape: X -> Out", "read")
def _reshape(value: Value, *, new_dim: int = 1) -> Value:
    *outer, x = levels_of(sequences(value))
    sizes = x.offsets * x.flat_values.shape[1]
    if (sizes % new_dim).any():
        raise ValueError(f"Each sequence's length times its width must divide by {new_dim}.")
    tokens = x.flat_values.reshape(-1, new_dim)
    return nest(tokens, [*(level.offsets for level in outer), sizes // new_dim])


def lod_reset(
    x: Variable, y: Variable | None = None, target_lod: Sequence[int] | None = None
) -> Variable:
    """The rows of `x` with the LoD of `y`, or cut at the offsets in `y` or in `target_lod`."""
    if y is None and target_lod is None:
        raise ValueError("lod_reset needs y or target_lod.")
    depth = 1 if y is None else max(check_variable(y, "y").lod_level, 1)
    spec = check_variable(x, "x").spec._replace(lod_level=depth)
    return apply(_reset, x, y, spec=spec, target_lod=() if target_lod is None else (*target_lod,))


def lod_append(x: Variable, level: Variable | Sequence[int]) -> Variable:
    """`x` with a new innermost level, which has these offsets."""
    spec = check_variable(x, "x").spec._replace(lod_level=x.lod_level + 1)
    y, offsets = (level, ()) if isinstance(level, Variable) else (None, tuple(level))
    return apply(_reset, x, y, spec=spec, target_lod=offsets, append=True)


@defines("lod_reset: X Y? -> Out", "read")
def _reset(
    x: Value, y: Value | None, *, target_lod: Sequence[int] = (), append: bool = False
) -> Value:
    outer = [level.offsets for level in levels_of(x)] if append else []
    if isinstance(y, Ragged):
        return y.with_flat_values(rows_of(x))
    return nest(rows_of(x), [*outer, target_lod if y is None else y.flatten()])


def _recut(x: Variable) -> Spec:
    return Spec((-1, *check_variable(x, "input").shape[1:]), x.dtype, max(x.lod_level, 1))
