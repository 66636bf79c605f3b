"""A changing float becomes an input, other causes are named, and the caches let go."""

import collections
import dataclasses
import functools
import gc
import itertools
import math
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import unpadded as up
from reference import assert_close, assert_matches_reference, one_at_a_time, ragged, randn
from unpadded.steps import cache, search

LENGTHS = [2, 0, 3]
RATE = 0.5
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: float


def inputs():
    return ragged(3, lengths=LENGTHS), randn(3, 3)


def scaled(x, h, rate):
    return h * rate, torch.tanh(h * rate + x)


class Annealed(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x, h):
        return scaled(x, h, self.rate)


class Shared:
    def __call__(self, x, h):
        return scaled(x, h, self.rate)


def in_a_class(rate):
    Shared.rate = rate
    return Shared()


def in_a_global(rate):
    globals()["RATE"] = rate
    return lambda x, h: scaled(x, h, RATE)


def in_a_shared_tuple(rate):
    first = second = (rate,)
    return lambda x, h: scaled(x + first[0], h, second[0])


def held_by(holder, read):
    return lambda x, h: scaled(x, h, read(holder))


PLACES = {
    "attribute": Annealed,
    "class": in_a_class,
    "global": in_a_global,
    "closure": lambda rate: lambda x, h: scaled(x, h, rate),
    "default": lambda rate: lambda x, h, rate=rate: scaled(x, h, rate),
    "keyword of a partial": lambda rate: functools.partial(scaled, rate=rate),
    "argument of a partial": lambda rate: functools.partial(lambda r, *xh: scaled(*xh, r), rate),
    "nested": lambda rate: held_by({"a": [(1, rate)]}, lambda c: c["a"][0][1]),
    "deque": lambda rate: held_by(collections.deque([rate]), lambda c: c[0]),
    "two in a namedtuple": lambda rate: held_by(Pair(rate, 2 * rate), lambda c: c[0] * c.second),
    "shared tuple": in_a_shared_tuple,
    "frozen dataclass": lambda rate: held_by(Frozen(rate), lambda c: c.rate),
    "namespace": lambda rate: held_by(types.SimpleNamespace(rate=rate), lambda c: 1 - c.rate),
    "numpy": lambda rate: Annealed(np.float64(rate)),
}


@pytest.mark.parametrize("place", PLACES)
def test_changing_float_is_compiled_twice_at_most(place, compiles):
    for rate in (0.9, 0.8, 0.7, 0.0, -0.5):
        assert_matches_reference(PLACES[place](rate), *inputs(), backend="native")
    assert len(compiles) <= 2


def test_changing_float_is_left_a_float_and_does_not_widen_the_step():
    cell = Annealed(0.0)
    for cell.rate in (0.9, 0.8, 0.7):
        xs, init = ragged(3, dtype=torch.float32, lengths=LENGTHS), torch.zeros(3, 3)
        assert_matches_reference(cell, xs, init, backend="native")
        assert type(cell.rate) is float


@pytest.mark.parametrize("checkpoint", [None, 2])
@pytest.mark.parametrize("backend", ["torch", "native"])
def test_changing_float_reaches_second_derivatives(backend, checkpoint):
    cell, (xs, init) = Annealed(0.0), inputs()

    def derivatives(scan):
        (first,) = torch.autograd.grad(scan(cell, xs, init)[1].sum(), init, create_graph=True)
        return {"first": first, "second": torch.autograd.grad(first.square().sum(), init)[0]}

    for cell.rate in (0.9, 0.8, 0.7):
        actual = derivatives(functools.partial(up.scan, backend=backend, checkpoint=checkpoint))
        assert_close(actual, derivatives(one_at_a_time))


@pytest.mark.parametrize("checkpoint", [None, 2])
def test_backward_uses_the_float_of_its_forward_pass(checkpoint):
    cell, (xs, init) = Annealed(0.0), inputs()
    for cell.rate in (0.9, 0.8, 0.7):
        expected = torch.autograd.grad(one_at_a_time(cell, xs, init)[1].sum(), init)
        loss = up.scan(cell, xs, init, checkpoint=checkpoint)[1].sum()
        cell.rate = 5.0
        torch.testing.assert_close(torch.autograd.grad(loss, init, retain_graph=True), expected)
        with pytest.raises(RuntimeError, match="has changed since the forward pass"):
            torch.autograd.grad(loss, init, create_graph=True)


