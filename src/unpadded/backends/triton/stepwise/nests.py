"""The stores of one stage, gathered into the loops that they can share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from unpadded.backends.triton.stepwise.plan import Array, Stage, StepPlan, is_fold
from unpadded.backends.triton.tiles import rounded
from unpadded.compiler.ir import Layout, Node, build

_LANES = 512  # of a tile: four warps, and four float32 to a thread, which is one 128-bit load
_FOLD_LANES = 1024
_LEAST_RUN = 32  # of neighbouring elements, for the loads of a warp to coalesce


class Store(NamedTuple):
    """`array[layout] = node`, or `+=` for a share of a total."""

    node: Node
    array: Array
    layout: Layout


class StepNest(NamedTuple):
    """Stores of `size` elements each. For folds, each element has so many `terms`."""

    stage: Stage
    size: int
    terms: int
    is_across: bool  # whether neighbours in memory belong to different elements of a fold
    stores: Sequence[Store]

    @property
    def tile(self) -> tuple[int, int]:
        """How many elements are computed at once, and how many of the terms of each."""
        if self.terms == 1:
            return min(rounded(self.size), _LANES), 1
        size, terms = rounded(self.size), rounded(self.terms)
        depth = min(terms, _FOLD_LANES // (min(size, _LEAST_RUN) if self.is_across else 1))
        return min(size, _FOLD_LANES // depth), depth

    @property
    def blocks(self) -> int:
        return -(-self.size // self.tile[0])


def nests_of(plan: StepPlan, stage: Stage) -> list[StepNest]:
    alike = defaultdict(list)
    for node in plan.stages[stage]:
        for store in _stores(node, plan.homes[node]):
            is_own_fold = store.node is node and is_fold(node)
            terms = _terms(node) if is_own_fold else (1, False)
            alike[(store.node.size, *terms)].append(store)
    return [StepNest(stage, *shape, stores) for shape, stores in alike.items()]


def _stores(node: Node, array: Array) -> Iterator[Store]:
    """A concat is stored part by part, so that the gates of a cell share what they compute."""
    if node.kind != "concat":
        yield Store(node, array, Layout.of([node.size]))
        return
    edges = build.part_edges(node)
    for part, (start, stop) in zip(node.args, pairwise(edges), strict=True):
        yield Store(part, array, Layout.of([node.outer, stop - start], [edges[-1], 1], start))


def _terms(fold: Node) -> tuple[int, bool]:
    if fold.kind == "reduce":
        return fold.reduction.n, fold.reduction.inner > 1
    if fold.kind == "contract":
        return fold.contraction.k, fold.contraction.n > 1
    return fold.args[1].size, fold.scatter.inner > 1
