"""A step that checks its values compiles, and still raises its own error."""

import math

import pytest
import torch
from torch import distributions

import unpadded as up
from reference import assert_matches_reference, ragged, randn


@pytest.fixture(autouse=True)
def validation():
    distributions.Distribution.set_default_validate_args(True)  # which torch.compile switches off


def has_nan(h):
    return bool(h.isnan().any())


def asserts(h):
    assert h.isfinite().all() and h.abs().max() < 100, "diverged"


def raises(h):
    if h.isnan().any() or h.isinf().any():
        rows = h.isnan().any(1).nonzero().tolist()
        raise ValueError(f"diverged in {rows}")


def asks_a_helper(h):
    if has_nan(h):
        raise ValueError("diverged")


def reads_a_number(h):
    largest = h.abs().max().item()
    if not largest < 100:
        raise ValueError("diverged")


def keeps_the_answer(h):
    is_fine = torch.allclose(h, h) and torch.equal(h, h)
    assert is_fine, "diverged"


def asks_of_each(h):
    assert all(part.isfinite().all() for part in h.unbind(1)), "diverged"


def asks_torch(h):
    torch._assert(h.isfinite().all(), "diverged")


CHECKS = (
    asserts,
    raises,
    asks_a_helper,
    reads_a_number,
    keeps_the_answer,
    asks_of_each,
    asks_torch,
)


def checking(check):
    def step(x, h):
        check(h + x)
        return h, (h + x).tanh()

    return step


def going_bad():
    xs = torch.ones(2, 9, 3)
    xs[1, 7, 0] = math.nan
    return xs


@pytest.mark.filterwarnings("ignore::unpadded.RecompileWarning")
@pytest.mark.parametrize("check", CHECKS)
def test_check_compiles_and_fires_at_a_later_step(check):
    step = checking(check)
    with torch.no_grad():
        assert_matches_reference(step, torch.randn(2, 4, 3), torch.zeros(2, 3), backend="native")
        with pytest.raises((AssertionError, ValueError), match="diverged"):
            up.scan(step, going_bad(), torch.zeros(2, 3), backend="native")


def test_check_that_fails_at_the_first_call_fires():
    with pytest.raises(ValueError, match=r"diverged in \[\[0\], \[1\]\]"):
        up.scan(checking(raises), torch.full((2, 2, 2), math.nan), torch.zeros(2, 2))


def test_check_of_a_weight_follows_the_weight():
    weight = torch.ones(())

    def step(x, h):
        assert weight > 0, "negative"
        return None, h + weight * x

    assert up.scan(step, torch.ones(1, 3), torch.zeros(1), backend="native")[1] == 3
    weight.neg_()
    with pytest.raises(AssertionError, match="negative"):
        up.scan(step, torch.ones(1, 3), torch.zeros(1), backend="native")


def test_python_may_read_a_weight_and_follows_it():
    mode, gain = torch.tensor(0), torch.tensor(2.0)

    def step(x, h):
        return None, h + gain.item() * (x if mode == 0 else -x)

    xs, init = torch.ones(1, 3), torch.zeros(1)
    steps = step, up.compile(step, xs[:, 0], init)
    for mode[()], gain[()], total in ((0, 2, 6), (1, 2, -6), (1, 3, -9), (0, 2, 6)):
        assert [up.scan(each, xs, init, backend="native")[1] for each in steps] == [total] * 2


def test_own_error_comes_before_the_index_error_that_it_guards_against():
    table = torch.randn(4)

    def step(x, h):
        if (x >= 4).any():
            raise IndexError("no such word")
        return table[x], h

    with pytest.raises(IndexError, match="no such word"):
        up.scan(step, torch.tensor([[0, 1, 9]]), None, backend="native")


def test_step_that_catches_its_check_gets_the_eager_answer():
    def step(x, h):
        try:
            assert (x > 0).all()
        except AssertionError:
            return None, h - 1
        return None, h + x

    with pytest.warns(up.FallbackWarning, match="goes on"):
        assert up.scan(step, torch.tensor([[2.0, -5, 3]]), torch.zeros(1))[1] == 4


