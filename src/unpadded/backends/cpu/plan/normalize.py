"""Rewriting a loop into the forms that native code has a direct way to compute."""

from __future__ import annotations

import torch

from unpadded.backends.cpu.plan.in_place import is_update
from unpadded.compiler.ir import Layout, Node, Rate, build
from unpadded.compiler.ir.layout import common_shape
from unpadded.compiler.stage import Loop

_NARROWEST_PRODUCT = 4  # below this many columns, dot products beat a mostly empty panel
_WIDE_PRODUCT = 128  # columns that repay copying the left operand, so that its terms lie together
_NARROW_TOTAL = 16
_LARGE_WEIGHT = 2**8  # elements that repay a torch op ahead of the kernel
_SMALL_TABLE = 2**18  # elements; a larger table's copies in float64 would cost more than the loop


def normalize(loop: Loop) -> Loop:
    """Afterwards:

    - A state is read only by its own copy, so the next state can overwrite it in place. That
      leaves out the states that are changed by updates.
    - Every `contract` is one for `gemm`, on operands in the kernel's own memory.
    - A view is directly on its data, and all the arguments of a map fit one loop nest.
    - Each saved value is computed once, and so can be computed straight into its place.
    """
    in_own_memory = set(loop.saved) if loop.is_backward else set()
    pairs = zip(loop.states, loop.next_states, strict=True)
    copied = {state for state, following in pairs if not is_update(following)}

    def operand(node: Node, shape: tuple[int, int, int], is_vector: bool = False) -> Node:
        source, layout = node.window
        strides = layout.strides_over(shape)
        is_own = source in in_own_memory or (source.varies and source.kind != "input")
        if is_own and strides and (not is_vector or strides[2] == 1):
            return node
        return _copy(node)

    def rule(node: Node) -> Node:
        if node in copied:
            return _copy(node)
        if not any(arg.varies for arg in (node, *node.args)):
            return node
        if node.kind == "view" and node.args[0].kind == "view":
            return build.view(_copy(node.args[0]), node.layout)
        if node.kind == "view" and _is_outer_product(node.args[0]) and node.size == node.base.size:
            # Reordering its small operands is free, and lets it join the nest of its user.
            operands = [build.view(arg, node.layout) for arg in node.base.args]
            if all(operand.window[0] is operand.base for operand in operands):
                return _fit_arguments(build.apply("mul", *operands))
        if node.kind == "contract":
            return product(node)
        if node.kind == "scatter" and node.is_total and node.size <= _SMALL_TABLE:
            return _summed_in_float64(node)
        return _fit_arguments(node)

    def product(node: Node) -> Node:
        (left, right), (groups, m, k, n) = node.args, node.contraction
        if node.is_total and min(m, n) == 1:
            return _fit_arguments(build.total(elementwise(node), node.rate))
        if node.is_total and n < min(m, _NARROW_TOTAL):
            left, right = build.transpose(right, groups, k, n), build.transpose(left, groups, m, k)
            swapped = build.contract(settled(left), settled(right), groups, n, k, m)
            return build.transpose(product(build.total(swapped, node.rate)), groups, n, m)
        if node.is_total:
            left, right = (build.spread(arg, node.domain) for arg in node.args)
            operands = operand(left, (groups, m, k)), operand(right, (groups, k, n), is_vector=True)
            return build.with_args(node, operands)
        if node.is_widening and k % 2:  # a word holds two terms
            left, right = (
                padded(left, groups * m, k + 1),
                padded(right.args[0], groups, (k + 1) * n),
            )
            right = build.cast(right, left.dtype)
            return product(build.contract(left, right, groups, m, k + 1, n, node.dtype))
        if is_for_gemm(node):
            wants_rows = node.is_widening or n >= _WIDE_PRODUCT
            return build.with_args(node, [operand(left, (groups, m, k), wants_rows), right])
        return elementwise(node)

    def elementwise(node: Node) -> Node:
        """In the order that the larger operand lies in memory, to share that one's loop nest."""
        groups, m, k, n = node.contraction
        # Each order has the terms as `[outer, k, inner]`, and the strides of both operands.
        orders = [
            ((groups * m, k, n), [groups, m, k, n], [m * k, k, 1, 0], [k * n, 0, n, 1]),
            ((groups * m * n, k, 1), [groups, m, n, k], [m * k, k, 0, 1], [k * n, 0, 1, n]),
            ((groups, k, m * n), [groups, k, m, n], [m * k, 1, k, 0], [k * n, n, 0, 1]),
        ]
        choices = [
            (
                [
                    build.view(a, Layout.of(shape, s))
                    for a, s in zip(node.args, strides, strict=True)
                ],
                sums,
            )
            for sums, shape, *strides in orders
        ]
        factors, sums = min(choices, key=lambda choice: all(n.kind == "view" for n in choice[0]))
        terms = _fit_arguments(build.apply("mul", *map(settled, factors)))
        return _fit_arguments(build.reduce("sum", terms, *sums))

    def settled(node: Node) -> Node:
        return rule(node) if node.kind == "view" else node

    def results(roots: list[Node]) -> list[Node]:
        rewritten, stored = build.rewrite(roots, rule), len(roots) - len(loop.stored)
        for at in range(stored, len(roots)):
            while rewritten[at].kind in ("input", "view") or rewritten[at] in rewritten[stored:at]:
                rewritten[at] = _copy(rewritten[at])
        return rewritten

    return loop.rewritten(results)


