"""Cutting a step into stages, and choosing the values that go to memory.

Maps, views, concats and gathers are *inline*: a kernel computes the element that it needs, where it
needs it. So they never end a stage. Only a product or a fold does, since its users read what other
threads wrote.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from unpadded.backends.triton.arithmetic import can_fail, inexpressible
from unpadded.backends.triton.body import LoopBody
from unpadded.backends.triton.limits import is_matrix_product
from unpadded.compiler.ir import Node, ancestors, build
from unpadded.compiler.record.carriers import carrier_of

_LEAST_SIDE = 16  # of a product of two varying matrices that is worth a call of cuBLAS
# Beyond these a value is stored, or a kernel's source could grow exponentially with the step.
_MOST_COPIES, _MOST_DEPTH = 16, 100


class Array(NamedTuple):
    """Memory with a row for each rank or each slot, or with one row for all.

    A `state` is read and its `next` is written. They trade places after each step.
    """

    kind: Literal["given", "state", "next", "collected", "share", "scratch"]
    node: Node  # as `LoopBody` knows it, so a `next` has its state's
    dtype: torch.dtype

    @property
    def is_by_slot(self) -> bool:
        return self.kind == "collected" or (self.kind == "given" and self.node.varies)


class Stage(NamedTuple):
    level: int  # odd for products, and even for what is between them
    turn: int  # within a level, each turn may read what those before it stored


class StepPlan:
    """`homes` has the array of each value that is in memory, and `stages` the ones to compute."""

    def __init__(self, body: LoopBody) -> None:
        self.homes = {node: Array("given", node, node.dtype) for node in body.given}
        self.homes |= {node: Array("state", node, node.dtype) for node in body.states}
        self._given = set(self.homes)
        for node in body.totals:
            self._house(node, Array("share", node, carrier_of(node.dtype)))
        for node in body.collected:
            self._house(node, Array("collected", node, node.dtype))
        for state, node in body.states.items():
            self._house(node, Array("next", state, state.dtype))

        self.operands: dict[Node, list[Node]] = {}  # of each product, as cuBLAS will read them
        self._nodes = self._with_operands(ancestors(self.homes, self._given))
        self._barriers = {*self.operands, *filter(is_fold, self._nodes)}  # these are never inline
        self.is_huge = any(n.size >= 2**31 for n in (*self._given, *self._nodes))  # for int32
        self._cut_repeats()
        earliest = self._earliest()
        # A check is made on every element, even if only some are used.
        for node in self._nodes:
            if node in self._barriers or can_fail(node):
                self._keep(node)
        self.stage_of = self._place(earliest)
        stages = defaultdict(list)
        for node in self._nodes:
            if node in self.stage_of:
                stages[self.stage_of[node]].append(node)
        self.stages = dict(sorted(stages.items()))

    def is_loaded(self, node: Node, stage: Stage) -> bool:
        return node in self._given or self.stage_of.get(node, stage) < stage

    def _house(self, node: Node, array: Array) -> None:
        while node in self.homes or node.kind == "constant":
            node = build.apply("copy", node)
        self.homes[node] = array

    def _keep(self, node: Node) -> None:
        self.homes.setdefault(node, Array("scratch", node, node.dtype))

    def _with_operands(self, nodes: Iterable[Node]) -> list[Node]:
        """Finds the products and stores their operands, which may take a cast."""
        order: dict[Node, None] = {}
        for node in nodes:
            if node.kind in ("opaque", "pool"):
                raise inexpressible(node)
            if _is_for_cublas(node):
                self.operands[node] = [build.cast(arg, node.dtype) for arg in node.args]
                for arg, operand in zip(node.args, self.operands[node], strict=True):
                    if not arg.varies and operand not in self.homes:  # cast once, before the loop
                        self.homes[operand] = Array("given", arg, operand.dtype)
                        self._given.add(operand)
                    order[operand] = None
                    self._keep(self.memory_of(operand, node))
            order[node] = None
        return [node for node in order if node not in self._given]

    def memory_of(self, operand: Node, product: Node) -> Node:
        """What an operand is read from: its source, if cuBLAS can take it as a window on that."""
        groups, m, k, _ = product.contraction
        if operand.kind != "view" or operand in self._given or m > 1:
            return operand
        strides = operand.layout.strides_over((groups, k))
        return operand.args[0] if strides and strides[0] >= 0 and strides[1] == 1 else operand

    def _cut_repeats(self) -> None:
        """An inline value is computed once for each way in which its elements are picked."""
        ways: dict[Node, set[object]] = defaultdict(set)
        for node in reversed(self._nodes):
            if len(ways[node]) > _MOST_COPIES and node.kind != "view" and node.args:
                self._barriers.add(node)
            own: set[object] = set() if node in self._barriers else ways[node]
            if node in self.homes or node in self._barriers:
                own.add(None)
            # Folds of one shape share a loop nest, and so what they compute from.
            picker = node.attr if is_fold(node) else node
            for at, arg in enumerate(node.args):
                ways[arg] |= own if node.kind == "map" else {(way, picker, at) for way in own}

    def _earliest(self) -> dict[Node, Stage]:
        earliest: dict[Node, Stage] = {}
        ready: dict[Node, Stage] = defaultdict(lambda: Stage(0, 0))  # for a kernel to use
        depths: dict[Node, int] = defaultdict(int)
        for node in self._nodes:
            if node in self.operands:
                read = (self.memory_of(operand, node) for operand in self.operands[node])
                level = max(earliest[n].level if n in earliest else 0 for n in read) | 1
                earliest[node], ready[node] = Stage(level, 0), Stage(level + 1, 0)
                continue
            stage = earliest[node] = max((ready[arg] for arg in node.args), default=Stage(0, 0))
            depth = 1 + max((depths[arg] for arg in node.args), default=0)
            if depth > _MOST_DEPTH:
                self._barriers.add(node)
            if node in self._barriers:
                ready[node] = Stage(stage.level, stage.turn + 1)
            else:
                ready[node], depths[node] = stage, depth
        return earliest

    def _place(self, earliest: dict[Node, Stage]) -> dict[Node, Stage]:
        """The stage of each stored value. One that can wait joins a stage that others need."""
        urgent = self._barriers.union(
            self.memory_of(operand, product)
            for product, operands in self.operands.items()
            for operand in operands
        ).difference(self._given)
        needed = {earliest[node] for node in urgent if node not in self.operands}
        stored = [node for node in self._nodes if node in self.homes]
        last = max((earliest[n] for n in stored if n not in self.operands), default=None)
        if last is not None:
            needed.add(last)

        placed: dict[Node, Stage] = {}
        used_in: dict[Node, set[Stage]] = defaultdict(set)
        for node in reversed(self._nodes):
            stages = used_in[node]
            if node in urgent:
                placed[node] = earliest[node]
            elif node in self.homes:
                placed[node] = min(stage for stage in needed if stage >= earliest[node])
            elif len(stages) > 1 and not _is_cheaper_to_repeat(node):
                self._keep(node)
                placed[node] = min(stages)
            if node not in self.operands:
                for arg in node.args:
                    used_in[arg] |= {placed[node]} if node in placed else stages
        return placed


def is_fold(node: Node) -> bool:
    """Whether each element combines many terms. An outer product has only one."""
    if node.kind == "contract":
        return node.contraction.k > 1
    return node.kind == "reduce" or (node.kind == "scatter" and node.args[1].size > 1)


def _is_for_cublas(node: Node) -> bool:
    if node.kind != "contract" or node.is_total or not node.dtype.is_floating_point:
        return False
    is_large = min(node.contraction[1:]) >= _LEAST_SIDE
    return is_matrix_product(node) or (is_large and all(arg.varies for arg in node.args))


def _is_cheaper_to_repeat(node: Node) -> bool:
    """A view, or what is larger than all that it is made from, as an outer product is."""
    if node.kind in ("concat", "gather"):
        return False
    return node.kind == "view" or all(a.base.size < node.size for a in node.args if a.varies)
