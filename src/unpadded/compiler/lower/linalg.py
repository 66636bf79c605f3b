"""Linear algebra on a small matrix for each row, unrolled into vector operations.

These replace torch's functions before autograd sees them, so their gradients come with them. A
singular matrix gives NaN, and no error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, where

from unpadded.compiler.refusal import Refusal

MAX_ORDER = 32


def _identity(matrix: Tensor) -> Tensor:
    order = matrix.shape[-1]
    if matrix.dim() < 2 or matrix.shape[-2] != order or not matrix.is_floating_point():
        raise Refusal("does linear algebra on what is not a square matrix of floats")
    if not 0 < order <= MAX_ORDER:
        raise Refusal(
            f"factorises a matrix of order {order} for each row, and not 1 to {MAX_ORDER}"
        )
    return torch.eye(order, dtype=matrix.dtype, device=matrix.device)


def _eliminate(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting: the solution, and numbers whose product is the `det`."""
    order = len(_identity(matrix))
    batch = torch.broadcast_tensors(matrix[..., :1, :0], right[..., :1, :0])[0].shape[:-2]
    rest = torch.cat([matrix.expand(*batch, order, -1), right.expand(*batch, order, -1)], -1)
    rows, pivots = torch.arange(order, device=matrix.device)[:, None], []
    for at in range(order):
        best = rest[..., at:, :1].detach().abs().argmax(-2, keepdim=True) + at
        chosen = where(rows == best, rest, 0).sum(-2, keepdim=True)
        rest = where(rows == best, rest[..., at : at + 1, :], rest)
        pivot = chosen[..., :1]
        scaled = chosen[..., 1:] / where(pivot == 0, torch.nan, pivot)
        rest = where(rows == at, scaled, rest[..., 1:] - rest[..., :1] * scaled)
        pivots.append(where(best == at, pivot, -pivot)[..., 0])
    return rest, torch.cat(pivots, -1)


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return _solve(A.mT, B.mT).mT
    if B.dim() == 1 or B.shape == A.shape[:-1]:
        return _eliminate(A, B[..., None])[0][..., 0]
    return _eliminate(A, B)[0]


def _inverse(A: Tensor) -> Tensor:
    return _eliminate(A, _identity(A))[0]


def _solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    triangle = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    triangle = triangle + _identity(A) if unitriangular else triangle
    return _eliminate(triangle, B)[0] if left else _eliminate(triangle.mT, B.mT)[0].mT


def _slogdet(A: Tensor) -> Any:
    pivots = _eliminate(A, A[..., :0])[1]
    # After a pivot of zero, the later ones are NaN.
    is_singular = (pivots == 0).any(-1)
    sign = where(is_singular, 0, pivots.detach().sign().prod(-1))
    size = where(is_singular, -torch.inf, pivots.abs().log().sum(-1))
    return torch.return_types.linalg_slogdet((sign, size))  # type: ignore[attr-defined]


def _logdet(A: Tensor) -> Tensor:
    sign, size = _slogdet(A)
    logdet: Tensor = size + sign.log()
    return logdet


def _cholesky(A: Tensor, upper: bool = False) -> Tensor:
    if upper:
        return _cholesky(A.mT).mT
    order = len(_identity(A))
    # torch reads one triangle, but gives the gradient for a symmetric matrix.
    mean = (A + A.mT) / 2
    rest, columns = A.detach().tril() + (mean - mean.detach()), []
    for at in range(order):
        column = rest[..., :1] / rest[..., :1, :1].sqrt()
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
        columns.append(torch.nn.functional.pad(column, (0, 0, at, 0)))
    return torch.cat(columns, -1)


SMALL_MATRICES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.linalg.solve: _solve,
    torch.linalg.solve_triangular: _solve_triangular,
    torch.linalg.cholesky: _cholesky,
    torch.linalg.slogdet: _slogdet,
    **dict.fromkeys((torch.linalg.inv, torch.inverse, Tensor.inverse), _inverse),
    **dict.fromkeys((torch.logdet, Tensor.logdet), _logdet),
}
# Those that torch refuses a singular matrix in, or one that is not positive definite.
RAISING = {f for f, ours in SMALL_MATRICES.items() if ours in (_solve, _inverse, _cholesky)}
