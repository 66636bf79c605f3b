import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ragged.alone import batches, build
from unpadded import Ragged


def test_reductions_without_dim_run_over_all_real_tokens():
    r = Ragged.from_list([[1.0, 2.0], [], [6.0]])
    found = [r.sum(), r.mean(), r.max(), r.amin(), torch.prod(r), r.var(), r.var(False)]
    assert [float(value) for value in found] == pytest.approx([9, 3, 6, 1, 12, 7, 14 / 3])
    assert r.sum(None, keepdim=True).shape == (1, 1)


def test_empty_sequence_gets_the_default():
    r = Ragged.from_list([[1.0, 3.0], []])
    assert r.amax(1, default=-5).tolist() == [3, -5]
    assert r.mean(1, default=0).tolist() == [2, 0]
    assert r.logsumexp(1, default=0)[1] == 0
    assert r.var(1, default=1).tolist() == pytest.approx([2, 1])


@pytest.mark.parametrize("name", ["amax", "amin", "max", "argmin"])
def test_extreme_of_an_empty_sequence_names_it(name):
    with pytest.raises(ValueError, match=rf"{name} on a Ragged: Sequence \[1\]\[0\] is empty"):
        getattr(Ragged.from_list([[[1]], [[], [2]]]), name)(2)


def test_outer_axis_combines_the_tokens_at_one_position():
    r = Ragged.from_list([[[1.0], [], [2.0, 30.0], [6.0, 10.0, 7.0]], [], [[]]])
    assert r.sum(1).tolist() == [[9, 40, 7], [], []]
    assert r.mean(1).tolist() == [[3, 20, 7], [], []]
    assert r.argmax(1).tolist() == [[3, 2, 3], [], []]
    assert r.cumsum(1).tolist() == [[[1], [], [3, 30], [9, 40, 7]], [], [[]]]


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "logsumexp", "softmax", "cumsum"])
def test_one_sequence_never_reaches_its_neighbour(name, poison):
    tokens = torch.tensor([poison, 1.0, 2.0, 3.0, 5.0], requires_grad=True)
    found = getattr(Ragged.from_lengths(tokens, [3, 2]), name)(1)[1]
    expected = getattr(tokens[3:], name)(0)
    torch.testing.assert_close(found, expected)
    ours, theirs = (torch.autograd.grad(y.square().sum(), tokens)[0] for y in (found, expected))
    torch.testing.assert_close(ours[3:], theirs[3:])


def test_empty_sequences_put_no_nan_in_the_backward_pass():
    r = Ragged.from_lengths(torch.randn(4, 2), [3, 0, 1]).requires_grad_()
    with torch.autograd.set_detect_anomaly(True):
        pooled = r.softmax(1).sum(1) + r.mean(1, default=0) + r.amax(1, default=0)
        (pooled + r.logsumexp(1, default=0)).sum().backward()
    assert r.grad.isfinite().all()


def test_long_sums_keep_their_precision():
    r = Ragged.from_lengths(torch.full((100_002,), 1.1), [100_000, 2])
    assert r.sum(1).tolist() == pytest.approx([110_000, 2.2], rel=1e-6)
    assert torch.equal(r.half().mean(1), torch.full((2,), 1.1).half())


def test_mean_of_integers_is_refused():
    with pytest.raises(TypeError, match=r"mean.*int64.*r\.float\(\)"):
        Ragged.from_list([[1, 2]]).mean(1)


def test_second_derivatives():
    def code(tokens):
        r = Ragged.from_lengths(tokens, [1, 0, 6, 1, 2])
        return (r.softmax(1) * r.cumsum(1)).sum(1) + r.log_softmax(1).mean(1, default=0)

    assert torch.autograd.gradgradcheck(code, torch.randn(10, dtype=torch.float64).requires_grad_())


def test_works_under_torch_func():
    r = build(next(batches()))

    def loss(tokens):
        x = r.with_flat_values(tokens)
        return (x.softmax(1) * x.flip(1))[:, 1:].sum(1).square().sum()

    many = torch.randn(2, *r.values.shape)
    expected = torch.stack([torch.autograd.functional.jacobian(loss, one) for one in many])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(many), expected)


class Watch(TorchFunctionMode):
    calls = largest = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def test_work_follows_the_tokens_and_not_the_sequences():
    def watch(copies):
        lengths = [5000] + [0, 1, 2] * copies
        r = Ragged.from_lengths(torch.zeros(sum(lengths)), lengths)
        with Watch() as seen:
            r.softmax(1).cumsum(1).flip(1)[:, 1:].mean(1)
        assert seen.largest <= 2 * sum(lengths)
        return seen.calls

    assert watch(10) == watch(1000)


@pytest.mark.parametrize("neighbour", [2, 3, 4])
@pytest.mark.parametrize(
    ("reduce", "value"),
    [
        (torch.amax, -math.inf),
        (torch.amin, math.inf),
        (lambda x, dim: x.amax((dim, -1)), -math.inf),
        (lambda x, dim: torch.linalg.vector_norm(x, -math.inf, dim), math.inf),
    ],
)
def test_gradient_of_an_infinite_extreme_ignores_the_neighbours(reduce, value, neighbour):
    x = torch.cat([torch.full((2, 3), value), torch.randn(neighbour, 3)]).requires_grad_()
    ours = reduce(Ragged.from_lengths(x, [2, neighbour]), 1)
    alone = torch.cat([reduce(sequence[None], 1) for sequence in x.split([2, neighbour])])
    torch.testing.assert_close(ours, alone)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, alone)))
