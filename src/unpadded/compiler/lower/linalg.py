"""Linear algebra on a small matrix for each row, unrolled into vector operations.

These replace torch's functions before autograd sees them, so their gradients come with them. A
singular matrix gives NaN, and no error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, where

from unpadded.compiler.refusal import Refusal

MAX_ORDER = 32
_RESULTS: Any = torch.return_types


def _identity(matrix: Tensor) -> Tensor:
    order = matrix.shape[-1]
    is_square = matrix.dim() >= 2 and matrix.shape[-2] == order
    if not (is_square and (matrix.is_floating_point() or matrix.is_complex())):
        raise Refusal("does linear algebra on what is not a square matrix of floats")
    if not 0 < order <= MAX_ORDER:
        raise Refusal(
            f"factorises a matrix of order {order} for each row, and not 1 to {MAX_ORDER}"
        )
    return torch.eye(order, dtype=matrix.dtype, device=matrix.device)


def _first(failures: Sequence[Tensor]) -> Tensor:
    """LAPACK's `info`: the number of the first pivot that fails, from 1, or else 0."""
    info = torch.zeros_like(failures[0], dtype=torch.int32)
    for number, has_failed in reversed(list(enumerate(failures, 1))):
        info = where(has_failed, number, info)
    return info


def _eliminate(
    matrix: Tensor, right: Tensor, for_zero: float = torch.nan
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Gauss-Jordan with partial pivoting, which adds `for_zero` to a pivot of zero.

    It gives the solution, numbers whose product is the determinant, and `info`.
    """
    order = len(_identity(matrix))
    batch = torch.broadcast_tensors(matrix[..., :1, :0], right[..., :1, :0])[0].shape[:-2]
    rest = torch.cat([matrix.expand(*batch, order, -1), right.expand(*batch, order, -1)], -1)
    rows, pivots, zeros = torch.arange(order, device=matrix.device)[:, None], [], []
    for at in range(order):
        best = rest[..., at:, :1].detach().abs().argmax(-2, keepdim=True) + at
        chosen = where(rows == best, rest, 0).sum(-2, keepdim=True)
        rest = where(rows == best, rest[..., at : at + 1, :], rest)
        pivot = chosen[..., :1]
        zeros.append(pivot[..., 0, 0] == 0)
        pivot = where(pivot == 0, pivot + for_zero, pivot)
        scaled = chosen[..., 1:] / pivot
        rest = where(rows == at, scaled, rest[..., 1:] - rest[..., :1] * scaled)
        pivots.append(where(best == at, pivot, -pivot)[..., 0, 0])
    return rest, pivots, _first(zeros)


def _solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = left and (B.dim() == 1 or B.shape == A.shape[:-1])
    matrix, right = (A, B[..., None] if is_vector else B) if left else (A.mT, B.mT)
    solution, _, info = _eliminate(matrix, right)
    solution = solution[..., 0] if is_vector else solution if left else solution.mT
    if info.shape != A.shape[:-2]:
        info = _eliminate(matrix, matrix[..., :0])[2]
    return _RESULTS.linalg_solve_ex((solution, info))


def _inverse_ex(A: Tensor, *, check_errors: bool = False) -> Any:
    inverse, _, info = _eliminate(A, _identity(A))
    return _RESULTS.linalg_inv_ex((inverse, info))


def _solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        backwards = A.flip(-2, -1), B.flip(-2)
        return _solve_triangular(*backwards, upper=False, unitriangular=unitriangular).flip(-2)
    rest, solved = torch.broadcast_tensors(A[..., :1], B)[1], []
    for at in range(len(_identity(A))):
        row, column = rest[..., :1, :], A[..., at:, at : at + 1]
        solved.append(row if unitriangular else row / column[..., :1, :])
        rest = rest[..., 1:, :] - column[..., 1:, :] * solved[-1]
    return torch.cat(solved, -2)


def _triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> Any:
    matrix = A.mT if transpose else A
    found = _solve_triangular(matrix, input, upper=upper != transpose, unitriangular=unitriangular)
    return _RESULTS.triangular_solve((found, A.expand(*found.shape[:-2], -1, -1).clone()))


def _det(A: Tensor) -> Tensor:
    # A singular matrix has a gradient too, which is nearly that of its neighbour.
    _, pivots, info = _eliminate(A, A[..., :0], torch.finfo(A.dtype).eps)
    det = reduce(torch.mul, pivots)
    return where(info > 0, det - det.detach(), det)


def _slogdet(A: Tensor) -> Any:
    _, pivots, info = _eliminate(A, A[..., :0])
    sign = reduce(torch.mul, [(p if p.is_complex() else p.detach()).sgn() for p in pivots])
    size = torch.stack(pivots, -1).abs().log().sum(-1)
    return _RESULTS.linalg_slogdet((where(info > 0, 0, sign), where(info > 0, -torch.inf, size)))


def _logdet(A: Tensor) -> Tensor:
    sign, size = _slogdet(A)
    logdet: Tensor = size + sign.log()
    return logdet


def _cholesky_ex(A: Tensor, upper: bool = False, *, check_errors: bool = False) -> Any:
    order, A = len(_identity(A)), A.mH if upper else A
    # torch reads one triangle, but gives the gradient for a symmetric matrix.
    mean = (A + A.mH) / 2
    rest, columns, failures = A.detach().tril() + (mean - mean.detach()), [], []
    for at in range(order):
        pivot = rest[..., :1, :1].real
        failures.append(~(pivot[..., 0, 0] > 0))
        column = rest[..., :1] / pivot.sqrt()
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mH
        columns.append(torch.nn.functional.pad(column, (0, 0, at, 0)))
    lower = torch.cat(columns, -1)
    return _RESULTS.linalg_cholesky_ex((lower.mH if upper else lower, _first(failures)))


def _cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    # torch reads one triangle, but gives the gradient for a full matrix.
    factor = input2.mH if upper else input2
    half = _solve_triangular(factor, input, upper=False)
    solution = _solve_triangular(factor.mH, half, upper=True)
    if not factor.requires_grad:
        return solution
    zeros, fixed = (factor - factor.detach()).triu(1), factor.detach().tril()
    change = (zeros @ fixed.mH + fixed @ zeros.mH) @ solution.detach()
    return solution - _cholesky_solve(change, fixed)


def _cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(_identity(input), input, upper)


def _spellings(name: str) -> list[Callable[..., Any]]:
    return [getattr(owner, name) for owner in (torch.linalg, torch, Tensor) if hasattr(owner, name)]


# Each gives its result, and LAPACK's `info`. Without the suffix, torch raises unless that is 0.
_WITH_INFO: dict[str, Callable[..., Any]] = {
    "solve": _solve_ex,
    "inv": _inverse_ex,
    "cholesky": _cholesky_ex,
}
_BY_NAME: dict[str, Callable[..., Any]] = {
    **{f"{name}_ex": ours for name, ours in _WITH_INFO.items()},
    "solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
    "det": _det,
    "slogdet": _slogdet,
    "logdet": _logdet,
}
SMALL_MATRICES = {f: ours for name, ours in _BY_NAME.items() for f in _spellings(name)}
RAISING: dict[Callable[..., Any], Callable[..., Any]] = {
    f: ours
    for name, ours in (_WITH_INFO | {"inverse": _inverse_ex}).items()
    for f in _spellings(name)
}
