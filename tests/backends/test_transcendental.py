"""The vector `exp`, `log` and their kin, in units in the last place of the true value."""

import functools
import math

import mpmath
import numpy as np
import pytest
import torch

from backends.harness import TARGETS, c_function, needs_x86
from unpadded.backends.cpu import jit
from unpadded.backends.cpu.codegen import INT, POINTER, TYPES, Module, transcendental
from unpadded.backends.cpu.target import host

LANES = 8
# The exact function, and the most units in the last place that ours may be off by.
FUNCTIONS = {
    "exp": (mpmath.exp, 1.5),
    "expm1": (mpmath.expm1, 4),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 3),
    "tanh": (mpmath.tanh, 3.5),
    "log": (mpmath.log, 3),
    "log1p": (mpmath.log1p, 3.5),
    "erf": (mpmath.erf, 3),
}
CASES = [
    (name, dtype)
    for name in FUNCTIONS
    for dtype in (torch.float32, torch.float64)
    if (name, dtype) != ("erf", torch.float64)
]


@functools.cache
def library(target):
    module = Module(target)
    for name, dtype in CASES:
        f = module.function(f"{name}{dtype.itemsize}", POINTER, INT)
        with f.loop(f.args[1], step=LANES * dtype.itemsize) as offset:
            address = f.args[0] + offset
            address.store(getattr(transcendental, name)(address.load(TYPES[dtype].times(LANES))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host", lambda: target)
        return jit.Library(str(module), [f"{name}{dtype.itemsize}" for name, dtype in CASES], {})


@pytest.fixture(params=["this processor", pytest.param("no fused multiply-add", marks=needs_x86)])
def ours(request):
    is_host = request.param == "this processor"
    target = host() if is_host else TARGETS["sse2"]._replace(triple=host().triple)

    def apply(name, x):
        values = torch.cat([x, x.new_ones(-len(x) % LANES)])
        c_function(library(target), f"{name}{x.itemsize}", 2)(values.data_ptr(), values.nbytes)
        return values[: len(x)]

    return apply


@functools.cache
def samples(name, dtype):
    """Arguments, and the true values as the sum of two float64s."""
    info, random = torch.finfo(dtype), np.random.default_rng(0)
    count, overflow = 40_000 if dtype is torch.float32 else 400, math.log(info.max)
    sizes = np.concatenate(
        [
            np.exp(random.uniform(math.log(info.tiny * info.eps), overflow, count)),
            np.exp(random.uniform(-18, 3, count)),
            random.uniform(0, 4, count),
            random.uniform(0, 1.2 * overflow, count // 2),
            random.normal(overflow, 0.5, count // 8),
            random.normal(1, 0.01, count // 8),
        ]
    )
    x = torch.tensor(sizes * random.choice([-1, 1], len(sizes)), dtype=dtype)
    x = {"log": x.abs(), "log1p": x.where(x > -1, -x)}.get(name, x)
    x = x[x != 0]
    if dtype is torch.float32:
        return x, getattr(torch, name)(x.double()), 0
    x = x if name.startswith("log") else x.clamp(-1e4, 1e4)
    with mpmath.workprec(100):
        exact = [FUNCTIONS[name][0](mpmath.mpf(value)) for value in x.tolist()]
        parts = [(float(value), float(value - float(value))) for value in exact]
    return x, *torch.tensor(parts, dtype=torch.float64).T


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_error_is_a_few_units_in_the_last_place(ours, name, dtype):
    (x, high, low), info = samples(name, dtype), torch.finfo(dtype)
    actual, rounded = ours(name, x), high.to(dtype)
    overflows = rounded.isinf()
    assert torch.equal(actual[overflows], rounded[overflows])
    unit = high.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
    # Kernels flush denormal results to zero, so those need only be that small.
    unit = unit.where(high.abs() >= info.tiny, info.tiny)
    errors = ((actual.double() - high - low).abs() / unit).where(~overflows, 0)
    assert errors.max() <= FUNCTIONS[name][1], f"{errors.max()} at {x[errors.argmax()].item()!r}"


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_special_values_are_torchs(ours, name, dtype):
    info = torch.finfo(dtype)
    sizes = torch.tensor([0, info.tiny, 1, 2, 1e4, info.max, math.inf, math.nan], dtype=dtype)
    x = torch.cat([sizes, -sizes])
    # In float64, since torch's own float32 result depends on the processor.
    actual, expected = ours(name, x), getattr(torch, name)(x.double()).to(dtype)
    torch.testing.assert_close(actual, expected, rtol=4 * info.eps, atol=0, equal_nan=True)
    is_exact = (expected == 0) | (expected.abs() == 1)
    assert torch.equal(actual[is_exact], expected[is_exact])
    assert torch.equal(actual[is_exact].signbit(), expected[is_exact].signbit())


@pytest.mark.parametrize(("name", "low"), [("sigmoid", 0), ("tanh", -1), ("erf", -1)])
def test_a_saturating_function_never_leaves_its_range(ours, name, low):
    values = ours(name, torch.linspace(-110, 110, 400_000))
    assert (values.min(), values.max()) == (low, 1)
