"""Functions that rearrange the feature axes, and leave the batch and the steps where they are."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from unpadded.ragged.flat import Flat
from unpadded.ragged.ops.axes import Function, feature_axis, rewrap
from unpadded.ragged.ops.pointwise import align
from unpadded.ragged.ops.refusals import KEEP_THE_STEPS


def on_feature_axis(
    position: int, default: int | None, func: Function, input: Flat, *args: Any, **kwargs: Any
) -> Any:
    """A function whose `dim` is argument `position` after the input, and `default` if not given."""
    if not isinstance(input, Flat) or any(isinstance(a, Flat) for a in (*args, *kwargs.values())):
        raise TypeError("Only its first argument can be a Ragged.")
    dim = args[position] if position < len(args) else kwargs.get("dim", default)
    if dim is None:
        raise TypeError(f"Give the dim of a feature axis, from {input.depth + 1} on.")
    axis: Any = [feature_axis(input, one) for one in _listed([dim])]
    axis = axis if isinstance(dim, Sequence) else axis[0]
    if position < len(args):
        args = (*args[:position], axis, *args[position + 1 :])
    else:
        kwargs["dim"] = axis
    return rewrap(input, func(input.tokens, *args, **kwargs))


def unbind(func: Function, input: Flat, dim: int = 0) -> Any:
    if input.axis(dim) == 0:
        return tuple(input.below(1).split(input.offsets[0]))
    return on_feature_axis(0, None, func, input, dim)


def roll(func: Function, input: Flat, shifts: Any, dims: Any = None) -> Any:
    return on_feature_axis(1, None, func, input, shifts, dims)


def unsqueeze(func: Function, input: Flat, dim: int) -> Flat:
    return input.with_tokens(func(input.tokens, feature_axis(input, dim, inserting=True)))


def flatten(func: Function, input: Flat, start_dim: int = 0, end_dim: int = -1) -> Flat:
    """Also merges a ragged axis with the axes after it, which keeps each sequence to itself."""
    start, end, depth = input.axis(start_dim), input.axis(end_dim), input.depth
    if start > end:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}.")
    if start > depth:
        return input.with_tokens(func(input.tokens, start - depth, end - depth))
    if start == 0:
        raise TypeError(
            "Flattening dim 0 would mix sequences. r.values is r without its outer level, and "
            "r.flat_values holds all the tokens."
        )
    deep = input.deepened(end)
    merged = deep.offsets[start - 1]
    for offsets in deep.offsets[start:end]:
        merged = offsets[merged]
    return deep.below(end).under(*deep.levels[: start - 1], merged)


def transpose(func: Function, input: Flat, dim0: int, dim1: int) -> Flat:
    order = list(range(input.ndim))
    first, second = input.axis(dim0), input.axis(dim1)
    order[first], order[second] = second, first
    return permute(torch.permute, input, order)


def movedim(func: Function, input: Flat, source: Any, destination: Any) -> Flat:
    moved = dict(zip(input.axes(destination), input.axes(source), strict=True))
    rest = (axis for axis in range(input.ndim) if axis not in moved.values())
    order = [moved[axis] if axis in moved else next(rest) for axis in range(input.ndim)]
    return permute(torch.permute, input, order)


def permute(func: Function, input: Flat, *order: Any, dims: Sequence[int] = ()) -> Flat:
    axes, leading = input.axes(_listed(order) or dims), input.depth + 1
    if axes[:leading] != list(range(leading)):
        raise TypeError(
            f"This would move the batch or a ragged axis of shape {input.shape}. {KEEP_THE_STEPS}"
        )
    return input.with_tokens(func(input.tokens, [0, *(a - input.depth for a in axes[leading:])]))


def reshape(func: Function, input: Flat, *sizes: Any, shape: Sequence[int] = ()) -> Flat:
    """`view` and `reshape`. A ragged axis is written as `None`, as `r.shape` gives it, or -1."""
    if len(sizes) == 1 and isinstance(sizes[0], torch.dtype):
        raise TypeError(
            "To reinterpret the bytes, use r.with_flat_values(r.flat_values.view(dtype))."
        )
    features = _feature_sizes(input, _listed(sizes) or list(shape))
    # A token on its own works out -1, which torch finds ambiguous when there are no tokens.
    try:
        features = list(torch.empty(input.features, device="meta").view(features).shape)
    except RuntimeError:
        raise ValueError(
            f"Each token has {math.prod(input.features)} numbers, of shape {input.features}, "
            f"which cannot be given the shape {tuple(features)}."
        ) from None
    return input.with_tokens(func(input.tokens, (input.tokens.shape[0], *features)))


def expand(func: Function, input: Flat, *sizes: Any) -> Flat:
    if len(_listed(sizes)) != input.ndim:
        raise ValueError(f"Give one size for each axis of shape {input.shape}.")
    return input.with_tokens(func(input.tokens, (-1, *_feature_sizes(input, _listed(sizes)))))


def expand_as(func: Function, input: Any, other: Any) -> Flat:
    if not isinstance(other, Flat) or (isinstance(input, Flat) and input.depth > other.depth):
        raise TypeError(f"A ragged axis cannot be expanded to shape {tuple(other.shape)}.")
    return other.with_tokens(func(align(input, other), other.tokens))


def _feature_sizes(flat: Flat, sizes: list[Any]) -> list[int]:
    batch, *ragged = sizes[: flat.depth + 1] or [None]
    kept = len(ragged) == flat.depth and all(size in (None, -1) for size in ragged)
    if not kept or batch not in (flat.count(0), -1):
        leading = ", ".join([str(flat.count(0)), *["None"] * flat.depth])
        raise TypeError(
            f"Shape {tuple(sizes)} would move the batch or a ragged axis of shape {flat.shape}. "
            f"Start it with {leading}, or use unflatten and flatten on the feature axes. "
            "r.flat_values holds all the tokens as [tokens, ...]."
        )
    return sizes[flat.depth + 1 :]


def _listed(args: Sequence[Any]) -> list[Any]:
    """torch takes both `f(1, 2)` and `f((1, 2))`."""
    return list(args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args)