def recompile_warnings(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", up.RecompileWarning)
        for number in range(1, 8):
            run(number)
    return [str(warning.message) for warning in caught]


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, options):
        ctx.options = options
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.options.rate, None


USES = {
    "math.exp": lambda h, o: h * math.exp(o.rate),
    "with its complement": lambda h, o: o.rate * h + (1 - o.rate) * h.sin() + 0.5,
    "numpy.float32": lambda h, o: h * np.float32(o.rate),
    "only in backward": Surrogate.apply,
    "alpha": lambda h, o: torch.add(h, h.sin(), alpha=o.rate),
    "in place": lambda h, o: h.clone().add_(h.sin(), alpha=o.rate).mul_(o.rate).clamp_(max=o.rate),
    "slope": lambda h, o: F.leaky_relu(h, o.rate) + F.elu(h, o.rate) + F.softplus(h, o.rate),
    "bounds": lambda h, o: h.clamp(-o.rate, 0.5) + F.hardtanh(h, -1, o.rate),
    "exponent": lambda h, o: (h * h + 1) ** o.rate + o.rate**h,
    "comparison": lambda h, o: torch.where(h > o.rate, h, o.rate).masked_fill(h < 0, o.rate),
    "fill": lambda h, o: h * torch.full_like(h, o.rate) + h.new_full((len(h), 1), o.rate),
    "tensor": lambda h, o: h * torch.tensor(o.rate) + h.new_tensor([o.rate, 1, -o.rate]),
    "array": lambda h, o: h * torch.from_numpy(np.arange(3) * o.rate),
    "linspace": lambda h, o: h * torch.linspace(0, o.rate, 3, dtype=h.dtype),
    "lerp": lambda h, o: torch.lerp(h, h.sin(), o.rate),
    "eps": lambda h, o: F.layer_norm(h, [3], eps=o.rate) + F.normalize(h, eps=o.rate),
    "from an integer": lambda h, o: h * (o.count / 100),
}


@pytest.mark.filterwarnings("ignore::unpadded.RecompileWarning")  # from one case to the next
@pytest.mark.parametrize("use", USES)
def test_float_becomes_an_input_whatever_is_done_with_it(use, compiles):
    options, apply = types.SimpleNamespace(), USES[use]
    for options.count, options.rate in enumerate((0.9, 0.5, 0.3, 0.75, 0.125), 1):
        step = functools.partial(lambda apply, o, x, h: (h, apply(h + x, o).tanh()), apply, options)
        assert_matches_reference(step, *inputs(), backend="native")
    assert len(compiles) == 2


def test_chance_of_dropout_becomes_an_input(compiles):
    dropout, xs = nn.Dropout(), torch.ones(50, 100, 4)
    for dropout.p in (0.1, 0.3, 0.5, 0.8):
        ys, _ = up.scan(lambda x, h: (dropout(x), h), xs, None, backend="native")
        assert (ys == 0).float().mean() == pytest.approx(dropout.p, abs=0.02)
        assert ys.max() == pytest.approx(1 / (1 - dropout.p))
    assert len(compiles) == 2


def caught(rate):
    try:
        return 1 / (rate - 1.5)
    except ZeroDivisionError:
        return 0.25


@pytest.mark.filterwarnings("ignore::unpadded.RecompileWarning")
@pytest.mark.parametrize(
    "read",
    [
        lambda rate: min(rate, 1.0) if isinstance(rate, float) else rate,
        lambda rate: 0.1 if rate in {1.5, 7.0} else rate,
        lambda rate: float(f"{rate:.1f}"),
        caught,
    ],
    ids=["isinstance", "hash", "text", "exception"],
)
def test_python_always_computes_with_the_real_float(read):
    cell = Annealed(0.0)
    for cell.rate in (0.5, 0.25, 0.75, 1.5, 0.5):
        assert_matches_reference(
            lambda x, h: scaled(x, h, read(cell.rate)), *inputs(), backend="native"
        )


def test_floats_that_were_equal_may_part():
    def step(x, h):
        return h, (first * h + second * x).tanh()

    for first, second in [(0.5, 0.5), (0.25, 0.25), (0.75, 0.125), (0.5, 0.5)]:  # noqa: B007
        assert_matches_reference(step, *inputs(), backend="native")


