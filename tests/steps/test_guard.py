"""A guard passes only for a step that is like the one that it was written for."""

import copy
import functools
import gc
import operator
import os
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import unpadded as up
from benchmarks.cells import GRU, LSTM
from unpadded.steps import cache
from unpadded.steps.reach import walk
from unpadded.steps.reach.walk import MAX_VALUES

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
    "del scope['GAIN']",
    "helper[0].__closure__[0].cell_contents = 2",
    "del helper[0].__closure__[0].cell_contents",
    "helper[0].__defaults__ = (4,)",
    "plain.__defaults__ = (4,)",
    "plain.__kwdefaults__ = {'a': 1}",
    "plain.__code__ = (lambda: 1).__code__",
    "plain.later = 1",
    "helper[2].keywords['a'] = 1",
    "step.keywords['h'] = 2",
]


def guard_for(step):
    reach = walk(step)
    assert reach.is_complete
    return reach.guard()


@pytest.mark.parametrize("change", CHANGES)
def test_change_fails_the_guard_or_shows_in_its_numbers(change):
    names = world()
    guard = guard_for(step := names["step"])
    _, numbers = guard(step)
    exec(change, names | {"np": np, "parametrize": parametrize})
    assert guard(step) is None or guard(step)[1] != numbers


def test_global_hook_fails_the_guard():
    guard = guard_for(cell := LSTM(2, 2))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert guard(cell) is None
    assert guard(cell)


def test_guard_gives_the_tensors_of_another_step_that_is_alike():
    names = world()
    guard, cell = guard_for(names["step"]), copy.deepcopy(names["cell"])
    objects, _ = guard(functools.partial(cell.step, h=1))
    tensors = [value for value in objects if isinstance(value, torch.Tensor)]
    assert set(map(id, tensors)) == set(map(id, [*cell.parameters(), cell.scale]))


def test_zero_is_not_minus_zero():
    guard = guard_for(functools.partial(abs, 0.0))
    assert guard(functools.partial(abs, 0.0))[1] != guard(functools.partial(abs, -0.0))[1]


def test_text_of_the_users_stays_text():
    table = {"{0}": 1, "')]; raise SystemExit #\n": "{"}
    holder = types.SimpleNamespace(**table)
    step = functools.partial(lambda: getattr(holder, next(iter(table))))
    assert guard_for(step)(step)


@pytest.mark.parametrize(
    "held", [np.ones(1000), [0] * 1000, operator.attrgetter("a"), os.environ, time, time.time, open]
)
def test_what_cannot_be_seen_into_leaves_the_walk_incomplete(held):
    assert not walk(lambda x, h: held).is_complete


def test_walk_stops_in_a_graph_that_is_too_large():
    chain = functools.reduce(lambda rest, _: [rest], range(10**5), None)
    reach = walk(lambda x, h: chain)
    assert not reach.is_complete and len(reach.values) < 2 * MAX_VALUES


@pytest.mark.parametrize("make", [LSTM, GRU, up.nn.LSTM])
def test_warm_call_neither_walks_nor_runs_the_step(make, monkeypatch):
    model, xs = make(3, 5), torch.randn(1, 2, 3)

    def run():
        if make is up.nn.LSTM:
            return model(xs)[0]
        return up.scan(model, xs, model.init_state(1, torch.float32))[0]

    first = run()
    monkeypatch.delattr(cache, "Search")
    assert torch.equal(run(), first)


def test_guard_keeps_no_model_class_or_function_alive():
    names = world()
    guard = guard_for(names["step"])
    watched = [weakref.ref(names[name]) for name in ("cell", "Cell", "plain")]
    del names
    gc.collect()
    assert guard is not None
    assert [ref() for ref in watched] == [None] * 3
