"""Packing weights ahead of time, as a rewrite of a loop. The result computes the same values."""

from __future__ import annotations

from functools import partial

import torch

from unpadded.backends.cpu.plan.memory import round_up
from unpadded.backends.cpu.plan.normalize import is_for_gemm, padded
from unpadded.backends.cpu.runtime.gemm import panel_width
from unpadded.backends.cpu.runtime.multiply_add import multiplies_unsigned_bytes
from unpadded.backends.cpu.target import Target
from unpadded.compiler.ir import Layout, Node, build
from unpadded.compiler.ir.layout import row_major
from unpadded.compiler.stage import Loop


def with_panels(loop: Loop, target: Target) -> Loop:
    """Afterwards the right operand of each `gemm` is a view of the panels that it reads."""

    def rule(node: Node) -> Node:
        is_gemm = node.kind == "contract" and node.varies and is_for_gemm(node)
        return _on_panels(node, target) if is_gemm else node

    return loop.rewritten(partial(build.rewrite, rule=rule))


def _on_panels(product: Node, target: Target) -> Node:
    (left, right), (groups, m, k, n) = product.args, product.contraction
    width = panel_width(target, product.dtype.itemsize)
    terms = product.dtype.itemsize // right.dtype.itemsize  # in a word
    depth, columns = round_up(k, terms), round_up(n, width)
    left = padded(left, groups * m, depth)
    right = padded(padded(right, groups * k, columns), groups, depth * columns)

    shape = (groups, depth // terms, terms, columns // width, width)
    panels = build.apply("copy", _permuted(right, shape, (0, 3, 1, 4, 2)))
    packed = _permuted(panels, tuple(shape[axis] for axis in (0, 3, 1, 4, 2)), (0, 2, 4, 1, 3))
    multiply = partial(build.contract, right=packed, groups=groups, m=m, k=depth, n=columns)
    if product.dtype is torch.int32 and multiplies_unsigned_bytes(target):
        lift = build.constant(128, left.size, torch.uint8)
        lifted = build.apply("add", build.cast(left, torch.uint8), lift)
        totals = build.reduce("sum", build.cast(right, torch.int32), groups, depth, columns)
        excess = build.apply("mul", totals, build.constant(128, totals.size, torch.int32))
        result = build.columns(multiply(lifted, dtype=product.dtype), groups * m, 0, n)
        excess = build.view(excess, Layout.of([groups, m, n], [columns, 0, 1]))
        return build.apply("sub", result, excess)
    return build.columns(multiply(left, dtype=product.dtype), groups * m, 0, n)


def _permuted(node: Node, shape: tuple[int, ...], axes: tuple[int, ...]) -> Node:
    strides = row_major(shape)
    return build.view(node, Layout.of([shape[at] for at in axes], [strides[at] for at in axes]))
