"""Narrow steps, whose sequences go side by side in the lanes of a vector."""

import random
from unittest.mock import patch

import pytest
import torch

import unpadded as up
from reference import assert_matches_reference, ragged, randn
from unpadded.backends.cpu import lanes, native
from unpadded.backends.cpu.kernel import phases
from unpadded.backends.cpu.plan import fusion
from unpadded.backends.cpu.plan.lanes import STRETCH_ROWS
from unpadded.backends.cpu.threads import Splitter

LENGTHS = [random.Random(at).choice([0, 1, 15, 16, 17, 20, 20, 20, 21]) for at in range(37)]
GAIN, TABLE, MIX = randn(1), randn(5, 3), randn(3, 3)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """A note for each pass that ran in lanes, which even these few tokens then do."""
    notes, run = [], lanes._WideLoop.__call__
    monkeypatch.setattr(lanes, "LEAST_TOKENS", 0)
    monkeypatch.setattr(lanes._WideLoop, "__call__", lambda *a: notes.append(1) or run(*a))
    return notes


def eagerly(step, xs, init, **options):
    return up.scan(step, xs, init, backend="eager", **options)


def filtered(x, belief, static):
    token, belief = (x > 0).long().sum(1), (belief[..., None] + MIX).logsumexp(1) @ MIX
    belief = belief.tanh() + TABLE[token] * static
    best = belief.argmax(1, keepdim=True)
    return belief.gather(1, best), belief.scatter_add(1, best, x[:, :1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_scalars_match(reverse, dtype, calls):
    xs, gain = ragged(lengths=LENGTHS, dtype=dtype), randn(1, dtype=dtype)
    init, static = (randn(len(LENGTHS), dtype=dtype) for _ in range(2))

    def step(x, level, static):
        outflow = (level.abs() + 0.1).pow(1 + static.sigmoid()) * gain.sigmoid()
        return (outflow, x > 0), (level + x - outflow).tanh()

    options = {"static": static, "reverse": reverse, "weights": gain, "reference": eagerly}
    assert_matches_reference(step, xs, init, backend="native", **options)
    assert len(calls) == 2


def test_products_tables_and_indices_match(calls):
    xs, init, static = ragged(3, lengths=LENGTHS), randn(len(LENGTHS), 3), randn(len(LENGTHS), 1)
    options = {"static": static, "weights": [TABLE, MIX], "reference": eagerly}
    assert_matches_reference(filtered, xs, init, backend="native", **options)
    assert len(calls) == 2


def test_a_sequence_that_has_ended_meets_no_fault_and_adds_nothing(calls):
    def step(x, left):
        y = x * GAIN / left + TABLE.flatten()[(left - 1) // 2] + 7 // left
        return y, left - 1

    xs, left = ragged(lengths=LENGTHS), torch.tensor(LENGTHS)
    assert_matches_reference(step, xs, left, backend="native", weights=GAIN, reference=eagerly)
    assert len(calls) == 2
    with pytest.raises(IndexError, match="out of range"):
        up.scan(step, xs, left + 20, backend="native")


@pytest.mark.parametrize("reverse", [False, True])
def test_long_sequences_go_a_stretch_at_a_time_and_pause_between(reverse, calls, monkeypatch):
    monkeypatch.setattr(native, "_WORK_BETWEEN_PAUSES", 0)
    lengths = [STRETCH_ROWS + more for more in (-1, 0, 1, 17, STRETCH_ROWS + 2)] * 5 + [0] * 20
    xs, init, static = ragged(2, lengths=lengths), randn(len(lengths), 2), randn(len(lengths), 2)

    def step(x, level, static):
        return level * static, (x + GAIN * level * static.sigmoid()).tanh()

    options = {"static": static, "reverse": reverse, "weights": GAIN, "reference": eagerly}
    with patch.object(Splitter, "__call__", return_value=(3, 1)):
        assert_matches_reference(step, xs, init, backend="native", **options)
    assert len(calls) == 2


def test_a_step_too_long_for_one_function_matches(calls, monkeypatch):
    def step(x, level):
        for _ in range(3):
            level = (level + GAIN * x).sin()
        return level, level

    monkeypatch.setattr(fusion, "MOST_STATEMENTS", 5)
    monkeypatch.setattr(phases, "MOST_STATEMENTS", 5)
    xs, init = ragged(lengths=LENGTHS), randn(len(LENGTHS))
    assert_matches_reference(step, xs, init, backend="native", weights=GAIN, reference=eagerly)
    assert len(calls) == 2


def test_one_long_sequence_among_short_ones_runs_by_rows(calls):
    xs = ragged(lengths=[500, *[2] * 30])
    assert_matches_reference(lambda x, h: (h, h * x), xs, randn(31), backend="native")
    assert not calls
