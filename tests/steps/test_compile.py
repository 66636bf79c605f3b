"""A `CompiledStep` is a step, with live weights and the Python values that it was made with."""

import copy
import functools
import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import unpadded as up
from benchmarks.cells import CELLS
from reference import (
    BACKENDS,
    assert_matches_reference,
    map_leaves,
    one_at_a_time,
    ragged,
    randn,
)
from unpadded.steps import pinned

GAIN = 1.0


class Settings:
    def __init__(self):
        vars(self)["items"] = {"shift": 0.0}

    def __getattr__(self, name):
        if name == "shift":
            return self.items[name]
        raise AttributeError(name)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.hh, self.dropout = nn.Linear(3, 3, dtype=torch.float64), nn.Dropout(0.5)
        self.leak, self.settings = 0.5, Settings()

    def forward(self, x, h):
        h = torch.tanh(self.leak * GAIN * self.hh(self.dropout(h)) + x + self.settings.shift)
        return h * x, h


@pytest.fixture
def cell():
    return Cell().eval()


def compiled_from(step, **options):
    return up.compile(step, torch.zeros(2, 3).double(), torch.zeros(5, 3).double(), **options)


def assert_scans_like(compiled, step, backend="auto", **options):
    reference = lambda _, *inputs, **kwargs: one_at_a_time(step, *inputs, **kwargs)  # noqa: E731
    options |= {"weights": dict(step.named_parameters()), "reference": reference}
    assert_matches_reference(compiled, ragged(3), randn(10, 3), backend=backend, **options)


@pytest.mark.parametrize("name", CELLS)
def test_call_matches_the_cell(name):
    cell = CELLS[name](8, 16).double()
    x = cell.make_inputs(5, torch.float64, torch.default_generator)
    state = map_leaves(lambda t: t + torch.rand_like(t), cell.init_state(5, torch.float64))
    with torch.no_grad():
        compiled = up.compile(cell, x, state, backend="torch")
        torch.testing.assert_close(compiled(x, state), cell(x, state))


def test_call_has_gradients(cell):
    x, h = randn(4, 3), randn(4, 3)
    actual, expected = (
        torch.autograd.grad(sum(step(x, h)).sum(), [x, h, *cell.parameters()])
        for step in (compiled_from(cell), cell)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_weights_are_live_and_python_values_are_not(cell, backend, monkeypatch):
    compiled, then = compiled_from(cell), copy.deepcopy(cell)
    then.hh = cell.hh
    cell.train()
    cell.leak, cell.settings.items["shift"] = 0.9, 1.0
    cell.hh.weight.data.mul_(-2)
    xs, init = ragged(3), randn(10, 3)
    expected = one_at_a_time(then, xs, init)[1]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    actual = up.scan(compiled, xs, init, backend=backend)[1]
    torch.testing.assert_close(actual, expected)
    sources = [xs.values, init, *cell.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), sources) for y in (actual, expected)))
    up.check(compiled, xs, init, backend=backend)


def test_warm_call_looks_at_nothing_but_its_arguments(cell, monkeypatch):
    compiled = compiled_from(cell)
    assert_scans_like(compiled, cell)
    monkeypatch.delattr(pinned, "look_up")
    assert_scans_like(compiled, cell, reverse=True)


def test_gradients_need_not_have_been_wanted_when_it_was_compiled(cell):
    with torch.no_grad():
        compiled = compiled_from(cell.requires_grad_(False))
    assert_scans_like(compiled, cell)
    assert_scans_like(compiled, cell.requires_grad_(True))


def test_second_derivatives_and_checkpoints(cell):
    compiled, xs = compiled_from(cell), randn(2, 3, 3)
    cell.leak = 0.1

    def run(xs, init):
        return up.scan(compiled, xs, init, checkpoint=2)[1]

    assert torch.autograd.gradgradcheck(run, (xs, randn(2, 3)))


def test_it_may_be_called_by_another_step_or_compiled_again(cell):
    compiled = compiled_from(cell)
    assert_scans_like(lambda x, h: compiled(x, h), cell, "native")
    assert_scans_like(compiled_from(compiled), cell)


def test_it_runs_under_transforms_and_torch_compile(cell):
    compiled, x, h = compiled_from(cell), randn(4, 3), randn(4, 3)
    torch.testing.assert_close(*(torch.func.jacrev(step)(x, h) for step in (compiled, cell)))
    outer = torch.compile(lambda x, h: compiled(x.sin(), h), backend="eager")
    torch.testing.assert_close(outer(x, h), cell(x.sin(), h))


def test_ragged_static_and_trees_in_another_order():
    def step(x, state, keys):
        context = (keys * (keys * x[:, None]).sum(2, keepdim=True).softmax(1)).sum(1)
        return context, {"a": state["a"] + context, "b": state["b"] * 0.5}

    example = {"a": randn(2, 3), "b": randn(2, 1)}
    compiled = up.compile(step, randn(2, 3), example, ragged(3, lengths=[1, 4]))
    init, keys = {"b": randn(10, 1), "a": randn(10, 3)}, ragged(3, lengths=range(1, 11))
    reference = lambda _, *inputs, **kwargs: one_at_a_time(step, *inputs, **kwargs)  # noqa: E731
    assert_matches_reference(
        compiled, ragged(3), init, static=keys, backend="native", reference=reference
    )


