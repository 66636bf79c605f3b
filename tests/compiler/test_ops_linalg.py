"""Small linear algebra, torch's recurrent layers and torch.func, inside a step."""

import pytest
import torch
from torch import func, linalg, nn

import unpadded as up
from op_tables import assert_rows_match, floats, in_groups, weight
from reference import LENGTHS, assert_matches_reference, ragged, randn

OPERANDS = {"a": floats(3, 3), "b": floats(3, 2), "x": floats(3), "w": weight(3, 3)}


def positive(a):
    return a @ a.mT + torch.eye(3)


def heavy(a):
    return a + 4 * torch.eye(3)


def loss(w, x):
    return (x @ w).tanh().square().sum()


CORE = {
    "det": lambda a: a.det(),
    "cholesky_ex": lambda a: tuple(linalg.cholesky_ex(positive(a))),
    "cholesky_solve": lambda a, b: b.cholesky_solve(heavy(a) - a.detach().triu(1)),
    "jacrev": lambda x, w: torch.vmap(func.jacrev(lambda v: (v @ w).tanh()))(x),
    "grad of a weight": lambda x, w: torch.vmap(func.grad(loss), (None, 0))(w, x),
}
OTHERS = {
    "slogdet": lambda a: (*a.slogdet(), *linalg.slogdet(-a), positive(a).logdet()),
    "info": lambda a: linalg.cholesky_ex(a + a.mT + 2 * torch.eye(3)).info,
    "upper": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(positive(a), upper=True), True),
    "cholesky_inverse": lambda a: torch.cholesky_inverse(linalg.cholesky(positive(a))),
    "inv_ex": lambda a: tuple(linalg.inv_ex(heavy(a))),
    "solve_ex": lambda a, x: tuple(linalg.solve_ex(heavy(a), x)),
    "lower": lambda a, b: linalg.solve_triangular(heavy(a), b, upper=False),
    "right": lambda a, b: linalg.solve_triangular(heavy(a), b.mT, upper=True, left=False),
    "unit": lambda a, b: linalg.solve_triangular(a, b, upper=True, unitriangular=True),
    "triangular_solve": lambda a, b: b.triangular_solve(heavy(a), transpose=True)[0],
    "factor of a weight": lambda w, b: b.cholesky_solve(linalg.cholesky_ex(positive(w)).L),
    "singular det": lambda a: (a * torch.tensor([0, 1, 1])).det(),
    "digamma": lambda x: ((3 * x).digamma(), x.exp().lgamma()),
    "grad": lambda x, w: func.grad(lambda v: loss(w, v))(x),
    "vjp": lambda x, w: func.vjp(lambda v: (v @ w).sin(), x)[1](x)[0],
    "jvp": lambda x, w: func.jvp(lambda v: (v @ w).sin(), (x,), (x.cos(),))[1],
    "jacfwd": lambda x, w: torch.vmap(func.jacfwd(lambda v: (v @ w).tanh() * v))(x),
    "hessian": lambda x, w: torch.vmap(func.hessian(lambda v: loss(w, v)))(x),
    "vmap of a weight": lambda x, w: torch.vmap(lambda row: x @ row, out_dims=1)(w),
    "solve under vmap": lambda a, x: torch.vmap(linalg.solve)(heavy(a), x),
    "grad of logdet": lambda a, w: func.grad(lambda m: (positive(m) + w.det() ** 2).logdet().sum())(
        a
    ),
}


def test_matrix_functions_and_transforms_match_torch():
    assert_rows_match(CORE, OPERANDS, "torch")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("backend", ["torch", "native"])
@in_groups(CORE | OTHERS)
def test_rarer_ones_match_torch(rows, backend):
    assert_rows_match(rows, OPERANDS, backend)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2}),
        pytest.param(nn.LSTM, {"proj_size": 2, "bias": False}, marks=pytest.mark.slow),
        pytest.param(nn.GRU, {"bidirectional": True, "num_layers": 2}, marks=pytest.mark.slow),
        pytest.param(nn.RNN, {"nonlinearity": "relu"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_torchs_layer_on_one_token(kind, options):
    layer, xs = kind(3, 4, batch_first=True, **options), ragged(3, dtype=torch.float32)
    hx = layer(torch.zeros(len(LENGTHS), 1, 3))[1]
    init = [
        randn(*h.transpose(0, 1).shape, dtype=h.dtype) for h in (hx if kind is nn.LSTM else [hx])
    ]

    def step(x, state):
        hx = [h.transpose(0, 1).contiguous() for h in state]
        y, hx = layer(x[:, None], hx if kind is nn.LSTM else hx[0])
        return y[:, 0], [h.transpose(0, 1) for h in (hx if kind is nn.LSTM else [hx])]

    assert_matches_reference(step, xs, init, backend="native", weights=[*layer.parameters()])


def test_checked_factorisation_raises_as_torch_does():
    def step(x, h):
        return linalg.cholesky_ex(x, check_errors=True).L, h

    xs = torch.eye(2).repeat(2, 3, 1, 1)
    xs[1, 2] = 0
    with pytest.raises(linalg.LinAlgError):
        up.scan(step, xs, None, backend="torch")
