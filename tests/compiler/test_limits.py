"""Long steps compile, and those past a limit are refused early."""

import pytest
import torch

import unpadded as up
from reference import assert_matches_reference, ragged, randn
from unpadded.compiler.ir import Rate, build
from unpadded.compiler.record import observer
from unpadded.compiler.stage.linear import summed

LENGTHS = (2, 1)


def runge_kutta(slope, substeps):
    def step(x, h):
        dt = 1 / substeps
        for _ in range(substeps):
            a = slope(h)
            b = slope(h + dt / 2 * a)
            c = slope(h + dt / 2 * b)
            h = h + dt / 6 * (a + 2 * b + 2 * c + slope(h + dt * c))
        return None, (h + x).tanh()

    return step


@pytest.mark.parametrize(("backend", "substeps"), [("torch", 20), ("native", 3)])
def test_unrolled_solver_compiles(backend, substeps):
    w = randn(4, 4)
    step = runge_kutta(lambda h: (h @ w).tanh(), substeps)
    xs = ragged(4, lengths=LENGTHS)
    assert_matches_reference(step, xs, randn(2, 4), backend=backend, weights=[w])


def test_sum_moves_through_a_chain_deeper_than_pythons_stack():
    start = node = build.placeholder("gradient", 1, torch.float32, Rate.TOKEN)
    for _ in range(3000):
        node = build.apply("neg", node)
    node = summed(node, Rate.WEIGHT, ())
    for _ in range(3000):
        (node,) = node.args
    assert node is build.total(start, Rate.WEIGHT)


def test_recording_stops_at_the_limit_on_ops(monkeypatch):
    monkeypatch.setattr(observer, "MAX_OPS", 100)
    finished = []

    def step(x, h):
        for _ in range(200):
            h = h.sin()
        finished.append(True)
        return None, h

    with pytest.raises(up.CompileError, match="more than the limit of 100 ops"):
        up.scan(step, ragged(4, lengths=LENGTHS), randn(2, 4), backend="native")
    assert not finished


@pytest.mark.parametrize(
    ("op", "shape", "message"),
    [
        (lambda x: x.topk(2).values, (50_000,), "sorts 50000 values"),
        (torch.linalg.inv, (33, 33), "a matrix of order 33"),
    ],
)
def test_refusal_names_its_cause(op, shape, message):
    with pytest.raises(up.CompileError, match=message):
        up.scan(lambda x, h: (op(x), h), torch.randn(1, 2, *shape), randn(1), backend="torch")