def test_it_decodes():
    table = torch.randn(9, 9)

    def step(token, h):
        return (table[token] + h).log_softmax(1), 0.5 * h

    first, init = torch.tensor([1, 2]), torch.randn(2, 9)
    ways = up.compile(step, first, init), up.compile(step, first, init, backend="eager")
    for decode in (up.generate, lambda *args, **kwargs: up.beam_search(*args, **kwargs, beam=3)[0]):
        native, eager = (decode(way, first, init, eos=0, max_length=7).tolist() for way in ways)
        assert native == eager


def test_lazy_and_pruned_modules(cell):
    cell.hh = nn.LazyLinear(3, dtype=torch.float64)
    assert_scans_like(compiled_from(cell), cell)
    prune.l1_unstructured(cell.hh, "weight", 0.5)
    compiled = compiled_from(cell)
    cell.hh.weight_orig.data.mul_(2)
    assert_scans_like(compiled, cell)


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize(
    ("xs", "init", "message"),
    [
        (randn(2, 4, 5), randn(2, 3), r"x is float64\[batch, 5\].*float64\[batch, 3\]"),
        (randn(2, 4, 3), torch.ones(2, 3), r"state is float32\[batch, 3\].*float64\[batch, 3\]"),
        (randn(2, 4, 3), [randn(2, 3)], "state should be a single tensor, but is a list of 1"),
    ],
)
def test_arguments_unlike_the_examples_are_named(cell, xs, init, message, backend):
    compiled = compiled_from(cell, backend=backend)
    for call in (lambda: up.scan(compiled, xs, init), lambda: compiled(xs[:, 0], init)):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("x", "state", "message"),
    [
        (randn(2, 3), randn(4, 3), r"state is float64\[4, 3\].*x has: float64\[2, 3\]"),
        (randn(2, 3), 0.5, "state must be a tensor, not float"),
        (randn(), randn(2, 3), r"x is float64\[\]"),
        (None, randn(2, 3), "x holds no tensor"),
    ],
)
def test_bad_call_is_refused(cell, x, state, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compiled_from(cell)(x, state)


def test_examples_and_calls_may_have_no_rows(cell):
    compiled = up.compile(cell, randn(0, 3), randn(0, 3))
    assert [t.shape for t in compiled(randn(0, 3), randn(0, 3))] == [(0, 3)] * 2


def test_step_that_cannot_compile_raises_with_its_line():
    with pytest.raises(up.CompileError, match=r"(?s)test_compile.py.*h.sum\(\) > 0"):
        compiled_from(lambda x, h: (h, -h if h.sum() > 0 else h))
    with pytest.raises(KeyError, match="mine"):
        compiled_from(lambda x, h: {}["mine"])


def test_step_that_depends_on_the_identity_of_its_objects_is_refused():
    options = types.SimpleNamespace()
    gains = {id(options): 2.0}
    with pytest.raises(up.CompileError, match="copy"):
        compiled_from(lambda x, h: (h, h * gains.get(id(options), 1.0)))


@pytest.mark.parametrize("option", [{"backend": "fastest"}, {"precision": "float8"}])
def test_unknown_option_is_refused(cell, option):
    with pytest.raises(ValueError, match=next(iter(option.values()))):
        compiled_from(cell, **option)


@pytest.mark.parametrize(("backend", "text"), [("native", "define"), ("torch", "in the loop")])
def test_source(cell, backend, text):
    compiled = compiled_from(cell, backend=backend)
    assert text in compiled.source()
    assert repr(compiled) == f'CompiledStep(Cell, backend="{backend}")'
    assert up.explain(compiled, ragged(3), randn(10, 3)).backend == backend


def test_copying_says_what_to_do_instead(cell):
    with pytest.raises(TypeError, match="compile that"):
        copy.deepcopy(compiled_from(functools.partial(cell)))


def test_parameters_and_buffers_that_are_replaced_are_followed():
    norm = nn.BatchNorm1d(3).eval()
    compiled = up.compile(lambda x, h: (h, norm(x + h)), torch.zeros(1, 3), torch.zeros(1, 3))
    x, h = torch.randn(2, 3), torch.randn(2, 3)
    compiled(x, h)
    norm.double().float().running_mean.add_(1)
    torch.testing.assert_close(compiled(x, h)[1], norm(x + h))
    norm.weight = nn.Parameter(torch.randn(3))
    for backend in BACKENDS:
        torch.testing.assert_close(
            up.scan(compiled, x[:, None], h, backend=backend)[1], norm(x + h)
        )


def test_second_derivative_of_a_step_that_would_keep_its_state():
    def step(x, h):
        kept.last = h
        return h, (h * x).tanh()

    kept, x, h = types.SimpleNamespace(), randn(2, 3).requires_grad_(), randn(2, 3)
    with pytest.warns(UserWarning, match="stores nothing"):
        compiled = up.compile(step, x, h)
    assert torch.autograd.gradgradcheck(lambda x: compiled(x, h)[1], [x])


def test_a_refusal_keeps_no_model_alive():
    class Mixing(nn.Linear):
        def forward(self, x, h):
            return h, super().forward(h - x.mean(0))

    cell = Mixing(3, 3)
    with pytest.raises(up.CompileError, match="mixes the rows"):
        up.compile(cell, torch.zeros(1, 3), torch.zeros(1, 3))
    alive, cell = weakref.ref(cell), None
    gc.collect()
    assert alive() is None
