"""Reductions, and functions such as softmax and cumsum that run along an axis."""

import math
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from unpadded.ragged.flat import Flat
from unpadded.ragged.offsets import IndexArray, spans
from unpadded.ragged.ops.axes import Dims, Function, refuse_batch_axis, rewrap
from unpadded.ragged.ops.groups import Blocks, Groups
from unpadded.ragged.ops.pointwise import pointwise

# The value that changes nothing. An extreme depends on the dtype, and is no answer for no tokens.
Neutral: TypeAlias = float | Literal["lowest", "highest"]

# The rounding error of a running sum grows with its length, which that of torch.sum hardly does.
_LONGEST_RUNNING_SUM = 512
_SHARING_TIES = (torch.amax, torch.amin, Tensor.amax, Tensor.amin)


def along(
    neutral: float, func: Function, input: Flat, dim: int | None = None, *args: Any, **kwargs: Any
) -> Any:
    """A function that keeps the shape: softmax, cumsum."""
    if dim is None:
        raise TypeError("Give a dim: 1 for the steps, or -1 for the last axis.")
    axis = input.axis(dim)
    refuse_batch_axis([axis])
    if axis > input.depth:
        return rewrap(input, func(input.tokens, axis - input.depth, *args, **kwargs))
    layout = Blocks(Groups(input, [axis]))
    blocks = layout.of_tokens(*_with_fill(input.tokens, neutral))
    return input.with_tokens(layout.per_token([func(b, 1, *args, **kwargs) for b in blocks]))


def reduce(
    neutral: Neutral,
    func: Function,
    input: Flat,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    default: float | None = None,
    **kwargs: Any,
) -> Any:
    """`default` is the result for an empty sequence."""
    if not _reaches_steps(input, dim):
        return _reduce_tokens(func, input, dim, keepdim, **kwargs)
    plan = _Reduction(input, dim, keepdim, needs_tokens=isinstance(neutral, str), default=default)
    if func in (torch.sum, Tensor.sum) and not kwargs:
        return plan.finish(plan.sum(input.tokens))
    reduced = plan.run(partial(func, **kwargs), input.tokens, neutral)
    if func in _SHARING_TIES and input.tokens.requires_grad:
        # Tokens that all equal the fill would share their gradient with it. Their mean does not.
        is_fill = reduced == _with_fill(input.tokens, neutral)[1]
        reduced = plan.mean(input.tokens).where(is_fill, reduced)
    return plan.finish(reduced)


def extreme(
    neutral: Neutral,
    func: Function,
    input: Flat | Tensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    other: Any = None,
) -> Any:
    """`max`, `argmax` and their opposites, which say where along the axis the extreme lies."""
    if isinstance(dim, Flat) or (isinstance(dim, Tensor) and other is None):
        other = dim
    if other is not None or isinstance(input, Tensor):
        return pointwise(func, input, other)
    if not _reaches_steps(input, dim):
        return _reduce_tokens(func, input, dim, keepdim)
    plan = _Reduction(input, dim, keepdim, needs_tokens=True)
    groups, axis = plan.groups, input.axis(dim)
    layout = Blocks(groups, min_width=1)
    found = [func(b, 1, keepdim=True) for b in layout.of_tokens(*_with_fill(input.tokens, neutral))]
    with_values = isinstance(found[0], tuple)
    ranks = layout.per_group([part.indices if with_values else part for part in found])
    # Along an outer axis a group skips the sequences that are too short, so a rank is no index.
    positions = spans(0, input.lengths(axis))[input.owners(axis)][groups.members()]
    starts = plan.column(np.cumsum(groups.sizes) - groups.sizes)
    indices = plan.finish(input.on_device(positions)[starts + ranks])
    if not with_values:
        return indices
    return type(found[0])([plan.finish(layout.per_group([part.values for part in found])), indices])


def mean(
    func: Function,
    input: Flat,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    default: float | None = None,
) -> Any:
    if not _reaches_steps(input, dim):
        return _reduce_tokens(func, input, dim, keepdim, dtype=dtype)
    plan, dtype = _Reduction(input, dim, keepdim, default=default), dtype or input.tokens.dtype
    return plan.finish(plan.mean(_widened(input.tokens.to(dtype))).to(dtype))


def spread(
    root: bool,
    func: Function,
    input: Flat,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    default: float | None = None,
) -> Any:
    """`var`, or with `root`, `std`."""
    if isinstance(dim, bool):  # var(input, unbiased)
        unbiased = dim
        dim = None
    correction = int(unbiased) if correction is None else correction
    if not _reaches_steps(input, dim):
        return _reduce_tokens(func, input, dim, keepdim, correction=correction)
    plan, tokens = _Reduction(input, dim, keepdim, default=default), _widened(input.tokens)
    means = plan.mean(tokens).squeeze(1).index_select(0, input.on_device(plan.groups.of_token))
    # A norm and not a root of squares, whose gradient is NaN for a constant sequence.
    distance = plan.run(torch.linalg.vector_norm, tokens - means, 0)
    freedom = (plan.counts().to(distance.dtype) - correction).clamp(min=0)
    result = distance / freedom.sqrt() if root else distance.square() / freedom
    return plan.finish(result.to(input.tokens.real.dtype))


