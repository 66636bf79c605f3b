"""Runs a table of ops inside the time loop. The `compiler/test_ops_*` files are such tables.

A row is a function, and the names of its parameters choose its operands. Several rows share one
compiled step, but each has its own inputs, state and weights, so a failure names its row.
"""

import inspect
import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import unpadded as up
from reference import assert_matches_reference, map_leaves, named_tensors, one_at_a_time

LENGTHS = (4, 0, 7, 1, 3, 2, 2, 1)
FLOATS = (torch.float64, torch.float32)
EXTREMES = (0.0, -0.0, 1, -1, 0.5, -0.5, 2, 2.5, -3, 3, 6, 100, -100, math.inf, -math.inf, math.nan)
TIES = (-1, 0, 0, 2, 2)

_ROWS_IN_A_STEP = 6
_NEVER = 12345.678


@dataclass(frozen=True)
class Operand:
    """How to draw an operand. `shape` leaves out the batch axis, which a weight does not have."""

    shape: tuple
    dtype: torch.dtype | None = None
    between: tuple | None = None
    is_weight: bool = False

    def draw(self, dtype, values):
        shape = self.shape if self.is_weight else (sum(LENGTHS), *self.shape)
        if self.dtype is not None:
            return torch.randint(*self.between, shape).to(self.dtype)
        if values is not None and not self.is_weight:
            drawn = torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape)]
        elif self.between is not None:
            drawn = torch.empty(shape, dtype=dtype).uniform_(*self.between)
        else:
            drawn = torch.randn(shape, dtype=dtype)
        return drawn.requires_grad_()


def floats(*shape, between=None):
    return Operand(shape, between=between)


def integers(*shape, between, dtype=torch.int64):
    return Operand(shape, dtype, between)


def flags(*shape):
    return Operand(shape, torch.bool, (0, 2))


def weight(*shape, between=None):
    return Operand(shape, between=between, is_weight=True)


def in_groups(table):
    """Parametrizes a test's `rows` with a few rows of the table at a time."""
    names = list(table)
    groups = [names[at : at + _ROWS_IN_A_STEP] for at in range(0, len(names), _ROWS_IN_A_STEP)]
    rows = [{name: table[name] for name in group} for group in groups]
    return pytest.mark.parametrize("rows", rows, ids=[",".join(group) for group in groups])


def assert_rows_match(rows, operands, backend, dtype=torch.float64, values=None, **comparison):
    """Compares each row with torch. Float inputs are drawn from `values`, if it is given.

    torch computes those in float64, since its float32 result at an extreme value depends on the
    processor.
    """
    xs, weights = {name: {} for name in rows}, {name: {} for name in rows}
    for name, op in rows.items():
        for key in inspect.signature(op).parameters:
            drawn = operands[key].draw(dtype, values)
            if operands[key].is_weight:
                weights[name][key] = drawn
            else:
                xs[name][key] = up.Ragged.from_lengths(drawn, LENGTHS)

    # The state stays zero, so each op gets exactly the operands that were drawn. A compiler cannot
    # know that: it sees an op that reads the state and feeds the next, forward and backward.
    def step(ops, x, state):
        ys, new = {}, {}
        for name, op in ops.items():
            arguments = {key: _tied_to(state[name], value) for key, value in x[name].items()}
            ys[name] = op(**arguments, **weights[name])
            total = sum(_row_sums(y, dtype) for y in named_tensors(ys[name], name).values())
            new[name] = torch.where(total == _NEVER, total, state[name])
        return ys, new

    init = {name: torch.zeros(len(LENGTHS), dtype=dtype, requires_grad=True) for name in rows}
    comparison.setdefault("elementwise", values is not None)
    if values is not None:
        exact = partial(step, {name: partial(_in_float64, op, dtype) for name, op in rows.items()})
        comparison["reference"] = lambda _, *inputs: one_at_a_time(exact, *inputs)
    assert_matches_reference(
        partial(step, rows), xs, init, backend=backend, weights=weights, **comparison
    )


def _in_float64(op, dtype, **operands):
    def cast(source, target, tree):
        return map_leaves(lambda t: t.to(target) if t.dtype is source else t, tree)

    return cast(torch.float64, dtype, op(**cast(dtype, torch.float64, operands)))


def _tied_to(zero, value):
    zero = zero.view(-1, *[1] * (value.dim() - 1))
    return value ^ (zero > 1) if value.dtype == torch.bool else value - zero.to(value.dtype)


def _row_sums(y, dtype):
    return y.to(dtype).unsqueeze(-1).flatten(1).sum(1)
