"""Reductions, running reductions and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, where

from unpadded.compiler.lower.primitives import Dims, axes_of
from unpadded.compiler.lower.tables import decompose_all, decomposes
from unpadded.compiler.refusal import Refusal

Reduction = Callable[..., Tensor]

MAX_SORTED = 1024  # since sorting compares every pair


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


def _positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, in a shape that broadcasts with `x`."""
    return torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (~dim % x.dim()))


@decomposes("mean", widen=True)
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(axes_of(x, dim), keepdim, dtype=dtype) / _count(x, dim)


@decomposes("var_mean", widen=True)
def _var_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes, count = axes_of(x, dim), _count(x, dim) - (1 if correction is None else correction)
    squares = (x - x.mean(axes, keepdim=True)).square()
    return squares.sum(axes, keepdim) / max(count, 0), x.mean(axes, keepdim)


@decomposes("std_mean")
def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(*args, **kwargs)
    return variance.sqrt(), mean


@decomposes("linalg_vector_norm", widen=True)
def _norm(
    x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x, axes = x.to(dtype or x.dtype), axes_of(x, dim)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), axes, keepdim)
    if order == 0:
        return (x != 0).sum(axes, keepdim)
    return (x if order == 2 else x.abs()).pow(order).sum(axes, keepdim).pow(1 / order)


@decomposes("logsumexp", widen=True)
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dim)
    peak = x.amax(axes, keepdim=True)
    peak = where(peak.isinf(), 0, peak)
    return (x - peak).exp().sum(axes, keepdim=True).log() + peak


def _arg_extreme(extreme: Reduction, x: Tensor, dim: int | None = None, _: bool = False) -> Tensor:
    if dim is None or x.dim() == 0:
        x, dim = x.reshape(-1), 0
    is_extreme = (x == extreme(x, dim, keepdim=True)) | (x != x)
    return where(is_extreme, _positions(x, dim), x.shape[dim] - 1).amin(dim)


def _extreme(extreme: Reduction, x: Tensor, dim: int | None = None, _: bool = False) -> Any:
    return extreme(x) if dim is None else (extreme(x, dim), _arg_extreme(extreme, x, dim))


def _running(combine: Reduction, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A running reduction, in a number of vector operations that grows with `log(n)`."""
    x = torch.atleast_1d(x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)))
    n, shift = x.shape[dim], 1
    while shift < n:
        combined = combine(x.narrow(dim, 0, n - shift), x.narrow(dim, shift, n - shift))
        x, shift = torch.cat([x.narrow(dim, 0, shift), combined], dim), 2 * shift
    return x


def _running_extreme(combine: Reduction, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    values = _running(combine, x, dim, x.dtype)
    holders = where((values == x) | (x != x), _positions(values, dim), 0)
    return values, _running(torch.maximum, holders, dim)


@decomposes("sort")
def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    """An element's place is the number of elements that come before it. NaN is the largest."""
    x = torch.atleast_1d(x).movedim(dim, -1)
    if x.shape[-1] > MAX_SORTED:
        action = f"sorts {x.shape[-1]} values, where the limit is {MAX_SORTED}"
        raise Refusal(action, "Use max or argmax")
    place = _positions(x, -1)
    mine, other = x[..., None, :], x[..., :, None]
    low, high = (mine, other) if descending else (other, mine)
    precedes = (low < high) | (high.isnan() & ~low.isnan())
    ties = (low == high) | (high.isnan() & low.isnan())
    ranks = (precedes | (ties & (place[:, None] < place))).sum(-2)
    order = torch.zeros_like(ranks).scatter_add(-1, ranks, place.expand_as(ranks))
    return x.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


@decomposes("searchsorted")
def _searchsorted(edges: Tensor, x: Any, *, right: bool = False, **options: Any) -> Any:
    if not isinstance(x, Tensor) or options.get("sorter") is not None:
        return NotImplemented
    edges, x = edges.unsqueeze(-2), x.unsqueeze(-1)
    return (~(edges > x if right or options.get("side") == "right" else edges >= x)).sum(-1)


@decomposes("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> list[Tensor]:
    return [part.narrow(dim, 0, k) for part in _sort(x, dim, largest)]


@decomposes("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, _: bool = False) -> list[Tensor]:
    return [part.select(dim, k - 1) for part in _sort(x, dim)]


@decomposes("median")
def _median(x: Tensor, dim: int | None = None, _: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0)[0]
    value, index = _kthvalue(x, (x.shape[dim] + 1) // 2, dim)
    peak, first_nan = x.max(dim)
    return where(peak.isnan(), peak, value), where(peak.isnan(), first_nan, index)


decompose_all(
    {
        "var": lambda *args, **kwargs: torch.var_mean(*args, **kwargs)[0],
        "std": lambda *args, **kwargs: torch.var(*args, **kwargs).sqrt(),
        "norm": lambda x, p=2, *args, **kwargs: _norm(x, 2 if p is None else p, *args, **kwargs),
        "any": lambda x, dim=None, _=False: x.bool().amax(axes_of(x, dim)),
        "all": lambda x, dim=None, _=False: x.bool().amin(axes_of(x, dim)),
        "_is_all_true": torch.all,
        "_is_any_true": torch.any,
        "max": partial(_extreme, torch.amax),
        "min": partial(_extreme, torch.amin),
        "argmax": partial(_arg_extreme, torch.amax),
        "argmin": partial(_arg_extreme, torch.amin),
        "cummax": partial(_running_extreme, torch.maximum),
        "cummin": partial(_running_extreme, torch.minimum),
    }
)
decompose_all(
    {
        "cumsum": partial(_running, torch.add),
        "cumprod": partial(_running, torch.mul),
        "logcumsumexp": partial(_running, torch.logaddexp),
    },
    widen=True,
)
