"""By whatever route a step reaches a Python value, a change to it is seen."""

import argparse
import array
import collections
import configparser
import contextvars
import dataclasses
import enum
import fractions
import functools
import importlib
import json
import multiprocessing
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import unpadded as up
from reference import assert_matches_reference, ragged, randn

LENGTHS = [2, 0, 3]
GAIN = 1
index = 0


def check(step, weights=None):
    xs, init = ragged(3, lengths=LENGTHS), randn(3, 3)
    return assert_matches_reference(step, xs, init, backend="native", weights=weights)


def assert_follows(read, write):
    """`read()` gives the step a number, and `write(number)` changes it."""
    # Code of its own, so that no names are remembered from another test's step.
    step = eval("lambda x, h: (h, h * float(read()) + x)", {"read": read}, {})
    step.__code__ = step.__code__.replace(co_name=os.environ["PYTEST_CURRENT_TEST"])
    for number in (2, 3, 2):
        write(number)
        check(step)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: object = 1


class WithProperty:
    @property
    def gain(self):
        return self.hidden

    @gain.setter
    def gain(self, value):
        self.hidden = value


class Forwarding:
    def __init__(self):
        vars(self)["items"] = {}

    def __getattr__(self, name):
        try:
            return self.items[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name, value):
        self.items[name] = value


