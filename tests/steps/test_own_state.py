"""`Stateful`, and `Recurrent` on a cell that has no `init_state`."""

import copy
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import unpadded as up
from reference import ragged


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.is_ready = nn.Linear(3, 3), False
        self.leak = lambda: self.h / 2

    def forward(self, x):
        if not self.is_ready:
            self.h, self.is_ready = torch.zeros_like(x), True
        self.h = self.leak() + self.mix(x).tanh()
        return self.h


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = prune.l1_unstructured(nn.Linear(3, 3), "weight", 2)
        self.register_buffer("total", torch.ones(1, 3))

    def forward(self, x):
        self.total.add_(x)
        return self.mix(self.total.clone())


class Wraps(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.hidden = nn.LSTM(3, 3), None

    def forward(self, x):
        y, self.hidden = self.mix(x[None], self.hidden)
        return y[0]


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)
        self.helper = types.SimpleNamespace(memories={"v": -0.5, "rate": 0.9})

    def forward(self, x):
        memories = self.helper.memories
        memories["v"] = memories["rate"] * memories["v"] + self.mix(x)
        return memories["v"]


@pytest.mark.parametrize(
    "kind", [Lazy, InPlace, *(pytest.param(k, marks=pytest.mark.slow) for k in (Wraps, Remembers))]
)
def test_stateful_gives_what_a_fresh_module_does_on_each_sequence(kind):
    def fresh():
        torch.manual_seed(1)
        return kind()

    module, xs = fresh(), ragged(3, lengths=[4, 0, 2], dtype=torch.float32)
    cell = up.nn.Stateful(module, xs.values[:1])
    ys, _ = up.scan(cell, xs, cell.init_state(3), backend="native")
    ys.values.square().sum().backward()
    twins = [fresh() for _ in xs.unbind()]
    want = torch.cat([m(x[None]) for m, s in zip(twins, xs.unbind(), strict=True) for x in s])
    want.square().sum().backward()
    assert_close(ys.values, want)
    for own, first, last in zip(*(m.parameters() for m in (module, *twins[::2])), strict=True):
        assert_close(own.grad, first.grad + last.grad)
    assert_close(module(xs.values[:1]), want[:1])  # it is as it was


def test_stateful_goes_on_from_the_present_state():
    module, x = Wraps(), torch.randn(2, 3)
    module(x)
    cell = pickle.loads(pickle.dumps(up.nn.Stateful(module, x)))
    assert_close(cell(x, cell.init_state(2))[0], module(x))
    assert cell.init_state(2, torch.float64)["hidden[1]"].dtype is torch.float64
    with pytest.raises(ValueError, match="holds 2 different rows"):
        cell.init_state(5)


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch_size, self.total = 2, torch.zeros(2, 3)

    def forward(self, x):
        self.total = self.total + x.view(self.batch_size, 3)
        return self.total


@pytest.mark.slow
def test_stateful_gives_the_module_the_number_of_rows():
    cell, xs = up.nn.Stateful(Sized(), torch.ones(2, 3)), torch.randn(5, 4, 3)
    assert_close(up.scan(cell, xs, cell.init_state(5), backend="torch")[0], xs.cumsum(1))


class Grows(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        self.history.append(x)
        return x


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Tanh(), "keeps no state"),
        (Grows(), r"adds history\[1\]"),
        (nn.BatchNorm1d(3), "no row for each sequence"),
    ],
)
def test_stateful_refuses_what_is_no_state(module, message):
    with pytest.raises(ValueError, match=message):
        up.nn.Stateful(module, torch.randn(2, 3))


class Bare(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.inner = nn.LSTMCell(input_size, hidden_size)

    def forward(self, x, state):
        return self.inner(x, (state[0], state[1]))


class WithY(Bare):
    def forward(self, x, state):
        h, c = self.inner(x, (state[0], state[1]))
        return h, (h, c)


class Optional(Bare):
    def forward(self, x, state=None):
        return self.inner(x, state)


@pytest.mark.parametrize("kind", [Bare, WithY, Optional])
def test_recurrent_tells_the_state_of_a_cell(kind):
    def layer(cell_type):
        torch.manual_seed(1)
        return up.nn.Recurrent(cell_type, 4, 4, 2)

    x, ours = torch.randn(5, 2, 4), copy.deepcopy(layer(kind))
    assert type(ours.cells[0]) is kind
    with torch.no_grad():
        assert_close(ours(x), layer(nn.LSTMCell)(x))


class Narrow(nn.Module):
    def __init__(self, input_size, hidden_size, start=0.0):
        super().__init__()
        self.start = start

    def forward(self, x, total):
        total = x + (self.start if total is None else total)
        return total[:, :2], total


def test_recurrent_takes_shapes_from_the_cells_own_first_state():
    layer, x = up.nn.Recurrent(Narrow, 3, 9), torch.randn(5, 2, 3)
    assert layer.output_size == 2
    assert_close(layer(x), (x.cumsum(0)[..., :2], x.sum(0, keepdim=True)))
    with pytest.raises(TypeError, match="Give it init_state"):
        up.nn.Recurrent(lambda *sizes: Narrow(*sizes, start=1.0), 3, 9)
