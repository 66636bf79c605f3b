"""Every operation of the IR in ONNX Runtime, against torch."""

import pytest
import torch

import unpadded as up
from export.roads import Model, as_onnx
from unpadded.compiler.ir.maps import MAPS

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
BINARY = {"add", "sub", "mul", "div", "fmod", "maximum", "minimum", "eq", "ne", "lt", "le"}
BINARY_FLOATS = BINARY | {"pow", "hypot", "atan2", "copysign"}
BITS = {name for name in MAPS if name.startswith("bitwise")}


def floats(a, b):
    names = MAPS.keys() - BITS - {"where", "lgamma"}
    return {name: MAPS[name](*[a, b][: 1 + (name in BINARY_FLOATS)]) for name in sorted(names)}


def integers(a, b):
    names = BINARY | BITS | {"neg", "abs"}
    b = {name: b.abs() if "shift" in name else b for name in names}
    unary = ("neg", "abs", "bitwise_not")
    return {n: MAPS[n](a) if n in unary else MAPS[n](a, b[n]) for n in sorted(names)}


def booleans(a, b):
    both = {
        "and": a & b,
        "or": a | b,
        "xor": a ^ b,
        "not": ~a,
        "where": a.where(b, ~a),
        "eq": a == b,
    }
    return both | {"any": a.any(1), "all": a.all(1), "count": a.sum(1), "float": a.float()}


def structure(a, b):
    m, index = a.view(-1, 2, 3), b.argmax(1, keepdim=True)
    return {
        "transposed": m.mT,
        "flipped": m.flip(2),
        "strided": a[:, 1::2] + m[:, 1],
        "windows": a.unfold(1, 3, 2),
        "diagonal": m[..., :2].diagonal(dim1=1, dim2=2),
        "joined": torch.cat([m, torch.ones_like(m[..., :1]), m * torch.arange(3)], 2),
        "product": m @ m.mT,
        "integer product": m.long() @ m.mT.long(),
        "reduced": m.prod(1) + m.amax(1) + m.amin(1),
        "gathered": a.gather(1, index),
        "scattered": a.scatter_add(1, index, b[:, :1]) + a.scatter(1, index, 7.0),
        "sorted": a.sort(1).values + a.cumsum(1),
    }


def reals(*shape):
    special = torch.tensor([0.0, 1e-6, -1e-6, 0.5, 1.5, 2.5, -2.5, 1.0, -1.0, 30.0, -30.0])
    values = 2 * torch.randn(shape)
    return values.where(torch.rand(shape) < 0.7, special[torch.randint(len(special), shape)])


def nonzero_integers(*shape, dtype=torch.int64):
    return (torch.randint(1, 12, shape) * (2 * torch.randint(2, shape) - 1)).to(dtype)


CASES = {
    "floats": (floats, reals),
    "int64": (integers, nonzero_integers),
    "int32": (integers, lambda *shape: nonzero_integers(*shape, dtype=torch.int32)),
    "booleans": (booleans, lambda *shape: torch.rand(shape) < 0.7),
    "structure": (structure, torch.randn),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c != "floats")) for c in CASES]
)
def test_operations(case):
    function, draw = CASES[case]
    model = Model(lambda _, *xs: up.scan(lambda x, _: (function(*x), None), xs, None)[0])
    graph, (a, b) = as_onnx(model, (draw(2, 3, 6), draw(2, 3, 6))), draw(2, 7, 9, 6)
    wanted, wrong = function(a.flatten(0, 1), b.flatten(0, 1)), []
    for (name, expected), found in zip(wanted.items(), graph(a, b), strict=True):
        floor = 0 if name in ("expm1", "log1p") else 1e-6
        if not torch.allclose(found.flatten(0, 1), expected, 2e-5, floor, equal_nan=True):
            wrong.append(name)
    assert wrong == []


def test_an_operation_that_onnx_lacks_is_named():
    def step(x, h):
        return h, x.lgamma()

    model = Model(lambda _, x: up.scan(step, x, x[:, 0])[1])
    with pytest.raises(Exception, match=r"(?s)step cannot be put in a graph.*lgamma, which ONNX"):
        as_onnx(model, (torch.ones(2, 3, 4),))
