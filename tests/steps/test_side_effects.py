"""What a step stores is exact, or is said not to be. No made-up row reaches the user's objects."""

import collections
import functools
import gc
import itertools
import os
import queue
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import unpadded as up
from reference import assert_matches_reference, ragged, randn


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
    "self.t += 1; h = h * ([1.0] * 30 + [0.0] * 999)[self.t]",
    "self.t += 1; h = h * float(30 - self.t > 0)",
    "self.t += 1; h = h * (self.t not in {25, 35})",
    "self.t += 1; h = -h if isinstance(self.t, int) and self.t > 30 else h",
    "self.t += 1; h = h * float(self.t < 30) if self.t else h",
    "self.t = not self.t; h = -h if self.t else h",
    "h = h * (self.t + 1); self.t = 1",
    "type(self).t0 = getattr(type(self), 't0', 0) + 1; h = h * (type(self).t0 < 30)",
]
ONLY_WRITES = [
    "self.t += 1; self.counts['calls'] += 1; self.time += 0.5; f'{self.t}'",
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
def test_a_step_that_only_counts_is_compiled(code):
    (*found, count), (*expected, _) = outcome(code, "auto"), outcome(code, "eager")
    torch.testing.assert_close(found, expected)
    assert type(count) is int


def test_the_counter_is_named():
    with pytest.raises(up.CompileError, match=r"reads step\.t, which it changes"):
        outcome(READS[0], "native")


def test_named_backend_compiles_a_step_that_keeps_tensors_and_says_that_it_keeps_none():
    cell = Stateful("self.log.append(h.square().sum()); self.last = h")
    with pytest.warns(UserWarning, match=r"step\.l.*stores nothing"):
        assert_matches_reference(cell, ragged(3), randn(10, 3), backend="native")
    cell.log.clear()
    up.scan(cell, ragged(3), randn(10, 3), backend="native")
    assert cell.log == []


def test_count_is_exact_when_the_step_falls_back_for_another_reason():
    cell = Stateful("self.t += 1; h = h - h.mean(0)")
    with pytest.warns(up.FallbackWarning, match="mixes the rows"):
        up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3))
    assert cell.t == 4


KEEPERS = """
class Meter:
    __slots__ = ("last",)

class Base(nn.Module):
    shared = []
    def note(self, h):
        LOG.append(h)

class Logs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()
    @staticmethod
    def backward(ctx, grad):
        LOG.append(grad)
        return grad

class Cell(Base):
    def __init__(self):
        super().__init__()
        self.hh, self.meter = nn.Linear(3, 3).double(), Meter()
        self.table, self.queue, self.long = defaultdict(list), Queue(), [None] * 1000
    def forward(self, x, h):
        global LAST
        h = (self.hh(h) + x).tanh()
        {code}
        return h, h

def keep(module, inputs, output):
    module.kept = [*getattr(module, "kept", ()), output]

LOG, LAST, cell = [], None, Cell()
{hook}
"""
# What the step does, a hook, and where the tensors end up.
WAYS_TO_KEEP = [
    ("self.last = h", "", "[cell.last]"),
    ("self.meter.last = h", "", "[cell.meter.last]"),
    ("LAST = h", "", "[LAST]"),
    ("super().note(h)", "", "LOG"),
    ("Base.shared.append(h)", "", "Base.shared"),
    ("Meter.best = h", "", "[Meter.best]"),
    ("self.table[self.hh].append(h)", "", "cell.table[cell.hh]"),
    ("self.long.append(h)", "", "cell.long[1000:]"),
    ("self.queue.put(h)", "", "[*cell.queue.queue]"),
    ("self.hh.weight.sample = h", "", "[cell.hh.weight.sample]"),
    ("self.register_buffer('last', h)", "", "[cell.last]"),
    ("self.rows = len(h)", "", "[cell.rows]"),
    ("self.normal = torch.distributions.Normal(h, 1, False)", "", "[cell.normal.loc]"),
    ("h.register_hook(LOG.append)", "", "LOG"),
    ("h = Logs.apply(h)", "", "LOG"),
    ("pass", "cell.hh.register_forward_hook(keep)", "cell.hh.kept"),
    ("pass", "cell.hh.register_forward_hook(lambda *a, f=LOG.append: f(a[2]))", "LOG"),
    ("pass", "cell.hh.register_forward_hook(lambda *a: LOG.append(a[2]))", "LOG"),
    ("pass", "cell.hh.register_full_backward_hook(lambda _, __, g: LOG.append(g[0]))", "LOG"),
    ("pass", "everywhere(lambda module, _, y: LOG.append(y[0]))", "LOG"),
]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(("code", "hook", "kept"), WAYS_TO_KEEP)
def test_what_a_step_keeps_is_what_the_eager_loop_would(code, hook, kept, request):
    def everywhere(hook):
        request.addfinalizer(nn.modules.module.register_module_forward_hook(hook).remove)

    def run(backend):
        torch.manual_seed(0)
        scope = {"torch": torch, "nn": nn, "Queue": queue.Queue, "everywhere": everywhere}
        scope |= {"__name__": "users_model", "defaultdict": collections.defaultdict}
        exec(KEEPERS.format(code=code, hook=hook), scope)
        for _ in range(2):
            xs = ragged(3, lengths=[4, 2, 4, 1])
            up.scan(scope["cell"], xs, randn(4, 3), backend=backend)[1].sum().backward()
        return list(eval(kept, scope))

    with pytest.warns(up.FallbackWarning) as caught:
        actual = run("auto")
    assert [warning.category for warning in caught].count(up.FallbackWarning) == 1
    assert actual
    torch.testing.assert_close(actual, run("eager"))


