"""Cutting a large state into equal *slices* that never meet, such as its heads or its rows.

Each slice is then taken through many steps while it is in the cache, and by any thread.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from unpadded.backends.cpu.plan.statements import Access, Statement
from unpadded.compiler.ir import Layout, Node, build
from unpadded.compiler.ir.layout import common_shape
from unpadded.compiler.stage import Loop

_BEST_BYTES, _LEAST_BYTES = 2**14, 2**10  # of a slice of the largest state
_LEAST_TERMS = 8  # in a slice's share of a sum, or adding the shares would cost as much again


def slice_counts(states: Sequence[Node]) -> list[int]:
    """The numbers of slices to try, best first."""
    whole, nbytes = math.gcd(*(n.size for n in states)), max(n.nbytes for n in states)
    counts = (count for count in range(2, nbytes // _LEAST_BYTES + 1) if whole % count == 0)
    return sorted(counts, key=lambda count: abs(math.log(nbytes / count / _BEST_BYTES)))


def with_partial_reductions(loop: Loop, count: int, most: int) -> Loop:
    """Each slice reduces its own share of what has more than `most` elements."""

    def rule(node: Node) -> Node:
        if node.kind != "reduce" or not node.varies or node.args[0].size <= most:
            return node
        (op, outer, n, inner), (source,) = node.reduction, node.args
        shares = count // outer
        if count % outer or shares == 1 or n % shares or n < shares * _LEAST_TERMS:
            return node
        if common_shape((count, n // shares, inner), source.window[1].shape) is None:
            return node
        partials = build.reduce(op, source, count, n // shares, inner)
        return build.reduce(op, partials, outer, shares, inner)

    return loop.rewritten(partial(build.rewrite, rule=rule))


def cut(shape: Sequence[int], count: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The axes that tell so many slices of a loop nest apart, and the axes of each slice."""
    size = math.prod(shape)
    if size % count or (finer := common_shape(shape, (count, size // count))) is None:
        return None
    lead = next(at for at in range(len(finer) + 1) if math.prod(finer[:at]) == count)
    return finer[:lead], finer[lead:]


def stay_apart(statements: Sequence[Statement], states: Sequence[Node], count: int) -> bool:
    """Whether each slice of a step touches only its own share of all that changes in the loop."""
    stepped = [statement for statement in statements if statement.phase.is_stepped]
    changing = {*states, *(statement.write.array for statement in stepped)}

    def is_own(access: Access, size: int, outer: Sequence[int], inner: Sequence[int]) -> bool:
        strides = access.layout.strides_over((*outer, *inner)) or ()
        low, high = Layout.of(inner, strides[len(outer) :], access.layout.offset).bounds
        starts = Layout.of(outer, strides[: len(outer)])
        return starts == Layout.of([count], [size // count]) and 0 <= low <= high < size // count

    for statement in stepped:
        if statement.op in ("contract", "gather", "scatter"):
            return False
        if statement.node.size % count or not (axes := cut(statement.shape, count)):
            return False
        reads = [(a, a.array.size) for a in statement.reads if isinstance(a.array, Node)]
        touched = [(statement.write, statement.node.size), *reads]
        if not all(is_own(a, size, *axes) for a, size in touched if a.array in changing):
            return False
    return True