def test_float_that_cannot_be_an_input_is_compiled_for_and_named():
    config, weight = types.SimpleNamespace(), torch.diag(torch.arange(1, 4).double() / 4)

    def run(number):
        config.rate = number / 10
        assert_matches_reference(step, *inputs(), backend="torch")

    def step(x, h):
        return h, (x + h @ torch.linalg.pinv(weight, atol=config.rate)).tanh()

    (message,) = recompile_warnings(run)
    assert "config.rate keeps changing" in message


def test_value_that_changes_no_op_costs_no_compile(compiles):
    cell = Annealed(0)
    for cell.rate in range(5):
        up.scan(lambda x, h: scaled(x, h, 0.5 if cell.rate < 100 else 0.1), *inputs())
    assert len(compiles) == 1


def test_flag_that_mixes_rows_only_in_a_batch_is_seen():
    options = types.SimpleNamespace()

    def step(x, h):
        return h, x + (h.roll(1, 0) if options.rate > 0.5 and len(x) > 1 else h)

    options.rate = 0.25
    up.scan(step, *inputs(), backend="native")
    options.rate = 0.75
    with pytest.raises(up.CompileError):
        up.scan(step, *inputs(), backend="native")


def test_changing_integer_is_named_once():
    class Counted(Annealed):
        pass

    def run(number):
        cell.rate = number
        assert_matches_reference(cell, *inputs(), backend="torch")

    cell = Counted(0)
    (message,) = recompile_warnings(run)
    assert "step.rate keeps changing" in message


def test_captured_tensor_that_keeps_changing_its_shape_is_named():
    def run(number):
        table = randn(number, 3)
        up.scan(lambda x, h: (None, h + table.sum(0)), *inputs(), backend="torch")

    (message,) = recompile_warnings(run)
    assert "table keeps changing its shape" in message


def test_padded_static_input_is_named():
    def run(number):
        static = randn(3, number, 3)
        up.scan(lambda x, h, m: (None, h + m.sum(1)), *inputs(), static=static, backend="torch")

    (message,) = recompile_warnings(run)
    assert "static keeps changing its shape" in message and "Ragged" in message


def test_other_models_and_switching_back_and_forth_are_no_cause_for_a_warning():
    class Other(Annealed):
        pass

    cell = Annealed(1)
    assert not recompile_warnings(lambda n: up.scan(Other(n), *inputs(), backend="torch"))
    assert not recompile_warnings(lambda n: up.scan(cell.train(n % 2 == 0), *inputs()))


@pytest.mark.filterwarnings("ignore::unpadded.RecompileWarning")
def test_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "_entries", {})
    for module, limit in [(cache, "MAX_KEYS"), (cache, "MAX_ENTRIES"), (search, "MAX_VARIANTS")]:
        monkeypatch.setattr(module, limit, 2)
    for width, name, rate in itertools.product((1, 2, 3), "abc", range(5)):
        step = functools.partial(lambda _, rate, x, h: scaled(x, h, rate), name, rate)
        up.scan(step, torch.ones(1, 1, width), torch.ones(1, width), backend="torch")
    entries = [entry for group in cache._entries.values() for entry in group]
    assert [(len(e.variants), len(e.effects), len(e.answers)) for e in entries] == [(2, 2, 1)] * 4


class Cell(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.hh, self.branches = nn.Linear(3, 3, dtype=torch.float64), branches

    def forward(self, x, h):
        return h, self.hh(-h if self.branches and h.sum() > 0 else h) + x


@pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
@pytest.mark.parametrize("kind", ["plain", "parametrized", "hooked", "refused", "closure"])
def test_dead_model_is_freed(kind):
    def train():
        cell = Cell(branches=kind == "refused")
        if kind == "parametrized":
            parametrizations.weight_norm(cell.hh)
        if kind == "hooked":
            cell.hh.register_forward_hook(lambda _, __, y: y * cell.hh.bias)
        xs, init = inputs()
        step = (lambda x, h: cell(x, h)) if kind == "closure" else cell
        up.scan(step, xs, init)[1].sum().backward()
        return [weakref.ref(held) for held in (cell, *cell.parameters(), xs.values, init)]

    references = train()
    for _ in range(2):  # the collector cannot see through an autograd graph until it is freed
        gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