def is_for_gemm(product: Node) -> bool:
    _, _, k, n = product.contraction
    is_matrix = product.args[1].rate <= Rate.WEIGHT and k > 1 and n >= _NARROWEST_PRODUCT
    return is_matrix and (product.dtype.is_floating_point or product.is_widening)


def padded(matrix: Node, rows: int, width: int) -> Node:
    return build.concat([matrix, build.constant(0, rows * width - matrix.size, matrix.dtype)], rows)


def _is_outer_product(node: Node) -> bool:
    return node.is_map("mul") and all(arg.base.size < node.size for arg in node.args)


def _summed_in_float64(table: Node) -> Node:
    """A row of a table may be added to by every token, which float32 has too few digits for."""
    (values, index), inner = table.args, table.scatter.inner
    values = _fit_arguments(build.cast(values, torch.float64))
    wide = build.scatter("sum", values, index, table.size // inner, inner)
    return build.cast(_fit_arguments(build.total(wide, table.rate)), table.dtype)


def _copy(node: Node) -> Node:
    return build.apply("copy", node) if node.varies else build.for_each_token(node)


def _fit_arguments(node: Node) -> Node:
    """Copies each argument whose window cannot be walked by the same loops as the rest."""
    if node.kind == "gather":
        source, index = node.args
        is_in_memory = source.kind != "view" if source.varies else source.kind != "constant"
        return build.with_args(node, [source if is_in_memory else _copy(source), index])
    if node.kind == "scatter":
        values, index, *rest = node.args
        values = _fitted(values, (index.size, node.scatter.inner))
        return build.with_args(node, [values, index, *rest])
    if node.kind == "reduce":
        return build.with_args(node, [_fitted(node.args[0], node.reduction[1:])])
    if node.kind == "concat":
        return build.with_args(
            node, [_fitted(p, (node.outer, p.size // node.outer)) for p in node.args]
        )
    if node.kind == "shift":
        (base, *rest), windows = node.args, node.shift.windows
        parts = [_fitted(part, window.shape) for part, window in zip(rest, windows, strict=False)]
        return build.with_args(node, [base, *parts, *rest[len(parts) :]])
    if node.kind == "map":
        shape: tuple[int, ...] = (node.size,)
        args = []
        for arg in node.args:
            args.append(_fitted(_gathered_ahead(arg), shape))
            shape = common_shape(shape, args[-1].window[1].shape) or shape
        return build.with_args(node, args)
    return node


def _gathered_ahead(node: Node) -> Node:
    """A weight with gaps, such as the real parts of a complex one, is closed up once a call."""
    is_weight = node.kind == "view" and node.rate is Rate.WEIGHT and node.size >= _LARGE_WEIGHT
    has_gaps = is_weight and min(map(abs, node.layout.strides)) > 1
    return build.apply("copy", node) if has_gaps else node


def _fitted(node: Node, shape: tuple[int, ...]) -> Node:
    return node if common_shape(shape, node.window[1].shape) is not None else _copy(node)
