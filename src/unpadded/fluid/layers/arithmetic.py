"""Elementwise arithmetic with Paddle's broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from unpadded.fluid.building import Layer, apply
from unpadded.fluid.layers.activations import activate
from unpadded.fluid.layers.basics import stored
from unpadded.fluid.op_types import BY_NAME, defines
from unpadded.fluid.variable import Variable, check_variable

Binary = Callable[[Tensor, Tensor], Tensor]


def combine(
    type: str, x: Variable, y: Variable, axis: int = -1, name: str | None = None
) -> Variable:
    layer = Layer(type, name)
    x, y = layer.variable(x), layer.variable(y)
    # In a step, one row beside many is a batch that has shrunk to one sequence, not a constant.
    is_per_row = len(x.shape) == len(y.shape) or axis == 0
    is_local = x.block is y.block is layer.block and layer.block.is_step
    pairs_rows = is_local and is_per_row and x.shape[0] == y.shape[0] == -1
    return layer.emit(BY_NAME[type].kernel, [x, y], {"axis": axis, "pairs_rows": pairs_rows})[0]


def _define_broadcast(type: str, function: Binary) -> None:
    @defines(f"{type}: X Y -> Out")
    def kernel(x: Tensor, y: Tensor, *, axis: int = -1, pairs_rows: bool = False) -> Tensor:
        if x.dtype != y.dtype:
            raise TypeError("The inputs must have one dtype. Convert one with layers.cast.")
        if pairs_rows:
            check_same_rows(x, y)
        rank = max(x.dim(), y.dim())
        return function(_aligned(x, rank, axis), _aligned(y, rank, axis))


def _aligned(x: Tensor, rank: int, axis: int) -> Tensor:
    """`x` with its first axis at `axis`, where torch would align the last axes."""
    if axis == -1 or x.dim() == rank:
        return x
    while x.dim() + axis > rank and x.dim() > 1 and x.shape[-1] == 1:
        x = x.squeeze(-1)
    if not 0 <= axis <= rank - x.dim():
        raise ValueError(f"With axis={axis}, the smaller input does not lie within the larger.")
    for _ in range(rank - axis - x.dim()):
        x = x.unsqueeze(-1)
    return x


def check_same_rows(*tensors: Tensor) -> None:
    counts = [tensor.shape[0] for tensor in tensors]
    if len(set(counts)) > 1:
        raise ValueError(
            f"The inputs have {' and '.join(map(str, counts))} rows, but must have as many. "
            "To pair sequences with single rows, use sequence_pool or sequence_expand."
        )


class _Elementwise(Protocol):
    def __call__(
        self,
        x: Variable,
        y: Variable,
        axis: int = -1,
        act: str | None = None,
        name: str | None = None,
    ) -> Variable: ...


def _elementwise(type: str, function: Binary) -> _Elementwise:
    _define_broadcast(type, function)

    def layer(
        x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable:
        return activate(combine(type, x, y, axis, name), act)

    layer.__name__ = layer.__qualname__ = type
    return layer


def _predicate(type: str, function: Binary) -> Callable[..., Variable]:
    _define_broadcast(type, function)

    def layer(
        x: Variable,
        y: Variable,
        cond: Variable | None = None,
        name: str | None = None,
        *,
        out: Variable | None = None,  # what the logical layers call cond
    ) -> Variable:
        return stored(combine(type, x, y, name=name), cond or out)

    layer.__name__ = layer.__qualname__ = type
    return layer


def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else divide_whole(x, y)


def divide_whole(x: Tensor, y: Tensor) -> Tensor:
    """Towards zero, as in C."""
    return torch.div(x, y, rounding_mode="trunc")


elementwise_add = _elementwise("elementwise_add", torch.add)
elementwise_sub = _elementwise("elementwise_sub", torch.sub)
elementwise_mul = _elementwise("elementwise_mul", torch.mul)
elementwise_div = _elementwise("elementwise_div", divide)
elementwise_floordiv = _elementwise("elementwise_floordiv", divide_whole)
elementwise_mod = _elementwise("elementwise_mod", torch.fmod)
elementwise_pow = _elementwise("elementwise_pow", torch.pow)
# On a tie, the gradient goes to y.
elementwise_max = _elementwise("elementwise_max", lambda x, y: torch.where(x > y, x, y))
elementwise_min = _elementwise("elementwise_min", lambda x, y: torch.where(x < y, x, y))
equal = _predicate("equal", torch.eq)
not_equal = _predicate("not_equal", torch.ne)
_less_than = _predicate("less_than", torch.lt)
less_equal = _predicate("less_equal", torch.le)
greater_than = _predicate("greater_than", torch.gt)
greater_equal = _predicate("greater_equal", torch.ge)
logical_and = _predicate("logical_and", torch.logical_and)
logical_or = _predicate("logical_or", torch.logical_or)
logical_xor = _predicate("logical_xor", torch.logical_xor)
_logical_not = defines("logical_not: X -> Out")(torch.logical_not)


def less_than(
    x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None
) -> Variable:
    return _less_than(x, y, cond)


def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    return stored(apply(_logical_not, x, name=name), out)


def scale(
    x: Variable,
    scale: float | Variable = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    number = float if check_variable(x, "The input of scale").dtype.is_floating_point else int
    computed, factor = (scale, 1) if isinstance(scale, Variable) else (None, number(scale))
    attrs = {"scale": factor, "bias": number(bias), "bias_after_scale": bias_after_scale}
    return activate(Layer("scale", name).emit(_scale, [x, computed], attrs)[0], act)


@defines("scale: X ScaleTensor? -> Out")
def _scale(
    x: Tensor,
    computed: Tensor | None,
    *,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
) -> Tensor:
    if not x.is_floating_point():
        scale, bias = int(scale), int(bias)
    factor = scale if computed is None else computed.to(x.dtype)
    if computed is not None or scale != 1:
        x = x * factor
    # A fresh tensor even if nothing changes, since an optimizer may update x in place.
    return x + (bias if bias_after_scale else bias * factor) if bias or scale == 1 else x


def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    layer = Layer("increment")
    x = layer.variable(x)
    return layer.emit(_increment, [x], {"step": value}, into=[x] if in_place else None)[0]


@defines("increment: X -> Out")
def _increment(x: Tensor, *, step: float = 1.0) -> Tensor:
    return x + (step if x.is_floating_point() else int(step))


_pow = defines("pow: X -> Out")(lambda x, *, factor=1.0: x.pow(factor).to(x.dtype))
_clip = defines("clip: X -> Out")(lambda x, *, min=0.0, max=0.0: x.clamp(min, max))
_clip_by_norm = defines("clip_by_norm: X -> Out")(
    lambda x, *, max_norm=1.0: x * (max_norm / x.norm().clamp(min=max_norm))
)


def pow(x: Variable, factor: float = 1.0, name: str | None = None) -> Variable:
    return apply(_pow, x, name=name, factor=float(factor))


def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    return apply(_clip, x, name=name, min=min, max=max)


def clip_by_norm(x: Variable, max_norm: float, name: str | None = None) -> Variable:
    return apply(_clip_by_norm, x, name=name, max_norm=max_norm)


def sums(input: Sequence[Variable] | Variable, out: Variable | None = None) -> Variable:
    return stored(apply(total, *([input] if isinstance(input, Variable) else input)), out)


def sum(x: Sequence[Variable] | Variable) -> Variable:
    return sums(x)


@defines("sum: X* -> Out")
def total(*terms: Tensor) -> Tensor:
    check_same_rows(*terms)
    if len({term.shape[1:] for term in terms}) != 1:
        raise ValueError("The inputs must have one shape. To broadcast, use elementwise_add.")
    result: Tensor = reduce(operator.add, terms)
    return result
