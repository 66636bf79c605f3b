"""Narrowing the operands of products with weights. Sums, and all else, keep their dtypes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from unpadded.compiler.ir import Layout, Node, Rate, build
from unpadded.compiler.stage.loop import Loop

LEAST_SIDE = 4  # of a weight that is worth narrowing
_LEAST_SIDE_OF_A_GRADIENT = 16
MOST_TERMS = 2**17  # of an int8 product whose sum cannot overflow
_LARGEST_INT8 = 127  # and never -128, so that an operand can be negated
_LEAST_RANGE = 1e-30  # a row of zeros needs a scale too


def in_precision(loop: Loop, precision: str) -> Loop:
    def rule(node: Node) -> Node:
        if node.kind != "contract" or not node.dtype.is_floating_point or not can_be_narrow(node):
            return node
        left, right = (build.cast(arg, torch.float32) for arg in node.args)
        result = narrowed(left, right, *node.contraction)
        return build.cast(build.total(result, node.rate) if node.is_total else result, node.dtype)

    if (narrowed := PRECISIONS[precision]) is build.contract:
        return loop
    return loop.rewritten(partial(build.rewrite, rule=rule))


def can_be_narrow(product: Node) -> bool:
    (left, right), (_, m, k, n) = product.args, product.contraction
    if product.is_total:  # a weight's gradient, where each token adds one outer product
        is_outer = k == 1 and not product.domain and left.varies and right.varies
        return is_outer and min(m, n) >= _LEAST_SIDE_OF_A_GRADIENT
    return right.rate is Rate.WEIGHT < left.rate and min(k, n) >= LEAST_SIDE and k <= MOST_TERMS


def _in_bfloat16(left: Node, right: Node, groups: int, m: int, k: int, n: int) -> Node:
    left, right = (build.cast(arg, torch.bfloat16) for arg in (left, right))
    return build.contract(left, right, groups, m, k, n, torch.float32)


def _in_int8(left: Node, right: Node, groups: int, m: int, k: int, n: int) -> Node:
    """Each row of the left has a scale of its own, and so has each column of the right."""
    rows, row_scales = _quantized(left, groups * m, k)
    columns, column_scales = _quantized(build.transpose(right, groups, k, n), groups * n, k)
    right = build.transpose(columns, groups, n, k)
    result = build.cast(build.contract(rows, right, groups, m, k, n, torch.int32), torch.float32)
    for scales, strides in ((column_scales, [n, 0, 1]), (row_scales, [m, 1, 0])):
        result = build.apply("mul", result, build.view(scales, Layout.of([groups, m, n], strides)))
    return result


def _quantized(matrix: Node, rows: int, width: int) -> tuple[Node, Node]:
    """A matrix in int8, and for each row the value of a unit. A NaN makes that NaN."""
    least, units = (build.constant(x, rows, matrix.dtype) for x in (_LEAST_RANGE, _LARGEST_INT8))
    largest = build.reduce("amax", build.apply("abs", matrix), rows, width, 1)
    largest = build.apply("maximum", largest, least)
    factors = build.view(build.apply("div", units, largest), Layout.of([rows, width], [1, 0]))
    rounded = build.apply("round", build.apply("mul", matrix, factors))
    return build.cast(rounded, torch.int8), build.apply("div", largest, units)


PRECISIONS: dict[str, Callable[..., Node]] = {
    "float32": build.contract,
    "bfloat16": _in_bfloat16,
    "int8": _in_int8,
}
