"""What a step may and may not do with the tensors that it captures."""

import pytest
import torch

import unpadded as up
from reference import COMPILED, LENGTHS, assert_matches_reference, ragged, randn

BATCH = len(LENGTHS)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bound):
        ctx.bound = bound
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-ctx.bound, ctx.bound), None


@pytest.mark.parametrize("backend", COMPILED)
def test_equal_gradients_accumulate_apart(backend):
    def gradients(backend):
        torch.manual_seed(0)
        first, second, xs = randn(4), randn(4), ragged(4)
        init, statics = randn(BATCH, 4), (randn(BATCH, 4), randn(BATCH, 4))

        def step(x, h, static):
            return None, (x + h + first + second + static[0] + static[1]).tanh()

        for _ in range(2):
            up.scan(step, xs, init, static=statics, backend=backend)[1].sum().backward()
        return [leaf.grad for leaf in (first, second, *statics)]

    torch.testing.assert_close(gradients(backend), gradients("eager"))


def test_clipping_a_weights_gradient_is_refused_even_if_the_sample_is_not_clipped():
    w = randn(4, 4)

    def step(x, h):
        return None, x + h @ Clipped.apply(w, 1000)

    with pytest.raises(up.CompileError, match="alters a weight's gradient"):
        up.scan(step, ragged(4), randn(BATCH, 4), backend="torch")


def test_clipping_each_rows_gradient_compiles():
    w = randn(4, 4)

    def step(x, h):
        return None, Clipped.apply(x + h @ (w + w.sign() * w), 0.3).tanh()

    assert_matches_reference(step, ragged(4), randn(BATCH, 4), backend="native", weights=[w])


def test_assigning_to_a_weights_data_is_refused():
    w = randn(4)

    def step(x, h):
        w.data = w.data.clamp(-0.5, 0.5)
        return None, x + w * h

    with pytest.raises(up.CompileError, match="writes to a tensor that outlives the step"):
        up.scan(step, ragged(4), randn(BATCH, 4), backend="torch")


@pytest.mark.parametrize("backend", COMPILED)
def test_matrix_function_of_a_weight_is_used_on_a_memory_and_off_it(backend):
    w = randn(4, 4)

    def step(x, h, memory):
        rotation = torch.matrix_exp(w - w.T)
        return None, (x + h @ rotation + ((memory + h[:, None]) @ rotation).tanh().mean(1)).tanh()

    memory = ragged(4, lengths=range(1, BATCH + 1))
    assert_matches_reference(
        step, ragged(4), randn(BATCH, 4), static=memory, backend=backend, weights=[w]
    )


@pytest.mark.parametrize(
    "construct",
    [
        lambda h, rows: torch.tensor(rows),
        lambda h, rows: torch.as_tensor(rows),
        torch.Tensor.new_tensor,
    ],
)
def test_tensor_built_from_a_list_of_weights_follows_them(construct):
    angle = torch.tensor(0.3, dtype=torch.float64)

    def step(x, h):
        rows = [[angle.cos(), -angle.sin()], [angle.sin(), 0.5]]
        return None, x + h @ construct(h, rows)

    for _ in range(2):
        assert_matches_reference(step, ragged(2), randn(BATCH, 2), backend="torch")
        angle += 1


def test_list_that_would_freeze_a_tensors_value_is_refused():
    at = torch.tensor(1)
    with pytest.raises(up.CompileError, match="indexes with a list of tensors"):
        up.scan(lambda x, h: (h[:, [at, at]], x), ragged(2), randn(BATCH, 2), backend="torch")


def test_weight_that_a_constructor_reads_as_a_number_is_followed():
    at = torch.tensor(1)

    def step(x, h):
        return h * torch.Tensor([at, at]), x

    for _ in range(4):
        assert_matches_reference(step, ragged(2), randn(BATCH, 2), backend="torch")
        at += 1


def test_out_argument_may_be_resized():
    def step(x, h):
        doubled = h.new_empty(0)
        torch.add(h.detach(), h.detach(), out=doubled)
        return doubled, (x + h).tanh()

    assert_matches_reference(step, ragged(4), randn(BATCH, 4), backend="torch")


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize("rows", [3, 5000])
def test_gradients_keep_their_precision_over_a_million_tokens(rows, backend):
    table, bias, w = (randn(*shape, dtype=torch.float32) for shape in [(rows, 4), (4,), (4, 4)])
    ids, init = torch.randint(3, (10**4, 100)), torch.ones(10**4, 4)
    ys, _ = up.scan(lambda i, h: (table[i] + bias + h @ w, h), ids, init, backend=backend)
    found = torch.autograd.grad(ys.mean(), [table, bias, w])
    counts = ids.flatten().bincount(minlength=rows)[:, None]
    for gradient, share in zip(found, [counts / 10**6, 1, 1], strict=True):
        torch.testing.assert_close(
            4 * gradient, share * torch.ones_like(gradient), rtol=1e-4, atol=0
        )