def norm(
    func: Function, input: Flat, p: Any = 2, dim: Dims = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    """Always a vector norm: a matrix norm could not include a ragged axis."""
    order = kwargs.pop("ord", 2 if p in ("fro", None) else p)
    if isinstance(order, str):
        raise TypeError(f"p={order!r} is a matrix norm. Apply it to r.flat_values.")
    vector_norm = partial(torch.linalg.vector_norm, ord=order)
    if order == -math.inf and not kwargs:
        magnitudes = input.with_tokens(input.tokens.abs())
        return reduce("highest", torch.amin, magnitudes, dim, keepdim)
    if order < 0:
        return reduce("highest", vector_norm, input, dim, keepdim, **kwargs)
    return reduce(0, vector_norm, input, dim, keepdim, **kwargs)


class _Reduction:
    """A reduction over some ragged axes, and perhaps feature axes too."""

    def __init__(
        self,
        flat: Flat,
        dim: Dims,
        keepdim: bool,
        *,
        needs_tokens: bool = False,
        default: float | None = None,
    ) -> None:
        assert dim is not None
        axes = flat.axes(dim)
        self.flat, self.keepdim, self.default = flat, keepdim, default
        ragged = [axis for axis in axes if axis <= flat.depth]
        self.groups = Groups(flat, ragged, keepdim=keepdim)
        self.block_axes = [1, *(axis - flat.depth + 1 for axis in axes if axis > flat.depth)]
        if needs_tokens and default is None and not self.groups.sizes.all():
            path = flat.path(min(ragged) - 1, int(self.groups.sizes.argmin()))
            raise ValueError(
                f"Sequence {path} is empty, so it has no extreme. Choose a value for it, as in "
                "r.amax(dim, default=0), or leave it out, as in r[r.lengths > 0]."
            )

    def run(self, func: Function, tokens: Tensor, neutral: Neutral) -> Tensor:
        """`func` of each group, as `[groups, 1, ...]` with size 1 on each reduced axis."""
        dim = self.block_axes if len(self.block_axes) > 1 else 1
        layout = Blocks(self.groups, min_width=int(isinstance(neutral, str)))
        blocks = layout.of_tokens(*_with_fill(tokens, neutral))
        return layout.per_group([func(block, dim=dim, keepdim=True) for block in blocks])

    def sum(self, tokens: Tensor) -> Tensor:
        # Adding in place takes one pass. On a GPU, the order of its additions would vary.
        sizes, wide = self.groups.sizes, tokens.dtype in (torch.float32, torch.float64)
        if not (wide and tokens.is_cpu and sizes.max(initial=0) <= _LONGEST_RUNNING_SUM):
            return self.run(torch.sum, tokens, 0)
        sums = tokens.new_zeros(len(sizes), *tokens.shape[1:])
        sums = sums.index_add(0, self.flat.on_device(self.groups.of_token), tokens).unsqueeze(1)
        return sums.sum(self.block_axes, keepdim=True) if len(self.block_axes) > 1 else sums

    def mean(self, tokens: Tensor) -> Tensor:
        counts = self.counts()
        # Dividing by zero would give the same NaN, but in the backward pass as well.
        means = self.sum(tokens) / counts.clamp(min=1)
        return means if self.groups.sizes.all() else means.masked_fill(counts == 0, math.nan)

    def counts(self) -> Tensor:
        width = math.prod(self.flat.features[axis - 2] for axis in self.block_axes[1:])
        return self.column(self.groups.sizes * width)

    def column(self, per_group: IndexArray) -> Tensor:
        """One number for each group, shaped to broadcast against the result of `run`."""
        return self.flat.on_device(per_group)[(..., *[None] * self.flat.tokens.ndim)]

    def finish(self, reduced: Tensor) -> Flat:
        if self.default is not None:
            reduced = reduced.masked_fill(self.column(self.groups.sizes) == 0, self.default)
        if self.keepdim:
            ones = self.flat.depth - len(self.groups.levels)
            reduced = reduced.squeeze(1)[(slice(None), *[None] * ones)]
        else:
            reduced = reduced.squeeze(self.block_axes)
        return Flat(reduced).under(*self.groups.levels)


def _reaches_steps(flat: Flat, dim: Dims) -> bool:
    axes = [] if dim is None else flat.axes(dim)
    refuse_batch_axis(axes)
    return any(axis <= flat.depth for axis in axes)


def _reduce_tokens(func: Function, flat: Flat, dim: Dims, keepdim: bool, **kwargs: Any) -> Any:
    """A reduction over feature axes alone, or without `dim`, over all the real tokens."""
    axes = [] if dim is None else [axis - flat.depth for axis in flat.axes(dim)]
    if not axes:
        result = func(flat.tokens, **kwargs)
        return result.reshape([1] * flat.ndim) if keepdim else result
    dim = axes if len(axes) > 1 else axes[0]
    return rewrap(flat, func(flat.tokens, dim=dim, keepdim=keepdim, **kwargs))


def _with_fill(tokens: Tensor, neutral: Neutral) -> tuple[Tensor, float]:
    """The tokens, in a dtype that holds the neutral value, and that value."""
    inexact = tokens.is_floating_point() or tokens.is_complex()
    if not isinstance(neutral, str):
        fits = inexact or math.isfinite(neutral)
        return tokens if fits else tokens.to(torch.get_default_dtype()), neutral
    if inexact:
        return tokens, -math.inf if neutral == "lowest" else math.inf
    if tokens.dtype == torch.bool:
        return tokens, neutral == "highest"
    limits = torch.iinfo(tokens.dtype)
    return tokens, limits.min if neutral == "lowest" else limits.max


def _widened(tokens: Tensor) -> Tensor:
    """At least float32, since a sum overflows float16 long before its mean does."""
    if not (tokens.is_floating_point() or tokens.is_complex()):
        raise TypeError(f"The tokens are {tokens.dtype}. Convert them with r.float() first.")
    return tokens.to(torch.promote_types(tokens.dtype, torch.float32))
