"""Pointwise ops on floats."""

import math

import pytest
import torch
import torch.nn.functional as F

from op_tables import (
    EXTREMES,
    FLOATS,
    assert_rows_match,
    flags,
    floats,
    in_groups,
    weight,
)
from reference import COMPILED

# 19 fills at least one vector of any width, and leaves a remainder.
OPERANDS = {
    "a": floats(19),
    "b": floats(19),
    "c": floats(19),
    "positive": floats(19, between=(0.05, 9)),
    "unit": floats(19, between=(-0.95, 0.95)),
    "mask": flags(19),
    "column": floats(3, 1),
    "scalar": floats(),
    "w": weight(19),
    "gain": weight(),
}

UNARY = {
    "neg": lambda a: a.neg(),
    "abs": lambda a: a.abs(),
    "sign": lambda a: a.sign(),
    "square": lambda a: a.square(),
    "exp": lambda a: a.exp(),
    "exp2": lambda a: a.exp2(),
    "expm1": lambda a: a.expm1(),
    "sin": lambda a: a.sin(),
    "cos": lambda a: a.cos(),
    "atan": lambda a: a.atan(),
    "sinh": lambda a: a.sinh(),
    "cosh": lambda a: a.cosh(),
    "tanh": lambda a: a.tanh(),
    "asinh": lambda a: a.asinh(),
    "sigmoid": lambda a: a.sigmoid(),
    "erf": lambda a: a.erf(),
    "erfc": lambda a: a.erfc(),
    "floor": lambda a: a.floor(),
    "ceil": lambda a: a.ceil(),
    "round": lambda a: a.round(),
    "trunc": lambda a: a.trunc(),
    "frac": lambda a: a.frac(),
    "log": lambda positive: positive.log(),
    "log2": lambda positive: positive.log2(),
    "log10": lambda positive: positive.log10(),
    "log1p": lambda positive: positive.log1p(),
    "sqrt": lambda positive: positive.sqrt(),
    "rsqrt": lambda positive: positive.rsqrt(),
    "reciprocal": lambda positive: positive.reciprocal(),
    "tan": lambda unit: unit.tan(),
    "asin": lambda unit: unit.asin(),
    "acos": lambda unit: unit.acos(),
    "atanh": lambda unit: unit.atanh(),
    "acosh": lambda positive: (positive + 1).acosh(),
    "logit": lambda unit: unit.abs().logit(),
    "nan_to_num": lambda a: a.nan_to_num(0.5, 7.0, -7.0),
    "clamp": lambda a: a.clamp(-0.5, 1),
    "clamp_min": lambda a: a.clamp(min=0),
    "clamp_max": lambda a: a.clamp(max=0.5),
    "cube": lambda a: a**3,
    "inverse_square": lambda positive: positive**-2,
    "pow_half": lambda positive: positive**0.5,
    "pow_fraction": lambda positive: positive**1.7,
    "pow_zero": lambda a: a**0,
    "number_to_the": lambda a: 1.5**a,
    "number_minus": lambda a: 1 - a,
    "number_over": lambda positive: 2 / positive,
}

ACTIVATIONS = {
    "relu": lambda a: F.relu(a),
    "gelu": lambda a: F.gelu(a),
    "silu": lambda a: F.silu(a),
    "mish": lambda a: F.mish(a),
    "softplus": lambda a: F.softplus(a),
    "softsign": lambda a: F.softsign(a),
    "logsigmoid": lambda a: F.logsigmoid(a),
    "hardsigmoid": lambda a: F.hardsigmoid(a),
    "tanhshrink": lambda a: F.tanhshrink(a),
    "leaky_relu": lambda a: F.leaky_relu(a, 0.2),
    "gelu_tanh": lambda a: F.gelu(a, approximate="tanh"),
    "softplus_beta": lambda a: F.softplus(a, beta=2, threshold=3),
    "threshold": lambda a: F.threshold(a, 0.5, -2.0),
    "relu_in_place": lambda a: F.relu(a * 2, inplace=True),
    "dropout_in_eval": lambda a: F.dropout(a, 0.5, training=False),
}

# At NaN, torch's gradient of these depends on whether the element lies in a full vector.
NO_GRADIENT_AT_NAN = {
    "relu6": lambda a: F.relu6(a),
    "elu": lambda a: F.elu(a),
    "selu": lambda a: F.selu(a),
    "celu": lambda a: F.celu(a),
    "hardtanh": lambda a: F.hardtanh(a),
    "hardswish": lambda a: F.hardswish(a),
    "hardshrink": lambda a: F.hardshrink(a),
    "softshrink": lambda a: F.softshrink(a),
}

