"""Training with the operands of products in bfloat16."""

import pytest
import torch

import unpadded as up
from reference import COMPILED, ragged

LENGTHS = [*range(14), 60]  # an odd number of tokens, in more than one tile


def rounded(tensor):
    return tensor.bfloat16().float()


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(rounded(x), rounded(weight))
        return rounded(x) @ rounded(weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return rounded(grad) @ weight.T, x.T @ rounded(grad)


def train(product, run, inputs, hidden):
    """On few enough digits that no sum is inexact, so that no rounding can go another way."""
    torch.manual_seed(0)
    w, u = ((torch.randn(n, hidden) * 3).round().requires_grad_() for n in (inputs, hidden))
    xs = (ragged(inputs, lengths=LENGTHS, dtype=torch.float32) * 200).round().detach()
    xs, init = xs.requires_grad_(), torch.zeros(len(LENGTHS), hidden)

    def step(x, h):
        y = product(x, w) + product(h, u)
        return y, y.detach() % 7

    ys, _ = run(step, xs, init)
    seeds = torch.randint(-300, 300, ys.values.shape) / 1.0
    return ys.values, torch.autograd.grad(ys.values, [xs.values, w, u], seeds)


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize(("inputs", "hidden"), [(32, 16), (19, 37)])
def test_operands_are_rounded_and_sums_are_not(inputs, hidden, backend):
    def compiled(step, xs, init):
        step = up.compile(step, xs.values[:1], init[:1], backend=backend, precision="bfloat16")
        return up.scan(step, xs, init)

    def eagerly(*arguments):
        return up.scan(*arguments, backend="eager")

    found = train(torch.matmul, compiled, inputs, hidden)
    wanted = train(RoundedProduct.apply, eagerly, inputs, hidden)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert not torch.equal(found[0], train(torch.matmul, eagerly, inputs, hidden)[0])


def test_it_is_checked_decoded_and_frozen_like_any_compiled_step():
    cell, table = torch.nn.GRUCell(16, 16), torch.randn(16, 16)

    def step(token, h):
        h = cell(table[token], h)
        return h.log_softmax(1), h

    tokens, init = torch.randint(16, (3, 9)), torch.zeros(3, 16)
    exact, narrow = (
        up.compile(step, tokens[:, 0], init, precision=p) for p in ("float32", "bfloat16")
    )
    up.check(narrow, tokens, init)
    with pytest.raises(AssertionError):
        up.check(narrow, tokens, init, tolerance=1e-5)
    up.check(narrow.freeze(), tokens, init, against=exact)
    written = up.generate(narrow, tokens[:, 0], init, max_length=5, eos=0)
    assert (
        written.tolist()
        == up.generate(narrow, tokens[:, 0], init, max_length=5, eos=0, backend="torch").tolist()
    )