class AttributeDict(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


HOLDERS = {
    "dict with attributes": AttributeDict,
    "dataclass with slots": Slotted,
    "made dataclass": dataclasses.make_dataclass("Config", [("gain", int, 1)]),
    "SimpleNamespace": types.SimpleNamespace,
    "argparse": argparse.Namespace,
    "property": WithProperty,
    "__getattr__": Forwarding,
    "thread-local": threading.local,
    "class": lambda: type("Config", (), {}),
    "module": lambda: types.ModuleType("config"),
    "function": lambda: lambda: None,
    "parameter": lambda: nn.Parameter(torch.ones(1)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_attribute(holder):
    config = HOLDERS[holder]()
    assert_follows(lambda: config.gain, functools.partial(setattr, config, "gain"))


@pytest.mark.parametrize("holder", ["SimpleNamespace", "argparse", "class", "made dataclass"])
def test_attribute_whose_name_is_a_variable(holder):
    config, name = HOLDERS[holder](), "gain"
    assert_follows(lambda: getattr(config, name)[0], lambda n: setattr(config, name, [n]))


def test_global_of_a_module_whose_name_is_a_variable():
    config, name = types.ModuleType("config"), "gain"
    assert_follows(lambda: getattr(config, name), lambda n: setattr(config, name, n))


CONTAINERS = {
    "dict": dict,
    "UserDict": collections.UserDict,
    "ChainMap": collections.ChainMap,
    "UserList": lambda: collections.UserList([0]),
    "deque": lambda: collections.deque([0]),
    "array": lambda: array.array("d", [0]),
    "bytearray": lambda: bytearray(1),
    "ndarray": lambda: np.zeros(1),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_item(container):
    items = CONTAINERS[container]()
    assert_follows(lambda: items[0], functools.partial(operator.setitem, items, 0))


@pytest.mark.parametrize("cls", [np.float32, np.float64, np.int64, fractions.Fraction])
def test_number_of_another_type(cls):
    box = []

    def write(number):
        box.clear()  # first, so that the next one may be given the same address
        box.append(cls(number))

    assert_follows(lambda: box[0], write)


def test_context_variable():
    variable = contextvars.ContextVar("gain")
    assert_follows(lambda: variable.get(), variable.set)


def test_value_shared_between_processes():
    shared = multiprocessing.Value("d")
    assert_follows(lambda: shared.value, functools.partial(setattr, shared, "value"))


def test_environment_variable(monkeypatch):
    assert_follows(lambda: os.environ["GAIN"], lambda n: monkeypatch.setenv("GAIN", str(n)))


def test_attribute_that_comes_and_goes():
    config = WithProperty()
    assert_follows(
        lambda: 1 + hasattr(config, "flag"),
        lambda n: setattr(config, "flag", None) if n == 2 else delattr(config, "flag"),
    )


class Mode(enum.Enum):
    LOW, HIGH = 2, 3

    def scaled(self):
        return self.value * GAIN


def test_enum_member():
    box = [None]
    assert_follows(lambda: box[0].value, lambda n: operator.setitem(box, 0, Mode(n)))


def test_global_read_by_a_method_of_an_enum(monkeypatch):
    mode = Mode.LOW
    assert_follows(lambda: mode.scaled(), lambda n: monkeypatch.setitem(globals(), "GAIN", n))


def test_distribution_within_a_distribution():
    shift = torch.distributions.AffineTransform(0, 1)
    both = torch.distributions.ComposeTransform([shift])
    for shift.scale in (2, 3):
        check(lambda x, h: (h, both(h) + x))


def imports_a_module():
    import settings_of_a_test

    return settings_of_a_test.GAIN


def imports_a_name():
    from settings_of_a_test import GAIN

    return GAIN


@pytest.mark.parametrize("read", [imports_a_module, imports_a_name])
def test_import_inside_the_step(read, monkeypatch):
    settings = types.ModuleType("settings_of_a_test")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    assert_follows(read, functools.partial(setattr, settings, "GAIN"))


def test_relative_import_in_a_package_named_like_one_of_pythons(tmp_path, monkeypatch):
    (package := tmp_path / "turtle").mkdir()
    (package / "settings.py").write_text("GAIN = 1")
    (package / "__init__.py").write_text("def read():\n from .settings import GAIN\n return GAIN")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        settings = importlib.import_module("turtle.settings")
        assert_follows(sys.modules["turtle"].read, functools.partial(setattr, settings, "GAIN"))
    finally:
        del sys.modules["turtle"], sys.modules["turtle.settings"]


@pytest.mark.parametrize("size", [None, 4])
def test_object_kept_by_lru_cache(size):
    config = functools.lru_cache(size)(lambda: Slotted())
    assert_follows(lambda: config().gain, lambda n: setattr(config(), "gain", n))


@pytest.mark.parametrize("size", [None, 4])
def test_tensor_kept_by_lru_cache(size):
    mask = functools.lru_cache(size)(lambda n: torch.ones(n, n, dtype=torch.float64).tril())
    for _ in range(2):
        check(lambda x, h: (h, h @ mask(3) + x))
        mask(3).mul_(2)


def test_global_that_only_shares_its_name_with_an_attribute_is_not_watched(monkeypatch):
    config, calls = types.SimpleNamespace(index=2), []

    def step(x, h):
        calls.append(None)
        return h, h * config.index + x

    counts = set()
    for number in range(3):
        monkeypatch.setitem(globals(), "index", number)
        up.scan(step, ragged(3, lengths=LENGTHS), randn(3, 3))
        counts.add(len(calls))
    assert len(counts) == 1


class Cell(nn.Module):
    def __init__(self, make=nn.Linear):
        super().__init__()
        self.hh = make(3, 3, dtype=torch.float64)

    def forward(self, x, h):
        return h, torch.tanh(self.hh(h) + x)


class KeepsItsSquare(Cell):
    square = None

    def forward(self, x, h):
        if self.square is None:
            self.square = self.hh.weight @ self.hh.weight
        return h, torch.tanh(h @ self.square + x)


def test_lazily_derived_weight_is_made_anew_without_a_recompile(monkeypatch):
    cell = KeepsItsSquare()
    for _ in range(3):
        cell.square = None
        cell.hh.weight.data.mul_(-1.5)
        xs, init = ragged(3, lengths=LENGTHS), randn(3, 3)
        gradients = []
        for backend in ("native", "eager"):
            final = up.scan(cell, xs, init, backend=backend)[1]
            gradients += torch.autograd.grad(final.sum(), cell.hh.weight)
            cell.square = None
        torch.testing.assert_close(*gradients)
        monkeypatch.setattr("unpadded.steps.variants.compile_executable", None)


def test_value_kept_from_the_first_step_comes_from_the_real_rows():
    def run(backend):
        kept = {}

        def step(x, h):
            if not kept:
                kept["scale"] = x[0].clone()
            return h, h * kept["scale"] + x

        return up.scan(step, xs, init, backend=backend)[1]

    xs, init = ragged(3, lengths=LENGTHS), randn(3, 3)
    torch.testing.assert_close(run("native"), run("eager"))


def test_lazy_module_is_set_up_and_then_compiled():
    cell = Cell(lambda _, size, dtype: nn.LazyLinear(size, dtype=dtype))
    xs, init = ragged(3, lengths=LENGTHS), randn(3, 3)
    up.scan(cell, xs, init)[1].sum().backward()
    assert cell.hh.weight.grad.any()
    assert up.explain(cell, xs, init).backend == "native"
    check(cell)


@pytest.mark.parametrize("make", [nn.Tanh, nn.Dropout])
def test_cached_parametrization_is_computed_once_and_stays_native(make):
    cell = Cell()
    parametrize.register_parametrization(cell.hh, "weight", make())
    for _ in range(2):
        with parametrize.cached():
            check(cell)
        cell.hh.parametrizations.weight.original.data.mul_(-2)
    check(cell.eval())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_that_a_hook_derives():
    cell = Cell()
    nn.utils.weight_norm(cell.hh)
    for _ in range(2):
        check(cell)
        cell.hh.weight_g.data.mul_(2)


def test_hook_on_every_module():
    cell = Cell()
    check(cell)
    with nn.modules.module.register_module_forward_pre_hook(lambda _, xs: tuple(-x for x in xs)):
        check(cell)
    check(cell)


def test_functional_call_uses_the_weights_of_each_call():
    cell = Cell()
    for _ in range(2):
        weights = {name: randn(*weight.shape) for name, weight in cell.named_parameters()}
        check(lambda x, h, w=weights: torch.func.functional_call(cell, w, (x, h)), weights)
    check(cell)


def test_class_of_a_built_in_method_is_followed():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * Scaled.gain

    scaled = vars(torch._C._FunctionBase)["apply"].__get__(None, Scaled)  # as torch 2.14 binds it
    for Scaled.gain in (2, 3):
        check(lambda x, h: (h, scaled(h) + x))


READERS = {
    "attrgetter": operator.attrgetter("gain"),
    "methodcaller": operator.methodcaller("__getattribute__", "gain"),
    "format": "{0.gain}".format,
    "proxy": lambda options: weakref.proxy(options).gain,
    "json": lambda options: json.loads(json.dumps(vars(options)))["gain"],
}


@pytest.mark.parametrize("reader", READERS)
def test_value_that_other_code_reads(reader):
    options, read = argparse.Namespace(), READERS[reader]
    assert_follows(lambda: read(options), functools.partial(setattr, options, "gain"))


def test_value_behind_a_method_of_the_standard_library():
    parser, event = configparser.ConfigParser(), threading.Event()
    assert_follows(lambda: parser.getint("a", "b"), lambda n: parser.read_dict({"a": {"b": n}}))
    assert_follows(event.is_set, lambda n: event.set() if n == 2 else event.clear())


def test_file(tmp_path):
    path = tmp_path / "gain"
    assert_follows(path.read_text, lambda n: path.write_text(str(n)))


def test_learning_rate_of_an_optimizer():
    optimizer = torch.optim.SGD([randn(1)], 0.1)
    group = optimizer.param_groups[0]
    assert_follows(lambda: optimizer.param_groups[0]["lr"], lambda n: group.update(lr=n / 10))


def test_tensor_and_number_in_a_container_that_is_too_large_to_guard():
    table = dict.fromkeys(range(1000), 0.0)
    for number in (2.0, 3.0):
        table[5], table[6] = number, randn(3)
        check(lambda x, h: (h, h * table[5] + x * table[6]), weights=[table[6]])


def test_weak_proxy_of_a_module():
    cell = Cell()
    proxy = weakref.proxy(cell)
    for step in (proxy, lambda x, h: proxy(x, h)) * 2:
        check(step, dict(cell.named_parameters()))
        cell.hh = nn.Linear(3, 3, dtype=torch.float64)


def test_value_that_is_found_by_the_identity_of_an_object():
    cell, gains = Cell(), {}
    for gains[id(cell)] in (2.0, 3.0, 4.0):
        check(lambda x, h: (h, h * gains.get(id(cell), 1.0) + x))


def test_field_that_a_pattern_takes_by_position():
    settings = Slotted()

    def read():
        match settings:
            case Slotted(value):
                return value

    assert_follows(read, functools.partial(setattr, settings, "gain"))


def test_slot_that_is_named_like_a_keyword():
    settings = type("Settings", (), {"__slots__": ("lambda",)})()
    assert_follows(
        lambda: getattr(settings, "lambda"), functools.partial(setattr, settings, "lambda")
    )


def test_step_that_reads_a_weights_gradient_runs_eagerly():
    weight = torch.ones(1, requires_grad=True)

    def step(x, h):
        return h, h + x * (weight if weight.grad is None else weight.grad)

    with pytest.warns(up.FallbackWarning, match="reads a weight's gradient"):
        up.scan(step, torch.ones(1, 3), torch.zeros(1))[1].backward()
    assert up.scan(step, torch.ones(1, 3), torch.zeros(1))[1] == 9