def test_step_that_starts_to_keep_when_a_number_changes_is_seen():
    cell = Stateful("self.time > 1 and self.log.append(h)")
    up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3), backend="native")
    cell.time = 2.0
    with pytest.warns(up.FallbackWarning, match=r"step\.log"):
        up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3))
    assert [len(h) for h in cell.log] == [2, 2, 1, 1]
    cell.time = 0.0
    assert up.explain(cell, ragged(3), randn(10, 3)).backend == "native"


def test_step_that_starts_to_add_to_a_long_list_is_seen():
    cell = type("Cell", (Stateful,), {})("self.time > 1 and self.log.append(h)")
    cell.log += [None] * 1000
    up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3))
    cell.time = 2.0
    with pytest.warns(up.FallbackWarning, match=r"step\.log"):
        up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3))
    assert [len(h) for h in cell.log[1000:]] == [2, 2, 1, 1]


def test_hook_deep_in_a_step_that_is_not_fully_guarded_is_seen():
    layers = [nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double() for _ in range(12)]
    tower, xs, seen = nn.Sequential(*layers), ragged(3, lengths=[4, 2]), []

    def step(x, h):
        return h, tower(h + x) * int(os.environ.get("UNSET", "1"))

    up.scan(step, xs, randn(2, 3), backend="torch")
    layers[-1][0].register_forward_hook(lambda _, __, y: seen.append(y))
    with pytest.warns(up.FallbackWarning, match="keeps what it computes in seen"):
        up.scan(step, xs, randn(2, 3))
    assert [len(y) for y in seen] == [2, 2, 1, 1]


def test_the_large_batch_that_tests_a_step_leaves_no_trace():
    cell = Stateful("self.t = max(self.t, len(x))")
    cell.t = 8
    up.scan(cell, ragged(3, lengths=[4, 2]), randn(2, 3))
    assert cell.t == 8


def test_counting_the_first_call_draws_no_random_numbers():
    cell = Stateful("self.t += 1; h = torch.dropout(h, 0.5, True)")
    xs, init, results = ragged(3, lengths=[4, 2]), randn(2, 3), []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(up.scan(cell, xs, init)[1])
    assert torch.equal(*results)


