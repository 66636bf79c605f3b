"""Ops on complex tensors, in terms of their real and imaginary parts. No node is complex."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, where

from unpadded._torch import Op, op_name
from unpadded.compiler.lower.primitives import Dims, axes_of
from unpadded.compiler.lower.tables import DECOMPOSITIONS
from unpadded.compiler.refusal import Refusal

MAX_FOURIER = 1024  # since a transform is a product with a matrix
aten = torch.ops.aten

# They are linear with real coefficients in the arguments at these positions, and so act on each
# part alone.
_PARTWISE = {
    **dict.fromkeys(["neg", "sum", "cumsum", "flip", "cat", "index_select", "gather"], (0,)),
    **dict.fromkeys(("add", "sub"), (0, 1)),
    **dict.fromkeys(("index_add", "index_copy", "scatter", "scatter_add"), (0, 3)),
    "where": (1, 2),
}
# Their decompositions for real numbers hold as they are.
_AS_FOR_REALS = """
    rsub fill zero copy masked_fill isnan rsqrt mv dot addmm addmv addr baddbmm addbmm addcmul
    addcdiv mean stack repeat roll constant_pad_nd tril triu take embedding embedding_dense_backward
    index _unsafe_index index_put _index_put_impl slice_backward select_backward diagonal_backward
    unfold_backward slice_scatter select_scatter diagonal_scatter any all logical_not reciprocal
"""


def complex_decomposition(op: Op) -> Callable[..., Any] | None:
    """For an op that takes or gives a complex number."""
    if (name := op_name(op)) in _PARTWISE and name not in _RULES:
        return partial(_partwise, name)
    return DECOMPOSITIONS[name] if name in _AS_FOR_REALS.split() else _RULES.get(name)


def _parts(z: Any) -> tuple[Any, Any]:
    if isinstance(z, (tuple, list)):
        real, imaginary = zip(*map(_parts, z), strict=True)
        return real, imaginary
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, torch.zeros_like(z)
    if z.is_conj():
        real, imaginary = _parts(z.conj())
        return real, -imaginary
    pairs = torch.view_as_real(z)
    return pairs[..., 0], pairs[..., 1]


def _join(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _is_real(z: Any) -> bool:
    return not (z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex))


def _conjugate(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return _join(real, -imaginary)


def _partwise(name: str, *args: Any, alpha: Any = 1, dtype: Any = None, **options: Any) -> Tensor:
    places, given = _PARTWISE[name], list(args)
    if isinstance(alpha, Tensor) or alpha != 1:
        given[places[-1]] = given[places[-1]] * alpha
    if dtype is not None:
        given[0] = given[0].to(dtype)
    split = [_parts(arg) if at in places else (arg, arg) for at, arg in enumerate(given)]
    function = getattr(aten, name)
    return _join(*(function(*part, **options) for part in zip(*split, strict=True)))


def _scatter(*args: Any, reduce: str | None = None) -> Tensor:
    if reduce == "multiply":
        raise Refusal("multiplies complex numbers in a scatter")
    return _partwise("scatter", *args, **({"reduce": reduce} if reduce else {}))


def _product(multiply: Callable[[Any, Any], Tensor], z: Any, w: Any) -> Tensor:
    (a, b), (c, d) = _parts(z), _parts(w)
    if _is_real(z):
        return _join(multiply(a, c), multiply(a, d))
    if _is_real(w):
        return _join(multiply(a, c), multiply(b, c))
    return _join(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _divide(z: Any, w: Any, rounding_mode: None = None) -> Any:
    (a, b), (c, d) = _parts(z), _parts(w)
    if _is_real(w):
        return _join(a / c, b / c)
    if not isinstance(w, Tensor):
        return z * (1 / w)
    scale = c.abs().maximum(d.abs())  # or the squares might overflow
    c, d = c / scale, d / scale
    size = (c * c + d * d) * scale
    return _join((a * c + b * d) / size, (b * c - a * d) / size)


def _abs(z: Tensor) -> Tensor:
    return torch.hypot(*_parts(z))


def _angle(z: Tensor) -> Tensor:
    return torch.atan2(*_parts(z)[::-1])


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return _join(size * angle.cos(), size * angle.sin())


def _sqrt(z: Tensor) -> Tensor:
    a, b = _parts(z)
    larger = ((_abs(z) + a.abs()) / 2).sqrt()
    smaller = where(larger == 0, 0, b.abs() / (2 * larger))
    return _join(where(a >= 0, larger, smaller), where(a >= 0, smaller, larger).copysign(b))


def _expm1(z: Tensor) -> Tensor:
    a, b = _parts(z)
    return _join(a.expm1() * b.cos() - 2 * (b / 2).sin() ** 2, a.exp() * b.sin())


def _log1p(z: Tensor) -> Tensor:
    a, b = _parts(z)
    near = (a * (a + 2) + b * b).log1p() / 2
    return _join(where(_abs(z) < 0.5, near, torch.hypot(a + 1, b).log()), torch.atan2(b, a + 1))


def _tanh(z: Tensor) -> Tensor:
    a, b = _parts(z)
    real, imaginary = a.tanh(), b.tan()
    size = 1 + (real * imaginary) ** 2
    return _join(real * (1 + imaginary**2) / size, imaginary / a.cosh() ** 2 / size)


def _sinh(z: Tensor) -> Tensor:
    a, b = _parts(z)
    return _join(a.sinh() * b.cos(), a.cosh() * b.sin())


def _cosh(z: Tensor) -> Tensor:
    a, b = _parts(z)
    return _join(a.cosh() * b.cos(), a.sinh() * b.sin())


def _turned(z: Tensor, quarters: int) -> Tensor:
    """`z` times `1j` or `-1j`."""
    a, b = _parts(z)
    return _join(-b, a) if quarters > 0 else _join(b, -a)


def _pow(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Tensor) and exponent in range(-8, 9):
        power = reduce(torch.mul, [base] * int(abs(exponent)) or [torch.ones_like(base)])
        return power.reciprocal() if exponent.real < 0 else power
    dtype = torch.result_type(base, exponent)
    base = base.to(dtype) if isinstance(base, Tensor) else exponent.new_full((), base, dtype=dtype)
    of_zero = where(exponent == 0, 1.0, 0.0) if isinstance(exponent, Tensor) else 0
    return where(base == 0, of_zero, (base.log() * exponent).exp())


def _equal(z: Any, w: Any) -> Any:
    (a, b), (c, d) = _parts(z), _parts(w)
    return (a == c) & (b == d)


def _prod(z: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    for axis in reversed(axes_of(z, dim)):
        z = reduce(torch.mul, z.unbind(axis))
    return z


def _cumprod(z: Tensor, dim: int, dtype: Any = None) -> Any:
    return DECOMPOSITIONS["cumprod"](z, dim, dtype or z.dtype)


def _variance(z: Tensor, *args: Any, **options: Any) -> Any:
    return sum(aten.var.correction(part, *args, **options) for part in _parts(z))


def _along(x: Tensor, dim: int, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a `transform` of the last axis, which is linear over the reals, as its matrix."""
    if (n := x.shape[dim]) > MAX_FOURIER:
        action = f"takes a Fourier transform of {n} values, where the limit is {MAX_FOURIER}"
        raise Refusal(action, "Do that before the scan")
    impulses = torch.eye(n, dtype=x.dtype, device=x.device)
    x = x.movedim(dim, -1)
    if x.is_complex():
        x, impulses = torch.cat(_parts(x), -1), torch.cat([impulses, impulses * 1j])
    matrix = transform(impulses)
    y = _join(*(x @ part for part in _parts(matrix))) if matrix.is_complex() else x @ matrix
    return y.movedim(-1, dim)


