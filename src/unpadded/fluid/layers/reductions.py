"""Reductions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from unpadded.fluid.building import apply
from unpadded.fluid.op_types import defines, unless_first_axis
from unpadded.fluid.operators import LoDRule
from unpadded.fluid.variable import Variable, check_variable


def mean(x: Variable, name: str | None = None) -> Variable:
    return apply(_mean, x, name=name)


_mean = defines("mean: X -> Out", "drop")(lambda x: x.mean().reshape(1))


class _Reduction(Protocol):
    def __call__(
        self,
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Variable: ...


def _reduction(type: str, function: Callable[..., Tensor]) -> _Reduction:
    @defines(f"{type}: X -> Out", _unless_rows_are_reduced)
    def kernel(
        x: Tensor, *, dim: Sequence[int] = (0,), keep_dim: bool = False, reduce_all: bool = False
    ) -> Tensor:
        result = function(x, tuple(range(x.dim()) if reduce_all else dim), keep_dim).to(x.dtype)
        return result if result.dim() else result.reshape(1)

    def layer(
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Variable:
        dims = (dim,) if isinstance(dim, int) else tuple(dim or ())
        return apply(
            kernel, input, name=name, dim=dims or (0,), keep_dim=keep_dim, reduce_all=not dims
        )

    layer.__name__ = layer.__qualname__ = type
    return layer


def _unless_rows_are_reduced(attrs: Mapping[str, Any], rank: int) -> LoDRule:
    return "drop" if attrs["reduce_all"] else unless_first_axis("dim")(attrs, rank)


def _product(x: Tensor, dims: tuple[int, ...], keep_dim: bool) -> Tensor:
    for dim in dims:
        x = x.prod(dim, keepdim=True)
    return x if keep_dim else x.squeeze(dims)


def _extreme(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def extreme(x: Tensor, dims: tuple[int, ...], keep_dim: bool) -> Tensor:
        peak = find(x.detach(), dims, True)
        if x.requires_grad:
            # Paddle gives each of several equal extremes the whole gradient, and torch a share.
            is_peak = (x == peak) & peak.isfinite()
            peak = peak + torch.where(is_peak, x - peak, 0.0).sum(dims, True)
        return peak if keep_dim else peak.squeeze(dims)

    return extreme


reduce_sum = _reduction("reduce_sum", torch.sum)
reduce_mean = _reduction("reduce_mean", torch.mean)
reduce_max = _reduction("reduce_max", _extreme(torch.amax))
reduce_min = _reduction("reduce_min", _extreme(torch.amin))
reduce_prod = _reduction("reduce_prod", _product)
reduce_all = _reduction("reduce_all", torch.all)
reduce_any = _reduction("reduce_any", torch.any)


def matmul(
    x: Variable,
    y: Variable,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    return apply(
        _matmul, x, y, name=name, transpose_X=transpose_x, transpose_Y=transpose_y, alpha=alpha
    )


@defines("matmul: X Y -> Out")
def _matmul(
    x: Tensor,
    y: Tensor,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    x = x.mT if transpose_X and x.dim() > 1 else x
    product = x @ (y.mT if transpose_Y and y.dim() > 1 else y)
    product = product if product.dim() else product.reshape(1)
    return product if alpha == 1 else product * alpha


def mul(
    x: Variable,
    y: Variable,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    name: str | None = None,
) -> Variable:
    return apply(
        _mul, x, y, name=name, x_num_col_dims=x_num_col_dims, y_num_col_dims=y_num_col_dims
    )


@defines("mul: X Y -> Out")
def _mul(x: Tensor, y: Tensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    matrix = y.reshape(math.prod(y.shape[:y_num_col_dims]), -1)
    product = x.flatten(x_num_col_dims) @ matrix
    rest = y.shape[y_num_col_dims:]
    return product if len(rest) == 1 else torch.unflatten(product, -1, rest)


def cos_sim(X: Variable, Y: Variable) -> Variable:
    """The cosine of each pair of rows, as `[rows, 1]`. `Y` may be one row."""
    return apply(_cosine, X, Y)


@defines("cos_sim: X Y -> Out; XNorm YNorm")
def _cosine(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.flatten(1), y.flatten(1)
    norms: Tensor = x.norm(dim=1, keepdim=True) * y.norm(dim=1, keepdim=True)
    return (x * y).sum(1, True) / norms


def l2_normalize(
    x: Variable, axis: int, epsilon: float = 1e-12, name: str | None = None
) -> Variable:
    axis = 0 if len(check_variable(x, "x").shape) == 1 else axis
    return apply(_normalize, x, name=name, axis=axis, epsilon=epsilon)


@defines("norm: X -> Out; Norm", "drop")
def _normalize(x: Tensor, *, axis: int = 1, epsilon: float = 1e-10) -> Tensor:
    return x / (x.square().sum(axis, True) + epsilon).sqrt()


def cumsum(
    x: Variable, axis: int | None = None, exclusive: bool | None = None, reverse: bool | None = None
) -> Variable:
    axis = -1 if axis is None else axis
    return apply(_cumsum, x, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))


@defines("cumsum: X -> Out")
def _cumsum(x: Tensor, *, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        x = torch.cat(
            [torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)], axis
        )
    sums = x.cumsum(axis, dtype=x.dtype)
    return sums.flip(axis) if reverse else sums