def test_method_that_is_called_only_later_is_guarded_and_given_no_made_up_rows():
    class Later(nn.Module):
        def __init__(self):
            super().__init__()
            self.epoch, self.gain, self.log = 0, 1, None

        def forward(self, x, h):
            return h, (h + x if self.epoch == 0 else self.later(h + x))

        def later(self, h):
            self.log is None or self.log.append(h)
            return h * self.gain

    cell, xs, init = Later(), torch.ones(1, 2), torch.zeros(1)
    for cell.epoch, cell.gain, total in [(0, 1, 2), (1, 1, 2), (1, 2, 6), (0, 2, 2), (1, 3, 12)]:
        assert up.scan(cell, xs, init)[1] == total
    cell = Later()
    cell.log = []
    up.scan(cell, xs, init)
    cell.epoch = 1
    with pytest.warns(up.FallbackWarning, match=r"step\.log"):
        up.scan(cell, xs, init)
    assert cell.log == [1, 2]


def test_object_that_cannot_be_copied_is_given_made_up_rows_only_once():
    spy, xs = mock.Mock(), ragged(3, lengths=[4, 2])

    def step(x, h):
        spy.note(h)
        return h, h + x

    with pytest.warns(up.FallbackWarning, match="cannot be copied"):
        up.scan(step, xs, randn(2, 3))
    spy.reset_mock()
    up.scan(step, xs, randn(2, 3))
    assert [len(call.args[0]) for call in spy.note.call_args_list] == [2, 2, 1, 1]


def test_iterator_is_advanced_once_a_step():
    gains = itertools.count(1)
    with pytest.warns(up.FallbackWarning, match="gains"):
        _, final = up.scan(
            lambda x, h: (None, h + next(gains) * x), torch.ones(1, 4), torch.zeros(1)
        )
    assert (final, next(gains)) == (10, 5)


def test_module_that_keeps_its_own_state_is_named():
    class Sum(nn.Module):
        potential = None

        def forward(self, x, h):
            if self.potential is None or self.potential.shape != x.shape:
                self.potential = torch.zeros_like(x)
            self.potential = self.potential + x
            return self.potential, h

    with pytest.warns(up.FallbackWarning, match=r"step\.potential"):
        ys, _ = up.scan(Sum(), torch.ones(2, 3), None)
    assert ys.tolist() == [[1, 2, 3]] * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "derive", [functools.partial(prune.l1_unstructured, amount=0.5), nn.utils.weight_norm]
)
def test_weight_that_a_hook_derives_is_stored_for_real_and_stays_compiled(derive):
    cell = Stateful("pass")
    derive(cell.hh, "weight")
    for _ in range(3):
        for parameter in cell.parameters():
            parameter.data.mul_(2)
        up.scan(cell, ragged(3), randn(10, 3))
        stored = cell.hh.weight
        cell.hh(randn(1, 3))
        assert torch.equal(stored, cell.hh.weight) and stored.grad_fn
    assert_matches_reference(cell, ragged(3), randn(10, 3), backend="auto")


def test_no_object_of_the_users_ever_holds_a_value_of_ours():
    options, seen = types.SimpleNamespace(rate=0.5, calls=0), set()

    def step(x, h):
        options.calls += 1
        return h, options.rate * h + x

    def watch(*_):
        seen.add((type(options.rate), type(options.calls)))

    for options.rate in (0.5, 0.25, 0.125):
        sys.setprofile(watch)
        try:
            up.scan(step, ragged(3), randn(10, 3), backend="torch")
        finally:
            sys.setprofile(None)
    assert seen == {(float, int)}


def test_copying_a_class_is_hidden_from_its_registry_and_its_finalizer(capsys):
    class Registered:
        def __init_subclass__(cls):
            print("registered")

        def __del__(self):
            print("closed")

    class Step(Registered):
        def __call__(self, x, h):
            return h, h + x

    step, _ = Step(), capsys.readouterr()
    up.scan(step, ragged(3), randn(10, 3))
    gc.collect()
    assert capsys.readouterr().out == "" and Registered.__subclasses__() == [Step]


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
