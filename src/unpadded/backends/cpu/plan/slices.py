"""Cutting a large state into equal *slices* that never meet, such as its heads or its rows.

Each slice is then taken through many steps while it is in the cache. Threads take the slices in
*bundles* of neighbours, which can therefore add up one result between them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from unpadded.backends.cpu.plan.statements import Access, Statement
from unpadded.compiler.ir import Layout, Node, build
from unpadded.compiler.ir.layout import common_shape, cut
from unpadded.compiler.stage import Loop

_BEST_BYTES, _LEAST_BYTES = 2**13, 2**10  # of a slice of the largest state
# More bundles would serve more threads, and leave more partial results to add up.
_LEAST_BUNDLES, _MOST_BUNDLE_BYTES = 4, 2**16
_LEAST_TERMS = 8  # in a bundle's share of a sum, or adding the shares would cost as much again


class Slicing(NamedTuple):
    slices: int = 1
    bundles: int = 1


def slicings(loop: Loop, most: int) -> Iterator[Slicing]:
    """Those to try, best first."""
    whole, nbytes = math.gcd(*(n.size for n in loop.states)), max(n.nbytes for n in loop.states)
    counts = [count for count in range(2, nbytes // _LEAST_BYTES + 1) if whole % count == 0]
    apart = math.gcd(*(n.reduction[1] for n in loop.work if _reduces_more_than(most, n)))
    for slices in sorted(counts, key=lambda count: abs(math.log(nbytes / count / _BEST_BYTES))):
        least = max(_LEAST_BUNDLES, nbytes // _MOST_BUNDLE_BYTES, math.gcd(apart, slices))
        fewer = [count for count in counts if slices % count == 0 and least <= count < slices]
        yield from (Slicing(slices, bundles) for bundles in (*fewer[:1], slices))


def _reduces_more_than(most: int, node: Node) -> bool:
    return node.kind == "reduce" and node.varies and node.args[0].size > most


def with_partial_reductions(loop: Loop, count: int, most: int) -> Loop:
    """Each of `count` bundles reduces its own share of what has more than `most` elements."""

    def rule(node: Node) -> Node:
        if not _reduces_more_than(most, node):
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


def outgoing_reductions(statements: Sequence[Statement]) -> set[Node]:
    """Those in the steps that no step reads, so that they need not be complete until the end."""
    stepped = [statement for statement in statements if statement.phase.is_stepped]
    read = {access.array for statement in stepped for access in statement.reads}
    return {s.node for s in stepped if s.reduction and s.node.kind == "reduce"} - read


def stay_apart(statements: Sequence[Statement], states: Sequence[Node], slicing: Slicing) -> bool:
    """Whether each slice of a step touches only its own share of all that changes in the loop.

    Of an outgoing reduction, it may touch the share of its whole bundle.
    """
    stepped = [statement for statement in statements if statement.phase.is_stepped]
    changing = {*states, *(statement.write.array for statement in stepped)}
    outgoing = outgoing_reductions(statements)

    def is_own(access: Access, size: int, shape: Sequence[int]) -> bool:
        count = slicing.bundles if access.array in outgoing else slicing.slices
        if size % count or not (axes := cut(shape, count)):
            return False
        outer, inner = axes
        strides = access.layout.strides_over((*outer, *inner)) or ()
        low, high = Layout.of(inner, strides[len(outer) :], access.layout.offset).bounds
        starts = Layout.of(outer, strides[: len(outer)])
        return starts == Layout.of([count], [size // count]) and 0 <= low <= high < size // count

    for statement in stepped:
        if statement.op in ("contract", "gather", "scatter") or statement.moves_state:
            return False
        if not cut(shape := statement.shape, slicing.slices):
            return False
        reads = [(a, a.array.size) for a in statement.reads if isinstance(a.array, Node)]
        touched = [(statement.write, statement.node.size), *reads]
        if not all(is_own(a, size, shape) for a, size in touched if a.array in changing):
            return False
    return True