BINARY = {
    "add": lambda a, b: a + b,
    "sub_alpha": lambda a, b: torch.sub(a, b, alpha=0.25),
    "mul": lambda a, b: a * b,
    "div": lambda a, positive: a / positive,
    "div_floor": lambda a, positive: torch.div(a, positive, rounding_mode="floor"),
    "div_trunc": lambda a, positive: torch.div(a, positive, rounding_mode="trunc"),
    "pow": lambda positive, a: positive**a,
    "remainder": lambda a, b: torch.remainder(a, b),
    "fmod": lambda a, b: torch.fmod(a, b),
    "maximum": lambda a, b: torch.maximum(a, b),
    "minimum": lambda a, b: torch.minimum(a, b),
    "fmax": lambda a, b: torch.fmax(a, b),
    "fmin": lambda a, b: torch.fmin(a, b),
    "atan2": lambda a, b: torch.atan2(a, b),
    "hypot": lambda a, b: torch.hypot(a, b),
    "copysign": lambda a, b: torch.copysign(a, b),
    "logaddexp": lambda a, b: torch.logaddexp(a, b),
    "xlogy": lambda a, positive: torch.xlogy(a, positive),
    "lerp": lambda a, b, unit: torch.lerp(a, b, unit),
    "addcmul": lambda a, b, c: torch.addcmul(a, b, c, value=0.5),
    "addcdiv": lambda a, b, positive: torch.addcdiv(a, b, positive, value=-2),
    "clamp_tensors": lambda a, b, c: a.clamp(b, c),
    "where": lambda mask, a, b: torch.where(mask, a, b),
    "where_number": lambda a: torch.where(a > 0, a, -math.inf),
}

BROADCASTS = {
    "weight": lambda a, w: a * w + w,
    "zero_dim_weight": lambda a, gain: a * gain.exp() + gain,
    "column_by_row": lambda column, a: column * a[:, None],
    "column_by_weight": lambda column, w: column - w,
    "scalar_by_row": lambda scalar, a: scalar[:, None] * a,
    "scalar_alone": lambda scalar, gain: (scalar * gain).tanh(),
    "prelu": lambda a, w: F.prelu(a, w),
    "constant": lambda a: a * torch.tensor(0.25) + torch.arange(19),
    "like": lambda a: torch.full_like(a, 3) * a + torch.ones_like(a) - torch.zeros_like(a),
    "new": lambda a: a + a.new_ones(a.shape[0], 19) + a.new_zeros(19),
}

PREDICATES = {
    "eq": lambda a, b: a.eq(b),
    "ne": lambda a, b: a.ne(b),
    "lt": lambda a, b: a.lt(b),
    "le": lambda a, b: a.le(b),
    "gt": lambda a, b: a.gt(b),
    "ge": lambda a, b: a.ge(b),
    "isnan": lambda a: a.isnan(),
    "isinf": lambda a: a.isinf(),
    "isfinite": lambda a: a.isfinite(),
    "signbit": lambda a: a.signbit(),
    "bool": lambda a: a.bool(),
    "logical_not": lambda a: a.logical_not(),
}


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@in_groups(UNARY | ACTIVATIONS)
def test_unary_op_matches_torch(rows, dtype, backend):
    assert_rows_match(rows, OPERANDS, backend, dtype)
    assert_rows_match(rows, OPERANDS, backend, dtype, values=EXTREMES)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@in_groups(BINARY)
def test_binary_op_matches_torch(rows, dtype, backend):
    assert_rows_match(rows, OPERANDS, backend, dtype)
    assert_rows_match(rows, OPERANDS, backend, dtype, values=EXTREMES)


@pytest.mark.parametrize("backend", COMPILED)
@in_groups(BROADCASTS)
def test_broadcast_matches_torch(rows, backend):
    assert_rows_match(rows, OPERANDS, backend)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@in_groups(PREDICATES)
def test_predicate_matches_torch(rows, dtype, backend):
    assert_rows_match(rows, OPERANDS, backend, dtype)
    assert_rows_match(rows, OPERANDS, backend, dtype, values=EXTREMES)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@in_groups(NO_GRADIENT_AT_NAN)
def test_piecewise_activation_matches_torch(rows, dtype, backend):
    numbers = [value for value in EXTREMES if not math.isnan(value)]
    assert_rows_match(rows, OPERANDS, backend, dtype)
    assert_rows_match(rows, OPERANDS, backend, dtype, values=numbers)
    with torch.no_grad():
        assert_rows_match(rows, OPERANDS, backend, dtype, values=EXTREMES)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gated_unit_matches_torch(dtype, backend):
    rows = {"glu": lambda a: F.glu(a[:, 1:])}
    # sigmoid(-100) is 0 in float32 alone, so its product with infinity has no float64 answer.
    numbers = [value for value in EXTREMES if value != -100]
    assert_rows_match(rows, OPERANDS, backend, dtype)
    assert_rows_match(rows, OPERANDS, backend, dtype, values=numbers)
