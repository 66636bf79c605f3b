"""One sequence, with the columns of its products shared among threads."""

import pytest
import torch

import unpadded as up
from backends.harness import threads
from benchmarks.cells import LSTM


def results(cell, xs, backend):
    ys, _ = up.scan(cell, xs, cell.init_state(1, torch.float32), backend=backend)
    return ys, *torch.autograd.grad(ys.square().sum(), [xs, *cell.parameters()])


@pytest.mark.parametrize("count", [2, 3, 20])
def test_a_team_of_any_size_gives_the_bits_of_one_thread(count):
    cell, xs = LSTM(72, 200), torch.randn(1, 40, 72, requires_grad=True)
    with threads(1):
        alone = results(cell, xs, "native")
    with threads(count):
        shared = results(cell, xs, "native")
    assert all(map(torch.equal, alone, shared))
    torch.testing.assert_close(shared, results(cell, xs, "eager"), rtol=1e-4, atol=1e-4)
