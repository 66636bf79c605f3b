"""Pooling, resizing, transposed convolution, losses and linear algebra, inside the loop."""

import math

import pytest
import torch
import torch.nn.functional as F

from op_tables import assert_rows_match, floats, in_groups, integers, weight
from reference import COMPILED

OPERANDS = {
    "a": floats(3),
    "b": floats(3),
    "label": integers(between=(0, 3)),
    "line": floats(2, 5),
    "image": floats(2, 3, 4),
    "matrix": floats(3, 3),
    "sides": floats(3, 2),
    "taps": weight(2, 3, 3),
    "kernel": weight(2, 1, 2, 3),
    "bias": weight(2),
    "w": weight(3, 3),
}


def definite(matrix):
    return matrix @ matrix.mT + torch.eye(3)


def pivoted(matrix):
    """Far from singular, but with zeros on its diagonal."""
    return (0.3 * matrix.tanh() + torch.eye(3).roll(1, 0)) * (1 - torch.eye(3))


def eigenvalue_filter(a, w):
    values, vectors = torch.linalg.eigh(w + w.T)
    return (a @ vectors * values.tanh()) @ vectors.T


POOLING = {
    "avg_pool1d": lambda line: F.avg_pool1d(line, 3, 2, 1, count_include_pad=False),
    "avg_pool2d": lambda image: F.avg_pool2d(image, (2, 3), 2, ceil_mode=True),
    "avg_pool_with_gaps": lambda image: F.avg_pool2d(image, 1, 2, divisor_override=3),
    "adaptive_avg_pool": lambda image: F.adaptive_avg_pool2d(image, (2, 3)),
    "nearest": lambda image: F.interpolate(image, scale_factor=(2, 0.5)),
}
MAX_POOLING = {
    "max_pool1d": lambda line: F.max_pool1d(line, 2, ceil_mode=True),
    "max_pool2d": lambda image: F.max_pool2d(image, 2, 1, 1),
    "max_pool3d": lambda image: F.max_pool3d(image[:, None], (2, 1, 3), 2, (1, 0, 1)),
    "max_pool_with_ties": lambda image: F.max_pool2d(image - image.detach(), 3, 2, 1),
    "max_pool_indices": lambda image: F.max_pool2d(image, 2, (1, 2), 1, (2, 1), True, True)[1],
}
LAYERS = {
    "linear": lambda line: F.interpolate(line, 7, mode="linear", align_corners=True),
    "bilinear": lambda image: F.interpolate(image, (4, 7), mode="bilinear"),
    "conv_transpose1d": lambda line, taps: F.conv_transpose1d(line, taps, None, 2, 1, dilation=2),
    "conv_transpose2d": lambda image, kernel, bias: F.conv_transpose2d(
        image, kernel, bias, stride=2, output_padding=(1, 0), groups=2
    ),
    "cross_entropy": lambda a, label: F.cross_entropy(a, label, reduction="none", ignore_index=1),
    "cdist": lambda matrix, w: torch.cdist(matrix, w) + torch.cdist(matrix, matrix, p=1),
    "huber": lambda a, b: F.huber_loss(a, b, reduction="none"),
    "searchsorted": lambda a, b: torch.searchsorted(a.sort().values, b, right=True),
    "integer_that_wraps": lambda label: label.int() * 2654435761,
}
ON_ROWS = {
    "solve": lambda matrix, sides: torch.linalg.solve(pivoted(matrix), sides),
    "solve_for_vectors": lambda matrix, a: torch.linalg.solve(pivoted(matrix), a),
    "solve_by_a_weight": lambda w, sides: torch.linalg.solve(definite(w), sides.mT, left=False),
    "slogdet": lambda matrix: torch.mul(
        *torch.linalg.slogdet(pivoted(matrix) * matrix[:, :1].sign())
    ),
    "cholesky": lambda matrix: torch.linalg.cholesky(definite(matrix) + matrix.triu(1)),
    "solve_triangular": lambda matrix, sides: torch.linalg.solve_triangular(
        matrix, sides, upper=False, unitriangular=True
    ),
}
ON_WEIGHTS = {
    "tied_exponential": lambda a, w: (a @ (w - w.T).matrix_exp()).tanh() @ w,
    "inverse": lambda a, w: a @ torch.linalg.inv(definite(w)),
    "one_result_of_two": lambda a, w: a @ torch.linalg.qr(w).Q,
    "both_results": eigenvalue_filter,
    "spectral_norm": lambda a, w: a @ (w / torch.linalg.matrix_norm(w, 2)),
}


@pytest.mark.parametrize("backend", COMPILED)
@in_groups(POOLING | MAX_POOLING | ON_ROWS | LAYERS | ON_WEIGHTS)
def test_op_matches_torch(rows, backend):
    assert_rows_match(rows, OPERANDS, backend)


def test_infinity_reaches_only_the_windows_that_hold_it():
    assert_rows_match(POOLING, OPERANDS, "torch", values=(0, 1, -2, 3, 0.5, math.inf))
