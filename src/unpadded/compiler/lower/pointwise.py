"""Arithmetic, logic and activations, and the ops that autograd uses for their gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, where

from unpadded.compiler.lower.tables import decompose_all, decomposes

Operand = Tensor | float

_SIXTH = 0.1666666716337204  # torch rounds it to float32, whatever the dtype

decompose_all(
    {
        "add": lambda a, b, alpha=1: NotImplemented if _is_one(alpha) else a + b * alpha,
        "sub": lambda a, b, alpha=1: NotImplemented if _is_one(alpha) else a - b * alpha,
        "rsub": lambda a, b, alpha=1: torch.sub(_like(b, a), a, alpha=alpha),
        "reciprocal": lambda x: torch.ones_like(x) / x,
        "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
        "gt": lambda a, b: _like(b, a) < a,
        "ge": lambda a, b: _like(b, a) <= a,
        "logical_and": lambda a, b: a.bool() & b.bool(),
        "logical_or": lambda a, b: a.bool() | b.bool(),
        "logical_xor": lambda a, b: a.bool() ^ b.bool(),
        "logical_not": lambda x: ~x.bool(),
        "__lshift__": torch.bitwise_left_shift,
        "__rshift__": torch.bitwise_right_shift,
        "isnan": lambda x: x != x,
        "isinf": lambda x: x.abs() == math.inf,
        "signbit": lambda x: torch.ones_like(x).copysign(x) < 0,
        "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
        "sgn": torch.sign,
        "angle": lambda x: where(x.isnan(), x, (x < 0).to(torch.result_type(x, 1.0)) * math.pi),
        "fill": lambda x, value: _like(value, x).expand_as(x),
        # These four are folded, unless their number has become an input.
        "scalar_tensor": lambda value, **_: value,
        "full": lambda size, value, **_: value.expand(size),
        "full_like": lambda x, value, **_: value.expand(x.shape),
        "new_full": lambda x, size, value, **_: value.expand(size),
        "zero": torch.zeros_like,
        "copy": lambda x, source, non_blocking=False: source.expand_as(x),
        "masked_fill": lambda x, mask, value: where(mask, _like(value, x).to(x.dtype), x),
        "clamp_min": lambda x, low: x.maximum(_like(low, x)),
        "clamp_max": lambda x, high: x.minimum(_like(high, x)),
        "fmax": lambda a, b: where(b.isnan() | (a >= b), a, b),
        "fmin": lambda a, b: where(b.isnan() | (a <= b), a, b),
        "relu": lambda x: x.clamp_min(0),
        "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
        "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
        "hardtanh": lambda x, low=-1, high=1: x.clamp_min(low).clamp_max(high),
        "hardtanh_backward": lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad),
        "softshrink_backward": lambda grad, x, bound: where(x.abs() <= bound, 0, grad),
        "hardshrink_backward": lambda grad, x, bound: where(x.abs() <= bound, 0, grad),
        "hardsigmoid_backward": lambda grad, x: where(x.abs() < 3, grad * _SIXTH, 0),
        "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
        "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    }
)
decompose_all(
    {
        "rsqrt": lambda x: x.sqrt().reciprocal(),
        "addcmul": lambda x, a, b, value=1: x + a * value * b,
        "addcdiv": lambda x, a, b, value=1: x + a * value / b,
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "tanh_backward": lambda grad, y: grad * (1 - y * y),
        "silu": lambda x: x * x.sigmoid(),
        "silu_backward": lambda grad, x: grad * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
        "log_sigmoid_forward": lambda x: (x.clamp_max(0) - (-x.abs()).exp().log1p(), None),
        "log_sigmoid_backward": lambda grad, x, _: grad * (-x).sigmoid(),
    },
    widen=True,
)


def _is_one(value: Operand) -> bool:
    return not isinstance(value, Tensor) and value == 1


def _like(value: Operand, other: Tensor) -> Tensor:
    """A number as a tensor that promotes with `other` as the number would."""
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=torch.result_type(other, value), device=other.device)


@decomposes("clamp")
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


@decomposes("round")
def _round(x: Tensor, decimals: int = 0) -> Any:
    if decimals == 0:
        return NotImplemented
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals > 0 else (x / scale).round() * scale


@decomposes("remainder")
def _remainder(a: Any, b: Any) -> Tensor:
    rest = torch.fmod(_like(a, b), b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@decomposes("div")
def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    is_float = torch.result_type(a, b).is_floating_point
    if rounding_mode is None or (rounding_mode == "trunc" and not is_float):
        return NotImplemented
    if rounding_mode == "trunc":
        return (a / b).trunc()
    a = _like(a, b)
    rest = torch.fmod(a, b)
    is_too_high = (rest != 0) & ((rest < 0) != (b < 0))
    if not is_float:
        return torch.div(a, b, rounding_mode="trunc") - is_too_high.to(rest.dtype)
    # Python's algorithm: flooring `a / b` would be wrong where the quotient rounds up.
    quotient = (a - rest) / b - is_too_high.to(rest.dtype)
    return where(_like(b, a) == 0, a / b, quotient.round())


@decomposes("pow", widen=True)
def _pow(base: Any, exponent: Any) -> Any:
    dtype = torch.result_type(base, exponent)
    if isinstance(exponent, Tensor):
        return NotImplemented if dtype.is_floating_point else _integer_power(base, exponent)
    base = base.to(dtype)
    if exponent < 0 and exponent in (-0.5, -1, -2, -3, -4):
        return base.pow(-exponent).reciprocal()
    if exponent == 0.5:
        return base.sqrt()
    if exponent not in range(9) and dtype.is_floating_point:
        return NotImplemented
    if exponent < 2:
        return base if exponent else torch.ones_like(base)
    return (base * base).pow(int(exponent) // 2) * (base if exponent % 2 else 1)


def _integer_power(base: Any, exponent: Tensor) -> Tensor:
    base = square = _like(base, exponent)
    power = torch.ones_like(base * exponent)
    for bit in range(exponent.element_size() * 8 - 1):
        power, square = where((exponent >> bit) & 1 == 1, power * square, power), square * square
    return where((exponent < 0) & (base.abs() != 1), 0, power)


@decomposes("lerp", widen=True)
def _lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    # From the nearer end, so that both ends are exact.
    weight = _like(weight, start)
    is_near_start = weight.abs() < 0.5
    origin = where(is_near_start, start, end)
    return origin + where(is_near_start, weight, weight - 1) * (end - start)


@decomposes("softplus", widen=True)
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@decomposes("softplus_backward", widen=True)
def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return where(x * beta > threshold, grad, grad * (x * beta).sigmoid())


@decomposes("elu", widen=True)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even ones, from 2
_SHIFT = 10  # from which the asymptotic series is as good as float64


@decomposes("polygamma", widen=True)
def _polygamma(order: int, x: Tensor) -> Any:
    """The first two, which the entropies and gradients of the gamma's family need."""
    if order > 1:
        return NotImplemented
    mirrored, angle = where(x > 0, x, 1 - x), math.pi * (x - x.round())
    far, series = mirrored + _SHIFT, torch.zeros_like(x)
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + (number if order else number / (2 * k))) / (far * far)
    skipped = sum((mirrored + k) ** (-1 - order) for k in range(_SHIFT))
    if order:
        y = (1 + 0.5 / far + series) / far + skipped
        return where(x > 0, y, (math.pi / angle.sin()) ** 2 - y)
    y = far.log() - 0.5 / far - series - skipped
    at_poles = where(x == 0, -1 / x, math.nan)
    return where(x > 0, y, where(angle == 0, at_poles, y - math.pi / angle.tan()))


decomposes("digamma", widen=True)(partial(_polygamma, 0))

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _normal_cdf(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return 0.5 * (1 + (_TANH_SCALE * (x + _TANH_CUBIC * x**3)).tanh())
    return 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@decomposes("gelu", widen=True)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return x * _normal_cdf(x, approximate)


@decomposes("gelu_backward", widen=True)
def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = cdf * (1 - cdf) * (2 * _TANH_SCALE) * (1 + 3 * _TANH_CUBIC * x * x)
    else:
        density = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)
