"""Cells from fourteen papers, on every backend."""

from functools import partial

import pytest
import torch

import unpadded as up
from benchmarks.cells import CELLS
from reference import BACKENDS, LENGTHS, assert_matches_reference, map_leaves

pytestmark = [pytest.mark.parametrize("backend", BACKENDS), pytest.mark.parametrize("name", CELLS)]


def inputs_for(cell, lengths, dtype):
    def sequences(tokens):
        return up.Ragged.from_lengths(tokens.requires_grad_(tokens.is_floating_point()), lengths)

    def jittered(state):
        return (state + 0.1 * torch.rand_like(state)).requires_grad_()

    tokens = cell.make_inputs(sum(lengths), dtype, torch.default_generator)
    return map_leaves(sequences, tokens), map_leaves(jittered, cell.init_state(len(lengths), dtype))


def leaky(cell, x, state, keep):
    return cell(x, map_leaves(lambda t: t * keep.view(-1, *[1] * (t.dim() - 1)), state))


def test_cell_matches_the_loop_in_float64(name, backend):
    cell = CELLS[name](13, 24).double()
    for lengths, reverse in [(LENGTHS, False), ([4, 11, 1], True), ([5], False)]:
        xs, init = inputs_for(cell, lengths, torch.float64)
        assert_matches_reference(cell, xs, init, backend=backend, reverse=reverse)


def test_cell_with_a_static_input_matches_the_loop_in_float32(name, backend):
    cell, lengths = CELLS[name](32, 32), [7, 24, 1, 12, 12, 3, 5, 2, 8, 1, 4, 6, 9, 2, 3]
    xs, init = inputs_for(cell, lengths, torch.float32)
    keep = torch.linspace(0.7, 1, len(lengths), requires_grad=True)
    weights = dict(cell.named_parameters())
    step = partial(leaky, cell)
    assert_matches_reference(step, xs, init, backend=backend, static=keep, weights=weights)
