"""A warm call gives what a first call would, whatever came before it."""

import itertools
import sys

import numpy as np
import pytest
import torch
from torch import nn

import unpadded as up
from reference import named_tensors
from unpadded.steps import cache, compiled

LENGTHS = [2, 0, 3]


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.weight = 0.5, nn.Parameter(torch.randn(()))

    def forward(self, x, state):
        h = state if isinstance(state, torch.Tensor) else state[0]
        h = (h * self.weight + x * self.gain + torch.ones(())).tanh().to(h.dtype)
        return {"y": h}, h if isinstance(state, torch.Tensor) else type(state)([h])


def tokens(*shape, **options):
    return up.Ragged.from_lengths(torch.randn(5, *shape, **options), LENGTHS)


CHANGES = {
    "nothing": dict,
    "lengths": lambda: {"xs": up.Ragged.from_lengths(torch.randn(9, 4), [1, 7, 1])},
    "no tokens": lambda: {"xs": up.Ragged.from_lengths(torch.randn(0, 4), [0, 0, 0])},
    "levels": lambda: {"xs": up.Ragged.from_lengths(tokens(4), [1, 2])},
    "reverse": lambda: {"reverse": True},
    "token shape": lambda: {"xs": tokens(1)},
    "token dtype": lambda: {"xs": tokens(4, dtype=torch.float64)},
    "token gradient": lambda: {"xs": tokens(4, requires_grad=True)},
    "widths": lambda: {"xs": tokens(1), "init": torch.randn(3, 2)},
    "state dtype": lambda: {"init": torch.randn(3, 4, dtype=torch.float64)},
    "state gradient": lambda: {"init": torch.randn(3, 4, requires_grad=True)},
    "tuple": lambda: {"init": (torch.randn(3, 4),)},
    "list": lambda: {"init": [torch.randn(3, 4)]},
    "cell": lambda: {"step": Cell()},
}


@pytest.fixture
def warm():
    """The arguments of a call that has been made before."""
    arguments = {"step": Cell(), "xs": tokens(4), "init": torch.randn(3, 4)}
    up.scan(**arguments)
    return arguments


def outcome(arguments, backend):
    results = up.scan(**arguments, backend=backend)
    found = named_tensors(results, "result")
    given = named_tensors([arguments["xs"], arguments["init"]], "input").values()
    sources = [t for t in (*given, arguments["step"].weight) if t.requires_grad]
    loss = sum(t.sum() for t in found.values())
    gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
    return found, gradients, [type(results[1]) is kind for kind in (tuple, list)]


@pytest.mark.parametrize("change", CHANGES)
def test_another_call_after_a_warm_one_matches_eager(warm, change):
    arguments = warm | CHANGES[change]()
    for _ in range(2):
        torch.testing.assert_close(outcome(arguments, "auto"), outcome(arguments, "eager"))


def test_a_changed_float_is_seen(warm):
    for warm["step"].gain in (0.25, -0.5, 0.5):
        torch.testing.assert_close(outcome(warm, "auto"), outcome(warm, "eager"))


def test_a_call_without_gradients_leaves_them_to_the_next(monkeypatch):
    monkeypatch.setattr(cache, "_entries", {})
    arguments = {"step": Cell(), "xs": tokens(4), "init": torch.randn(3, 4)}
    with torch.no_grad():
        up.scan(**arguments)
    torch.testing.assert_close(outcome(arguments, "auto"), outcome(arguments, "eager"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init": torch.zeros(2, 4)}, "init has 2 rows"),
        ({"init": torch.zeros(3, 4, device="meta")}, "init is on meta"),
        ({"level": -1.0}, "level is -1.0"),
        ({"step": None}, "step must be callable"),
    ],
)
def test_a_bad_call_after_a_warm_one_is_refused(warm, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        up.scan(**warm | change)


def test_the_environment_is_read_at_every_call(warm, monkeypatch):
    monkeypatch.setenv("UNPADDED_BACKEND", "eager")
    monkeypatch.delattr(compiled, "look_up")
    assert up.scan(**warm)[1].shape == (3, 4)


class Settings:
    """Finds its attributes by code of its own, as a configuration library's objects do."""

    def __init__(self, **items):
        vars(self)["items"] = items

    def __getattr__(self, name):
        try:
            return vars(self)["items"][name]
        except KeyError:
            raise AttributeError(name) from None


class Neighbour(Cell):
    def __init__(self, size):
        super(Neighbour, self).__init__()  # noqa: UP008
        self.vocabulary, self.array = dict.fromkeys(map(str, range(size))), np.zeros(size)
        self.settings = Settings(gain=2.0, **self.vocabulary)

    def forward(self, x, state):
        return super().forward(x, state)


class Reader(Neighbour):
    def forward(self, x, state):
        return super().forward(x * self.settings.gain * ("7" in self.vocabulary), state)


def python_calls(step):
    """The code of each Python function that a warm call runs."""
    xs, init, calls = tokens(4), torch.randn(3, 4), []
    for _ in range(2):
        up.scan(step, xs, init)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        up.scan(step, xs, init)
    finally:
        sys.setprofile(None)
    return calls


def test_what_lies_unused_beside_a_step_costs_nothing(monkeypatch):
    monkeypatch.setattr(cache, "_entries", {})
    assert len(python_calls(Neighbour(50_000))) == len(python_calls(Cell()))


def test_what_only_other_methods_use_costs_nothing(monkeypatch):
    class Model(Reader):
        def step(self, x, state):
            return Cell.forward(self, x.exp().log(), state)

        def log(self):
            return next(self.batches), self.vocabulary

    monkeypatch.setattr(cache, "_entries", {})
    model = Model(50_000)
    model.batches = itertools.count()
    assert Model.step.__code__ not in python_calls(model.step)


def test_what_is_too_large_to_guard_costs_one_run_whatever_its_size():
    small, large = python_calls(Reader(1000)), python_calls(Reader(50_000))
    assert large.count(Reader.forward.__code__) == 1
    assert len(large) < 1.1 * len(small)
