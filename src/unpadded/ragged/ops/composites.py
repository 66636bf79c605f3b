"""Functions that are written in terms of other rules, wherever they reach a ragged axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded.ragged.flat import Flat
from unpadded.ragged.ops import joining, reductions, steps
from unpadded.ragged.ops.axes import Dims, Function
from unpadded.ragged.ops.shapes import on_feature_axis


def select(func: Function, input: Flat, dim: int, index: int) -> Any:
    if 0 < (axis := input.axis(dim)) <= input.depth:
        return steps.pick_step(input, axis, index)
    return on_feature_axis(0, None, func, input, dim, index)


def narrow(func: Function, input: Flat, dim: int, start: int, length: int) -> Any:
    if not 0 < (axis := input.axis(dim)) <= input.depth:
        return on_feature_axis(0, None, func, input, dim, start, length)
    if length < 0 or start < 0 < start + length:
        raise IndexError(f"No sequence has {length} steps from step {start} on.")
    return steps.pick_steps(input, axis, np.arange(length) + int(start))


def diff(func: Function, input: Flat, n: int = 1, dim: int = -1) -> Any:
    if not 0 < (axis := input.axis(dim)) <= input.depth:
        return on_feature_axis(1, None, func, input, n, dim)
    if n < 0:
        raise ValueError(f"n must be at least 0, but is {n}.")
    for _ in range(n):
        ends = [steps.slice_steps(input, axis, cut) for cut in (slice(-1), slice(1, None))]
        pairs = joining.stack(torch.stack, ends, -1)
        input = pairs.with_tokens(func(pairs.tokens).squeeze(-1))
    return input


def pad(
    func: Function, input: Flat, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Flat:
    """Pads the features, and with a constant, the innermost sequences too."""
    on_features, on_steps = pad[: 2 * len(input.features)], pad[2 * len(input.features) :]
    if on_steps and (len(on_steps) != 2 or mode != "constant" or min(on_steps) < 0):
        raise TypeError(
            f"{tuple(pad)} reaches a ragged axis of shape {input.shape}, where only a constant can "
            "be added, to the innermost. Use torch.cat([dense, r], dim=1), or a slice."
        )
    input = input.with_tokens(func(input.tokens, on_features, mode, value))
    if not on_steps:
        return input
    sequences, outer = input.count(input.depth - 1), input.levels[:-1]
    before, after = (
        Flat(input.tokens.new_full((sequences, count, *input.features), value or 0), outer)
        for count in on_steps
    )
    return joining.cat(torch.cat, [before, input, after], input.depth)


def normalize(func: Function, input: Flat, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    neutral = 0 if p >= 0 else np.inf
    return reductions.along(neutral, lambda x, axis: func(x, p, axis, eps), input, dim)


def with_mean(
    root: bool,
    func: Function,
    input: Flat,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Any, Any]:
    """`var_mean`, or with `root`, `std_mean`."""
    alone = torch.std if root else torch.var
    spread = reductions.spread(root, alone, input, dim, unbiased, keepdim, correction=correction)
    axes = None if isinstance(dim, bool) else dim  # var_mean(input, unbiased)
    return spread, reductions.mean(torch.mean, input, axes, keepdim)


def linalg_norm(
    func: Function, input: Flat, ord: Any = None, dim: Dims = None, *args: Any, **kwargs: Any
) -> Any:
    is_one_axis = dim is not None and len(input.axes(dim)) == 1
    if not (is_one_axis or ord in (None, "fro")):
        raise TypeError("Without one dim, this is a matrix norm. Use torch.linalg.vector_norm.")
    return reductions.norm(func, input, ord, dim, *args, **kwargs)


def repeat(func: Function, input: Flat, *counts: Any, dims: Sequence[int] = ()) -> Flat:
    """`repeat` and `tile`."""
    counts = tuple(counts[0] if counts and isinstance(counts[0], Sequence) else counts or dims)
    if func is Tensor.repeat and len(counts) < input.ndim:
        raise ValueError(f"Give one count for each axis of shape {input.shape}.")
    leading = max(len(counts) - len(input.features), 0)
    if len(counts) > input.ndim or any(count != 1 for count in counts[:leading]):
        raise TypeError(
            f"{counts} would repeat more than the features of shape {input.shape}. To repeat the "
            "batch or the steps, use torch.cat([r, r], dim)."
        )
    return input.with_tokens(input.tokens.tile((1, *counts[leading:])))
