"""Complex numbers inside a step. Each row's result is compared as its two parts."""

import pytest
import torch

from op_tables import assert_rows_match, floats, in_groups, integers, weight

OPERANDS = {
    "a": floats(5, 2),
    "b": floats(5, 2),
    "r": floats(5, between=(0.5, 2)),
    "m": floats(3, 3, 2),
    "i": integers(4, between=(0, 5)),
    "w": weight(5, 3, 2),
    "v": weight(3, 3, 2),
}


def z(pairs):
    return torch.view_as_complex(pairs.contiguous())


def written(a, b):
    out = z(a).clone()
    out[:, 1:3] = z(b)[:, :2].conj()
    out.imag[:, 0] = 2
    return out.mul_(z(b)).add_(1j)


def assigned(a, b, i):
    out = z(a).clone()
    out[torch.arange(len(a)), i[:, 0]] = z(b)[:, 0]
    return out


def positive(m):
    return z(m) @ z(m).mH + torch.eye(3)


CORE = {
    "arithmetic": lambda a, b, r: z(a) * z(b) - z(b) / z(a) + r * (1 - 2j) - (2 - z(a)) / r,
    "conj": lambda a, b: z(a).conj() * z(b) + z(b).conj().imag + z(a).conj_physical(),
    "polar": lambda a, r: torch.polar(r, z(a).angle()) + torch.complex(z(a).abs(), r).exp(),
    "product": lambda a, w: (z(a) @ z(w)).conj() @ z(w).mH,
    "in place": written,
    "scatter": lambda a, b, i: z(a).scatter(1, i[:, :1], z(b)[:, :1]).scatter(1, i[:, 1:2], 2j),
    "assigned": assigned,
    "fourier": lambda r: torch.fft.irfft(torch.fft.rfft(r, 8) ** 2, norm="ortho"),
}
OTHERS = {
    **{
        name: (lambda f: lambda a: f(z(a)))(getattr(torch, name))
        for name in (
            *("sqrt", "rsqrt", "log", "log2", "log1p", "expm1", "sgn", "reciprocal", "sigmoid"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "square", "neg", "isfinite"),
        )
    },
    "pow": lambda a, b, r: z(a) ** 3 + z(a) ** -2 + z(a) ** 0.3 + z(a) ** z(b) + 2 ** z(b) + r**1j,
    "scaled": lambda a, b: torch.add(z(a), z(b), alpha=2j) / (1 + 1j) + z(a).lerp(z(b), 0.3),
    "sums": lambda a: z(a).sum(1, True) + z(a).mean(1, True) + z(a).cumsum(1),
    "products": lambda a: z(a).prod(1, True) + z(a).cumprod(1),
    "norms": lambda a: z(a).norm(dim=1) + z(a).var(1) + z(a).std(1),
    "moves": lambda a, b: torch.cat([z(a).flip(1), z(b).roll(2, 1)], 1).repeat(1, 2)[:, ::3],
    "indices": lambda a, i: z(a).gather(1, i) + z(a)[:, [0, 2, 2, 4]],
    "where": lambda a, b, r: torch.where((r > 1) | (z(a) == z(b)), z(a), r + 0j).masked_fill(
        r > 1.8, 1j
    ),
    "casts": lambda a, r: r.to(torch.complex128) * z(a) + torch.tensor([1j, 2, 3, 4, 5j]),
    "einsum": lambda m, v: torch.einsum("bij,jk->bik", z(m), z(v)).tril() @ z(m).mH,
    "linear": lambda a, w: torch.nn.functional.linear(z(a), z(w).T, z(w)[0]),
    "weights alone": lambda m, v: z(m) @ torch.linalg.inv(z(v)) @ torch.fft.fft(z(v)).asin(),
    "solve": lambda m: torch.linalg.solve(positive(m), z(m)) * z(m).det()[:, None, None],
    "cholesky": lambda m: z(m).cholesky_solve(torch.linalg.cholesky(positive(m))),
    "fft2": lambda m: torch.fft.ifft2(torch.fft.fft2(z(m)) * torch.fft.fft2(m[..., 0])),
    "rfft2": lambda m: torch.fft.irfft2(torch.fft.rfft2(m).conj(), s=(3, 3)),
}


def as_pairs(op):
    def paired(**operands):
        y = op(**operands)
        return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y

    paired.__wrapped__ = op
    return paired


def assert_complex_rows_match(rows, backend):
    assert_rows_match({name: as_pairs(op) for name, op in rows.items()}, OPERANDS, backend)


def test_complex_ops_match_torch():
    assert_complex_rows_match(CORE, "torch")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "native"])
@in_groups(CORE | OTHERS)
def test_rarer_complex_ops_match_torch(rows, backend):
    assert_complex_rows_match(rows, backend)
