"""What the `torch` backend asks of the host at each step, which is what limits it on a GPU."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import unpadded as up
from benchmarks.cells import CELLS
from benchmarks.passes import run, scanned
from reference import assert_matches_reference, ragged, randn
from unpadded.backends.torch_ops import storage
from unpadded.backends.torch_ops.steps import Steps

# For a step, forward and backward together.
MOST_LAUNCHES = {
    "lstm": 29,
    "gru": 25,
    "elman_lm": 6,
    "layernorm_lstm": 73,
    "mogrifier": 80,
    "sru": 19,
    "slstm": 59,
    "deltanet": 12,
    "gru_d": 48,
    "cornn": 24,
    "ode_rnn": 99,
    "lif_detach": 20,
    "crf_forward": 34,
    "stacked_mingru_indrnn": 13,
}


class Launches(TorchDispatchMode):
    """Counts the ops that are not views."""

    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops[op] += not op.is_view
        return op(*args, **(kwargs or {}))


def launches_a_step(name, monkeypatch):
    cell, counts = CELLS[name](8, 8), []
    for steps in (4, 5):
        xs, launches = (
            cell.make_inputs(3 * steps, torch.float32, torch.default_generator),
            Launches(),
        )
        with monkeypatch.context() as patch:
            patch.setattr(Steps, "__call__", under(launches, Steps.__call__))
            run([scanned(cell, xs, [steps] * 3, backend="torch")], True)
        counts.append(launches.ops)
    return counts[1] - counts[0]


def under(mode, function):
    def call(*args):
        with mode:
            return function(*args)

    return call


@pytest.mark.parametrize("name", CELLS)
def test_a_step_launches_a_known_number_of_kernels_and_never_waits(name, monkeypatch):
    ops = launches_a_step(name, monkeypatch)
    assert 0 < ops.total() <= MOST_LAUNCHES[name]
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [op for op in ops if waiting.intersection(op.tags)]


@pytest.mark.parametrize("name", ["lstm", "gru", "layernorm_lstm", "deltanet"])
def test_the_usual_cells_neither_allocate_nor_copy(name, monkeypatch):
    assert all(op.name().endswith("out") for op in launches_a_step(name, monkeypatch))


def swaps(x, state):
    return state[0] * x, state[::-1]


def shares_one_value(x, state):
    h = (state[0] * state[1] + x).tanh()
    return None, (h, h)


def is_never_kept(x, state):
    return None, (state[0] + x, state[1].flip(1) - x)


def forgets(x, state):
    return state[0] + state[1], (x, torch.ones_like(x))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("step", [swaps, shares_one_value, is_never_kept, forgets])
def test_states_pass_from_block_to_block(step, reverse, monkeypatch):
    monkeypatch.setattr(storage, "_CUT_AT_ONCE", 3)
    xs, init = ragged(4, lengths=[3, 0, 8, 1, 8, 4]), (randn(6, 4), randn(6, 4))
    assert_matches_reference(step, xs, init, backend="torch", reverse=reverse)


def test_a_maximum_finds_its_winner_among_values_that_are_worked_out_again():
    def step(x, h):
        top = (x * h + h).amax(1, keepdim=True)
        return top, (x + top).sin()

    assert_matches_reference(step, ragged(16, lengths=[9, 7, 8]), randn(3, 16), backend="torch")


def test_a_state_that_is_not_needed_later_takes_no_memory_for_each_token(monkeypatch):
    rows, allocate = [], storage.States.allocate
    monkeypatch.setattr(
        storage.States, "allocate", lambda *args: rows.append(len(b := allocate(*args))) or b
    )
    up.scan(lambda x, h: (None, h + x), torch.ones(3, 50, 2), torch.ones(3, 2), backend="torch")
    assert rows == [2 * 3]
