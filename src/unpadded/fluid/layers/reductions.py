"""Reductions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.operators import LoDRule
from unpadded.fluid.variable import Variable


def mean(x: Variable, name: str | None = None) -> Variable:
    return apply("mean", lambda x: x.mean().reshape(1), x, name=name, lod="drop")


class _Reduction(Protocol):
    def __call__(
        self,
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Variable: ...


def _reduction(type: str, function: Callable[..., Tensor]) -> _Reduction:
    def layer(
        input: Variable,
        dim: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        name: str | None = None,
    ) -> Variable:
        layer = Layer(type, name)
        rank = len(layer.variable(input).shape)
        dims = (dim,) if isinstance(dim, int) else tuple(dim or range(rank))
        attrs = {"function": function, "dims": dims, "keep_dim": keep_dim}
        lod: LoDRule = "drop" if {0, -rank} & {*dims} else "keep"
        return layer.emit(_reduce, [input], attrs, lod=lod)[0]

    layer.__name__ = layer.__qualname__ = type
    return layer


def _reduce(x: Tensor, function: Any, dims: tuple[int, ...], keep_dim: bool) -> Tensor:
    result: Tensor = function(x, dims, keep_dim).to(x.dtype)
    return result if result.dim() else result.reshape(1)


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
    def kernel(x: Tensor, y: Tensor) -> Tensor:
        x = x.mT if transpose_x and x.dim() > 1 else x
        product = x @ (y.mT if transpose_y and y.dim() > 1 else y)
        product = product if product.dim() else product.reshape(1)
        return product if alpha == 1 else product * alpha

    return apply("matmul", kernel, x, y, name=name)


def mul(
    x: Variable,
    y: Variable,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    name: str | None = None,
) -> Variable:
    def kernel(x: Tensor, y: Tensor) -> Tensor:
        matrix = y.reshape(math.prod(y.shape[:y_num_col_dims]), -1)
        product = x.flatten(x_num_col_dims) @ matrix
        return torch.unflatten(product, -1, y.shape[y_num_col_dims:])

    return apply("mul", kernel, x, y, name=name)
