"""What a step stores is either harmless, or is said to be wrong."""

import collections
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import unpadded as up
from reference import ragged, randn


class Stateful(nn.Module):
    """A cell that runs `code` at every step."""

    def __init__(self, code):
        super().__init__()
        self.hh = nn.Linear(3, 3, dtype=torch.float64)
        self.t, self.time, self.penalty, self.counts = 0, 0.0, 0, {"calls": 0}
        self.log, self.calls, self.window = [], [0], collections.deque(maxlen=9)
        scope = {"torch": torch}
        exec(f"def code(self, x, h):\n    {code}\n    return h", scope)
        self.code = scope["code"]

    def forward(self, x, h):
        h = self.code(self, x, self.hh(h).tanh() + x)
        return h, h


READS = [
    "self.t += 1; h = h.detach() if self.t % 20 == 0 else h",
    "self.t = self.t + 1; h = h if self.t <= 30 else h / 2",
    "self.t -= 1; h = h * min(self.t + 40, 20) / 20",
    "self.time += 0.5; h = h * (self.time < 15)",
    "self.counts['calls'] += 1; h = -h if self.counts['calls'] == 25 else h",
    "self.log.append(h); h = h + self.log[-8] if len(self.log) > 8 else h",
    "self.window.append(h); h = h + self.window[0] if len(self.window) == 9 else h",
    "self.penalty = self.penalty + h.square().sum()",
]
ONLY_WRITES = [
    "self.t += 1; self.counts['calls'] += 1; self.time += 0.5; f'{self.t}'",
    "self.log.append(h.detach()); self.last = h",
    "self.calls[0] += 1; self.log.append(1)",
    "self.t = self.t or 3; h = h * (self.t > 2)",
]


def outcome(code, backend):
    torch.manual_seed(0)
    # A class of its own, so that no other test has had its one warning.
    cell, xs = type("Cell", (Stateful,), {})(code), ragged(3, lengths=[40, 40])
    ys, _ = up.scan(cell, xs, randn(2, 3), backend=backend)
    loss = ys.sum() + cell.penalty
    return loss, *torch.autograd.grad(loss, [xs.values, *cell.parameters()]), cell.t


@pytest.mark.parametrize("code", READS)
def test_a_step_that_reads_what_it_stored_runs_eagerly(code):
    with pytest.warns(up.FallbackWarning, match="from one call to the next"):
        found = outcome(code, "auto")
    torch.testing.assert_close(found, outcome(code, "eager"))


@pytest.mark.parametrize("code", ONLY_WRITES)
def test_a_step_that_only_stores_is_compiled(code):
    (*found, count), (*expected, _) = outcome(code, "native"), outcome(code, "eager")
    torch.testing.assert_close(found, expected)
    assert type(count) is int


def test_the_counter_is_named():
    with pytest.raises(up.CompileError, match=r"reads step\.t, which it changes"):
        outcome(READS[0], "native")


def test_a_loss_cannot_use_what_a_compiled_step_stored():
    cell = Stateful("self.log.append(h.square().sum())")
    up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3))
    for stored in cell.log:
        with pytest.raises(RuntimeError, match="on made-up rows"):
            stored.backward()


def test_a_float_that_becomes_an_input_makes_torch_say_nothing():
    cell = Stateful("h = h * torch.tensor(self.time)")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for cell.time in (0.5, 0.25):
            up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3), backend="native")


def test_a_backward_pass_that_runs_python_is_given_stand_ins_too():
    def inner(x, h):
        return up.scan(lambda a, s: (None, (s + a).tanh()), x[:, :, None].expand(-1, 3, 3), h)[1]

    def step(x, h):
        return None, checkpoint(inner, x, h, use_reentrant=False)

    assert up.explain(step, ragged(3, lengths=[4, 2]), randn(2, 3)).backend == "native"
