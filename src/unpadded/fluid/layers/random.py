"""Random tensors. With a `seed`, every run draws the same numbers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from unpadded.fluid.building import apply
from unpadded.fluid.dtypes import DType, as_dtype
from unpadded.fluid.initializer import Normal, Uniform
from unpadded.fluid.layers.basics import Sizes, actual_sizes, declared_sizes
from unpadded.fluid.layers.basics import shape as shape_of
from unpadded.fluid.op_types import defines
from unpadded.fluid.variable import Spec, Variable


def uniform_random(
    shape: Sizes, dtype: DType = "float32", min: float = -1.0, max: float = 1.0, seed: int = 0
) -> Variable:
    (sizes, computed), kind = declared_sizes(shape), as_dtype(dtype)
    spec = Spec(sizes, kind)
    return apply(
        _uniform, computed, spec=spec, shape=sizes, dtype=kind, min=min, max=max, seed=seed
    )


@defines("uniform_random: ShapeTensor|ShapeTensorList? -> Out", "drop", diag_num=(0,))
def _uniform(
    computed: Tensor | None,
    *,
    shape: Sequence[int] = (),
    dtype: torch.dtype = torch.float32,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
) -> Tensor:
    drawn = Uniform(min, max, seed)(tuple(actual_sizes(shape, computed)), dtype)
    return drawn if computed is None else drawn.to(computed.device)


def gaussian_random(
    shape: Sizes, mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: DType = "float32"
) -> Variable:
    (sizes, computed), kind = declared_sizes(shape), as_dtype(dtype)
    spec = Spec(sizes, kind)
    return apply(
        _normal, computed, spec=spec, shape=sizes, dtype=kind, mean=mean, std=std, seed=seed
    )


@defines("gaussian_random: ShapeTensor|ShapeTensorList? -> Out", "drop")
def _normal(
    computed: Tensor | None,
    *,
    shape: Sequence[int] = (),
    dtype: torch.dtype = torch.float32,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
) -> Tensor:
    drawn = Normal(mean, std, seed)(tuple(actual_sizes(shape, computed)), dtype)
    return drawn if computed is None else drawn.to(computed.device)


def gaussian_random_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: DType = "float32",
) -> Variable:
    sizes: list[int | Variable] = list(shape)
    sizes[output_dim_idx] = shape_of(input)[input_dim_idx]
    return gaussian_random(sizes, mean, std, seed, dtype)


def sampling_id(x: Variable, *, seed: int = 0, dtype: DType = "float32") -> Variable:
    """An int64 class for each row of probabilities."""
    return apply(_sample, x, spec=Spec(x.shape[:1], torch.int64), seed=seed)


@defines("sampling_id: X -> Out", "drop", min=(0.0,), max=(1.0,))
def _sample(probs: Tensor, *, seed: int = 0) -> Tensor:
    draws = Uniform(0.0, 1.0, seed)((len(probs), 1), probs.dtype).to(probs.device)
    return (probs.cumsum(1) < draws).sum(1).clamp(max=probs.shape[1] - 1)