def test_branch_that_raises_only_sometimes_is_no_check():
    def step(x, h):
        if (x > 0).all():
            if len(x) > 5000:
                raise ValueError
            h = -h
        return None, h + x

    assert up.explain(step, torch.ones(1, 2), torch.zeros(1)).backend == "eager"


def test_frozen_and_loaded_steps_name_the_line(tmp_path):
    frozen = up.compile(checking(raises), torch.ones(1, 3), torch.zeros(1, 3)).freeze()
    frozen.save(tmp_path / "a.step")
    for step in (frozen, up.load(tmp_path / "a.step")):
        with pytest.raises(
            ValueError, match=f"test_checks.py:{raises.__code__.co_firstlineno + 1}"
        ):
            up.scan(step, going_bad(), torch.zeros(2, 3))


def test_distribution_is_validated():
    def step(x, h):
        return distributions.Normal(h, x).log_prob(h + 1), h.tanh()

    xs = ragged(2, lengths=[3, 1]).abs()
    assert_matches_reference(step, xs, randn(2, 2), backend="native")
    with pytest.raises(ValueError, match="Expected parameter scale"):
        up.scan(step, xs - xs.values[2].max(), randn(2, 2), backend="native")


@pytest.mark.slow
@pytest.mark.parametrize(
    "log_prob",
    [
        lambda x: distributions.MultivariateNormal(x, x.exp().diag_embed() + 0.1).log_prob(x.cos()),
        lambda x: distributions.MultivariateNormal(x, scale_tril=x.exp().diag_embed()).entropy(),
        lambda x: distributions.Categorical(logits=x).log_prob(x.argmin(1)),
        lambda x: distributions.Bernoulli(logits=x).log_prob((x > 1).double()),
        lambda x: distributions.Beta(x.exp(), 2.0).log_prob(x.sigmoid()),
        lambda x: distributions.Dirichlet(x.exp()).entropy(),
        lambda x: distributions.StudentT(x.exp(), x).log_prob(x.sin()),
        lambda x: distributions.Poisson(x.exp()).log_prob(x.detach().abs().round()),
        lambda x: distributions.kl_divergence(
            distributions.OneHotCategorical(logits=x), distributions.OneHotCategorical(logits=-x)
        ),
        lambda x: distributions.MixtureSameFamily(
            distributions.Categorical(logits=x), distributions.Normal(x, x.exp())
        ).log_prob(x[:, 0]),
        lambda x: distributions.TransformedDistribution(
            distributions.Normal(x, 1), distributions.TanhTransform()
        ).log_prob(x.sin() / 2),
    ],
)
@pytest.mark.filterwarnings("ignore::unpadded.RecompileWarning")
def test_other_distributions(log_prob):
    def step(x, h):
        return log_prob(x + h), x.tanh()

    assert_matches_reference(step, ragged(3, lengths=[3, 1]), randn(2, 3), backend="native")


def test_samples_have_their_distributions():
    weights = torch.tensor([1.0, 0, 2, 7])

    def step(x, h):
        one_hot = distributions.OneHotCategorical(probs=x).sample()
        return (one_hot, x.multinomial(3, replacement=True), x.multinomial(2)), h

    (one_hot, again, apart), _ = up.scan(step, weights.expand(50, 400, 4), None, backend="native")
    p = weights / 10
    assert torch.allclose(one_hot.mean((0, 1)), p, atol=0.015)
    pairs = (4 * again[..., 0] + again[..., 2]).flatten().bincount(minlength=16).view(4, 4) / 20000
    assert torch.allclose(pairs, p[:, None] * p, atol=0.015)
    pairs = (4 * apart[..., 0] + apart[..., 1]).flatten().bincount(minlength=16).view(4, 4) / 20000
    assert torch.allclose(pairs, ((p / (1 - p))[:, None] * p).fill_diagonal_(0), atol=0.015)
    assert not one_hot[..., 1].any()


@pytest.mark.parametrize("bad", [[0.0, 0.0], [-1.0, 2.0], [math.nan, 1.0]])
def test_multinomial_refuses_what_torch_does(bad):
    xs = torch.tensor([[[1.0, 1.0], bad]])
    with pytest.raises(RuntimeError, match="probabilit"):
        up.scan(lambda x, h: (x.multinomial(1), h), xs, None, backend="torch")
