"""Ops whose gradient is not the derivative of their value."""

import pytest
import torch

import unpadded as up
from op_tables import assert_rows_match, floats, in_groups, weight
from reference import COMPILED

OPERANDS = {"a": floats(7), "b": floats(7), "w": weight(7), "gain": weight()}


class Spike(torch.autograd.Function):
    """A threshold with a surrogate gradient."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad / (1 + x.abs()) ** 2


class SkewedProduct(torch.autograd.Function):
    """A product whose gradients are wrong on purpose, so only `backward` can give them."""

    @staticmethod
    def forward(ctx, x, w, skew):
        ctx.save_for_backward(x, w)
        ctx.skew = skew
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return -grad * w, ctx.skew * (grad * x).sum_to_size(w.shape), None


class SplitSign(torch.autograd.Function):
    """Two outputs, of which one has no gradient, in the `setup_context` style."""

    @staticmethod
    def forward(x):
        return x.abs(), x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return grad.clamp(-0.5, 0.5)


def scaled_without_grad(a, w):
    with torch.no_grad():
        scale = (a * w).abs().amax(1, keepdim=True)
    return a * w / scale


STOPS = {
    "detach": lambda a, b: a * b.detach() + b,
    "detached_weight": lambda a, w: a * w.detach() + w,
    "straight_through": lambda a: a + (a.round() - a).detach(),
    "only_detached": lambda a, b: (a.detach(), b * 2),
    "no_grad": scaled_without_grad,
}

FUNCTIONS = {
    "surrogate": lambda a: Spike.apply(a),
    "two_inputs": lambda a, b: SkewedProduct.apply(a, b, 3.0),
    "computed_weight": lambda a, w: SkewedProduct.apply(a, w.tanh(), 3.0),
    "two_outputs": lambda a: SplitSign.apply(a),
}

GIVEN_A_PARAMETER = {
    "directly": lambda a, w: SkewedProduct.apply(a, w, 3.0),
    "also_used_outside": lambda a, w: SkewedProduct.apply(a, w, 3.0) + w,
    "zero_dim": lambda a, gain: SkewedProduct.apply(a, gain, 3.0),
    "alone": lambda a, w: a * Spike.apply(w),
}


@pytest.mark.parametrize("backend", COMPILED)
@in_groups(STOPS)
def test_stopped_gradient_stays_stopped(rows, backend):
    assert_rows_match(rows, OPERANDS, backend)


@pytest.mark.parametrize("backend", COMPILED)
@in_groups(FUNCTIONS)
def test_custom_function_keeps_its_own_backward(rows, backend):
    assert_rows_match(rows, OPERANDS, backend)


@pytest.mark.parametrize("backend", COMPILED)
@in_groups(GIVEN_A_PARAMETER)
def test_custom_function_given_a_parameter_trains_it(rows, backend):
    assert_rows_match(rows, OPERANDS, backend)


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
@pytest.mark.parametrize("derive", [lambda w: w, torch.tanh])
def test_weight_that_reaches_autograd_unseen_still_trains(derive):
    unseen_apply = vars(torch._C._FunctionBase)["apply"].__get__(None, Spike)
    w, xs = torch.randn(7, requires_grad=True), up.Ragged.from_lengths(torch.randn(5, 7), [2, 3])
    given = derive(w)
    (expected,) = torch.autograd.grad((xs.values * Spike.apply(derive(w))).sum(), w)

    def step(x, h):
        return None, h + x * unseen_apply(given)

    with pytest.raises(up.CompileError, match=r"hands a weight to an autograd\.Function"):
        up.scan(step, xs, torch.zeros(2, 7), backend="native")
    _, final = up.scan(step, xs, torch.zeros(2, 7))
    torch.testing.assert_close(torch.autograd.grad(final.sum(), w)[0], expected)