def _fourier(z: Tensor, dims: Sequence[int], norm: int, is_forward: bool) -> Tensor:
    for dim in dims:
        z = _along(z, dim, lambda rows: _FFT["c2c"](rows, [1], norm, is_forward))
    return z


def _fourier_of_real(x: Tensor, dims: Sequence[int], norm: int, is_half: bool) -> Tensor:
    z = _along(x, dims[-1], lambda rows: _FFT["r2c"](rows, [1], norm, is_half))
    return _fourier(z, dims[:-1], norm, True)


def _fourier_to_real(z: Tensor, dims: Sequence[int], norm: int, size: int) -> Tensor:
    z = _fourier(z, dims[:-1], norm, False)
    return _along(z, dims[-1], lambda rows: _FFT["c2r"](rows, [1], norm, size))


_FFT = {kind: getattr(aten, f"_fft_{kind}").default for kind in ("c2c", "r2c", "c2r")}
_RULES: dict[str, Callable[..., Any]] = {
    "complex": _join,
    "polar": _polar,
    "scatter": _scatter,
    "conj_physical": _conjugate,
    "_conj_physical": _conjugate,
    "mul": partial(_product, lambda a, b: a * b),
    "mm": partial(_product, torch.mm),
    "bmm": partial(_product, torch.bmm),
    "vdot": lambda z, w: (_conjugate(z) * w).sum(),
    "div": _divide,
    "pow": _pow,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "abs": _abs,
    "angle": _angle,
    "sgn": lambda z: z / where(z == 0, 1, _abs(z)),
    "sqrt": _sqrt,
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "exp2": lambda z: (z * math.log(2)).exp(),
    "expm1": _expm1,
    "log": lambda z: _join(_abs(z).log(), _angle(z)),
    "log2": lambda z: z.log() / math.log(2),
    "log10": lambda z: z.log() / math.log(10),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _turned(_sinh(_turned(z, 1)), -1),
    "cos": lambda z: _cosh(_turned(z, 1)),
    "tan": lambda z: _turned(_tanh(_turned(z, 1)), -1),
    "sigmoid": lambda z: (_tanh(z / 2) + 1) / 2,
    "tanh_backward": lambda grad, y: grad * _conjugate(1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * _conjugate((1 - y) * y),
    "eq": _equal,
    "ne": lambda z, w: ~_equal(z, w),
    "isinf": lambda z: _parts(z)[0].isinf() | _parts(z)[1].isinf(),
    "prod": _prod,
    "cumprod": _cumprod,
    "var": _variance,
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "linalg_vector_norm": lambda z, *args, dtype=None: aten.linalg_vector_norm(_abs(z), *args),
    "_fft_c2c": _fourier,
    "_fft_r2c": _fourier_of_real,
    "_fft_c2r": _fourier_to_real,
}
