"""A step is recorded again when what it computes has changed, and only then."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import unpadded as up
from reference import COMPILED, LENGTHS, assert_matches_reference, one_at_a_time, ragged, randn

pytestmark = pytest.mark.parametrize("backend", COMPILED)

GAIN = 1.0


class Cell(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.ih, self.hh = (nn.Linear(3, 3, dtype=torch.float64) for _ in range(2))
        self.register_buffer("offset", torch.zeros(3, dtype=torch.float64))
        self.leak, self.residual, self.activation = 0.5, False, torch.tanh
        self.options = {"scales": [1.0]}

    def forward(self, x, h):
        new = self.activation(self.ih(x) + self.leak * self.hh(h) + self.shift + self.offset)
        new = new * GAIN * self.options["scales"][0]
        return (new if self.training else -new), (new + h if self.residual else new)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.t()


def check(step, backend, weights=None):
    """Compares with the loop, always on the same numbers, and returns the outputs."""
    torch.manual_seed(1)
    xs, init = ragged(3), randn(len(LENGTHS), 3)
    return assert_matches_reference(step, xs, init, backend=backend, weights=weights)[0].values


def counted(cell):
    """The cell as a step that notes its calls, and the list of those notes."""
    calls = []

    def step(x, h):
        calls.append(None)
        return cell(x, h)

    return step, calls


def assert_not_recorded(step, calls, cell, backend, lengths=LENGTHS):
    xs, init, before = ragged(3, lengths=lengths), randn(len(lengths), 3), len(calls)
    assert_matches_reference(
        step,
        xs,
        init,
        backend=backend,
        weights=dict(cell.named_parameters()),
        reference=lambda _, *inputs: one_at_a_time(cell, *inputs),
    )
    assert len(calls) == before > 0


def test_new_lengths_and_batch_sizes_are_not_recorded(backend):
    step, calls = counted(cell := Cell())
    up.scan(step, ragged(3), randn(len(LENGTHS), 3), backend=backend)
    for lengths in (LENGTHS, LENGTHS[::-1], [1], [3, 3, 3], [40, 0], [2] * 37):
        assert_not_recorded(step, calls, cell, backend, lengths)


UPDATES = {
    "data in place": lambda cell: cell.hh.weight.data.mul_(-2),
    "data replaced": lambda cell: setattr(cell.hh.weight, "data", -2 * cell.hh.weight.data.t()),
    "fused Adam": lambda cell: torch.optim.Adam(cell.parameters(), 0.1, fused=True).step(),
    "state dict": lambda cell: cell.load_state_dict(Cell().state_dict()),
    "buffer": lambda cell: cell.offset.add_(1),
}


@pytest.mark.parametrize("update", UPDATES)
def test_new_weight_values_are_used_and_not_recorded(update, backend):
    step, calls = counted(cell := Cell())
    up.scan(step, ragged(3), randn(len(LENGTHS), 3), backend=backend)[1].sum().backward()
    UPDATES[update](cell)
    assert_not_recorded(step, calls, cell, backend)


@pytest.mark.parametrize(
    "wrap", [lambda step: lambda x, h: step(x, h), partial], ids=["lambda", "partial"]
)
def test_wrapper_made_anew_for_each_call_is_not_recorded(wrap, backend):
    step, calls = counted(cell := Cell())
    up.scan(wrap(step), ragged(3), randn(len(LENGTHS), 3), backend=backend)
    assert_not_recorded(wrap(step), calls, cell, backend)


CHANGES = {
    "number": lambda cell, _: setattr(cell, "leak", 0.9),
    "flag": lambda cell, _: setattr(cell, "residual", True),
    "function": lambda cell, _: setattr(cell, "activation", torch.sin),
    "container": lambda cell, _: cell.options["scales"].insert(0, 0.5),
    "class attribute": lambda _, patch: patch.setattr(Cell, "shift", 0.25),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 0.75),
    "eval": lambda cell, _: cell.eval(),
    "replaced weight": lambda cell, _: setattr(cell.hh, "weight", nn.Parameter(randn(3, 3))),
    "removed bias": lambda cell, _: setattr(cell.hh, "bias", None),
    "replaced buffer": lambda cell, _: setattr(cell, "offset", cell.offset + 1),
    "replaced module": lambda cell, _: setattr(cell, "hh", nn.Identity()),
    "tied weight": lambda cell, _: setattr(cell.hh, "weight", cell.ih.weight),
    "parametrized weight": lambda cell, _: parametrize.register_parametrization(
        cell.hh, "weight", Symmetric()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_between_calls_is_seen(change, backend, monkeypatch):
    cell = Cell()
    before = check(cell, backend)
    CHANGES[change](cell, monkeypatch)
    assert not torch.allclose(check(cell, backend), before)


HOOKS = {
    "forward": lambda cell: cell.hh.register_forward_hook(lambda _, __, y: 2 * y),
    "pre": lambda cell: cell.hh.register_forward_pre_hook(lambda _, args: -args[0]),
    "on the step": lambda cell: cell.register_forward_hook(lambda _, __, out: (-out[0], out[1])),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_module_hook_is_seen_when_added_and_when_removed(hook, backend):
    cell = Cell()
    before = check(cell, backend)
    with HOOKS[hook](cell):
        assert not torch.allclose(check(cell, backend), before)
    assert torch.equal(check(cell, backend), before)


def test_number_in_a_closure_is_seen(backend):
    def step(x, h):
        return h, torch.tanh(scale * h + x)

    scale = 0.5
    before = check(step, backend)
    scale = 2.0
    assert not torch.allclose(check(step, backend), before)


def test_weights_untied_after_the_first_call_get_their_own_gradients(backend):
    cell = Cell()
    cell.hh.weight = cell.ih.weight
    before = check(cell, backend)
    cell.hh.weight = nn.Parameter(cell.ih.weight.detach().clone())
    torch.testing.assert_close(check(cell, backend), before)


def test_frozen_weight_gets_a_gradient_once_it_is_thawed(backend):
    cell = Cell()
    cell.hh.requires_grad_(False)
    check(cell, backend).sum().backward()
    assert cell.hh.weight.grad is None
    cell.hh.requires_grad_(True)
    check(cell, backend).sum().backward()
    assert cell.hh.weight.grad.any()


def test_weight_derived_before_each_call_counts_once(backend):
    w = randn(3, 3)
    for mask in (torch.rand(3, 3) < 0.5, torch.eye(3)):
        dropped = w * mask

        def step(x, h, dropped=dropped):
            return h, torch.tanh(h @ dropped + x @ w)

        check(step, backend, weights={"w": w, "dropped": dropped})


def test_two_cells_of_one_class_keep_their_own_weights(backend):
    first, second = Cell(), Cell()
    assert not torch.allclose(check(first, backend), check(second, backend))


def test_call_without_gradients_does_not_spoil_the_next(backend):
    cell = Cell()
    with torch.no_grad():
        assert not check(cell, backend).requires_grad
    assert check(cell, backend).requires_grad


def test_new_width_or_dtype_is_seen(backend):
    def step(x, h):
        return h, torch.tanh(h / h.shape[1] + x)

    for width, dtype in [(3, torch.float64), (5, torch.float64), (5, torch.float32)]:
        xs, init = ragged(width, dtype=dtype), randn(len(LENGTHS), width, dtype=dtype)
        assert_matches_reference(step, xs, init, backend=backend)
