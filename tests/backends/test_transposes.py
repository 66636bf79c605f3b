"""Nests that read across the order of memory, and so transpose in registers."""

import pytest
import torch

import unpadded as up


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int16, torch.int64, torch.bool]
)
@pytest.mark.parametrize("rows, columns", [(4, 4), (16, 32), (23, 9), (5, 70)])
def test_a_state_that_is_transposed_at_every_step(rows, columns, dtype):
    def step(x, state):
        tall, wide = state
        return torch.maximum(x.mT, wide), (torch.minimum(wide.mT, x), torch.maximum(tall, x).mT)

    def draw(*shape):
        return torch.randint(2 if dtype is torch.bool else 100, shape).to(dtype)

    xs, init = draw(2, 3, rows, columns), (draw(2, rows, columns), draw(2, columns, rows))
    ours, theirs = (up.scan(step, xs, init, backend=name) for name in ("native", "eager"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
