"""A pattern matches only what the walk would give the same key, and finds what the walk finds."""

import copy
import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import unpadded as up
from benchmarks.cells import GRU, LSTM
from unpadded.compiler.guards import fingerprint, keys, look_everywhere, places_of
from unpadded.compiler.guards.pattern import pattern_of

SOURCE = """
class Base(nn.Module):
    bias = 1

class Cell(Base):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.tied, self.gate = self.first, torch.tanh
        self.sizes, self.rates, self.table = (1, 2), [0.5, "a"], {"on": True}
        self.register_buffer("scale", torch.ones(2))

    def forward(self, x, h):
        return self.first, self.second, self.tied, self.gate, self.sizes, self.rates, self.table

    def step(self, x, h):
        return self.forward, self.scale, self.bias, self.later, helper, abs, torch, GAIN

def closing_over(number):
    return lambda x=3: number

def plain():
    pass

GAIN, helper = 2, (closing_over(1), plain, functools.partial(plain, 1))
"""


def world():
    scope = {"__name__": "users_model", "torch": torch, "nn": nn, "functools": functools}
    exec(SOURCE, scope)
    cell = scope["Cell"]()
    return scope | {"scope": scope, "cell": cell, "step": functools.partial(cell.step, h=1)}


CHANGES = [
    "cell.eval()",
    "cell.later = 1",
    "cell.later = nn.Identity()",
    "cell.register_buffer('later', None)",
    "cell.register_parameter('later', None)",
    "Base.later = 1",
    "Base.bias = True",
    "Cell.bias = 1",
    "Cell.forward = plain",
    "cell.first.__class__ = type('Linear', (nn.Linear,), {})",
    "cell.first.in_features = 3",
    "cell.first.bias = None",
    "cell.first.register_forward_hook(plain)",
    "cell.first.register_full_backward_pre_hook(plain)",
    "parametrize.register_parametrization(cell.first, 'weight', nn.Identity())",
    "cell.tied = cell.second",
    "cell.second.weight = cell.first.weight",
    "cell.scale = torch.ones(1, 2)",
    "cell.scale = cell.scale.double()",
    "cell.scale = cell.scale.to('meta')",
    "cell.scale = cell.scale.as_subclass(type('Sub', (torch.Tensor,), {}))",
    "cell.scale = torch.nested.as_nested_tensor(torch.ones(2, 1), layout=torch.jagged)",
    "cell.scale.requires_grad_()",
    "cell.scale.later = 1",
    "cell.gate = torch.sigmoid",
    "cell.sizes = [1, 2]",
    "cell.sizes = (1, 2, 3)",
    "cell.rates.append(1)",
    "cell.rates[0] = 1",
    "cell.rates[0] = np.float64(0.5)",
    "cell.rates[1] = 'b'",
    "cell.table['off'] = True",
    "cell.table['on'] = 1",
    "cell.table = {np.str_('on'): True}",
    "scope['GAIN'] = 3",
    "scope['abs'] = 3",
    "scope['torch'] = np",
    "scope['__name__'] = 'torch.something'",
    "del scope['GAIN']",
    "helper[0].__closure__[0].cell_contents = 2",
    "del helper[0].__closure__[0].cell_contents",
    "helper[0].__defaults__ = (4,)",
    "plain.__defaults__ = (4,)",
    "plain.__kwdefaults__ = {'a': 1}",
    "plain.__code__ = (lambda: 1).__code__",
    "plain.later = 1",
    "helper[2].keywords['a'] = 1",
    "helper[2].later = 1",
    "step.keywords['h'] = 2",
]


def pattern_for(step):
    keys.walk(step)
    return pattern_of(places_of(step))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_the_walk_sees_does_not_match(change):
    names = world()
    step = names["step"]
    before, pattern = keys.walk(step), pattern_for(step)
    assert pattern(step)
    exec(change, names | {"np": np, "parametrize": parametrize})
    assert keys.walk(step).key is not before.key
    assert pattern(step) is None


def test_a_global_hook_does_not_match():
    cell = LSTM(2, 2)
    pattern = pattern_for(cell)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert pattern(cell) is None
        assert pattern_for(cell) is None
    assert pattern(cell)


def test_a_match_gives_the_present_floats_and_tensors():
    names = world()
    pattern, cell = pattern_for(names["step"]), copy.deepcopy(names["cell"])
    cell.rates[0] = 0.25
    step = functools.partial(cell.step, h=1)
    (floats, tensors), walked = pattern(step), keys.walk(step)
    assert floats == walked.floats == [0.25]
    assert list(map(id, tensors)) == list(map(id, walked.tensors))
    assert set(map(id, tensors)) == set(map(id, [*cell.parameters(), cell.scale]))


@pytest.mark.parametrize("held", [np.ones(1), {1}, {1: 2}, types.SimpleNamespace(), [0] * 1000])
def test_what_is_unusual_has_no_pattern(held):
    assert pattern_for(lambda x, h: held) is None


@pytest.mark.parametrize("make", [LSTM, GRU, up.nn.LSTM])
def test_a_warm_call_does_not_walk(make, monkeypatch):
    model, xs = make(3, 5), torch.randn(1, 2, 3)

    def run():
        if make is up.nn.LSTM:
            return model(xs)[0]
        return up.scan(model, xs, model.init_state(1, torch.float32))[0]

    monkeypatch.setattr(keys, "_known", weakref.WeakKeyDictionary())
    monkeypatch.setattr(keys, "_keys", weakref.WeakValueDictionary())
    first = run()
    monkeypatch.delattr(keys, "Walk")
    assert torch.equal(run(), first)


def test_patterns_are_dropped_when_more_names_come_to_matter():
    cell = world()["cell"]
    cell.unmentioned = torch.ones(1)
    held = [fingerprint(cell) for _ in range(3)]
    look_everywhere(cell)
    assert len(fingerprint(cell).tensors) == len(held[0].tensors) + 2  # and `scale`


def test_a_pattern_keeps_no_model_class_or_function_alive():
    names = world()
    pattern = pattern_for(names["step"])
    watched = [weakref.ref(names[name]) for name in ("cell", "Cell", "plain")]
    del names
    gc.collect()
    assert pattern is not None
    assert [ref() for ref in watched] == [None] * 3
