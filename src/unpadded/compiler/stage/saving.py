"""Choosing which forward values the backward pass reads from memory, and which it recomputes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

from unpadded.compiler.ir import Node, Rate, ancestors
from unpadded.compiler.ir.maps import TRANSCENDENTAL
from unpadded.compiler.stage.loop import DWARFS
from unpadded.compiler.stage.min_cut import SINK, SOURCE, source_side

# Rough times for one element, in units of one addition.
_PER_BYTE_SAVED, _DIVISION, _TRANSCENDENTAL = 6, 4, 12
# Saving something wider than any input, output or product would set the peak memory.
_WIDE_PENALTY = 8
_WORTH_REPLAYING = 3  # how many times fewer bytes a replay has to leave
_POSITIONS = 32  # a guess at the length of a ragged axis


def choose_saved(
    outputs: Sequence[Node], gradients: Sequence[Node], widest: int, large: Mapping[Node, Node]
) -> tuple[list[Node], dict[Node, Node]]:
    """What the backward pass reads, and those of the `large` states among it that it can replay.

    Each state comes with its next value. To replay it, all that this needs must be at hand too.
    """
    saved = _cheapest_cut(outputs, gradients, widest, {})
    if large:
        others = _cheapest_cut(outputs, gradients, widest, large)
        rest = sum(node.nbytes for node in others if node not in large)
        # A replay visits all of a state, which a few saved slots of it would not repay.
        least = max(rest * _WORTH_REPLAYING, min(state.nbytes for state in large) // DWARFS)
        if least < sum(node.nbytes for node in saved):
            return others, {node: large[node] for node in others if node in large}
    return saved, {}


def _cheapest_cut(
    outputs: Sequence[Node], gradients: Sequence[Node], widest: int, replayed: Mapping[Node, Node]
) -> list[Node]:
    """The cheapest set of forward values from which `gradients` can be computed.

    It is a minimum cut. Every forward node is an edge from "is needed" to "is recomputed", which
    is cut by saving the node. A recomputed node pays for its arithmetic, and needs its arguments.
    """
    forward = dict.fromkeys(node for node in ancestors(outputs) if node.varies)
    gradients = [*gradients, *replayed.values()]
    backward = ancestors(gradients, forward)
    again = [*backward, *(node for node in forward if node.ragged_axis)]
    compared = set(ancestors(node for node in again if node.is_map("eq", "ne")))
    if compared.intersection(replayed):
        compared.update(ancestors(replayed.values()))
    edges: dict[tuple[Hashable, Hashable], float] = {}
    for node in (*gradients, *(arg for user in backward for arg in user.args)):
        if node in forward:
            edges[SOURCE, ("needed", node)] = math.inf
    for node in forward:
        cost = 0 if node in replayed else _cost_to_save(node, node in compared, widest)
        edges[("needed", node), ("recomputed", node)] = cost
        edges[("recomputed", node), SINK] = _cost_to_recompute(node, node in compared)
        for arg in node.args:
            if arg in forward:
                edges[("recomputed", node), ("needed", arg)] = math.inf
    side = source_side(edges)
    return [n for n in forward if ("needed", n) in side and ("recomputed", n) not in side]


def _cost_to_save(node: Node, is_compared: bool, widest: int) -> float:
    """Nothing is saved along a ragged axis, so what is compared with it is not either."""
    if node.ragged_axis or (node.kind == "pool" and node.op != "sum" and is_compared):
        return math.inf
    return _PER_BYTE_SAVED * node.nbytes * (_WIDE_PENALTY if node.size > widest else 1)


def _cost_to_recompute(node: Node, is_compared: bool) -> float:
    """Infinite where a second evaluation might round differently and it would matter.

    The gradient of a maximum finds the winner by comparing the inputs with the result.
    """
    if node.kind == "input":
        return math.inf if node.rate is Rate.STEP else 0
    if node.domain:
        return _POSITIONS * node.size
    if node.kind == "contract":
        return node.size if node.contraction.k == 1 else math.inf
    if node.kind in ("reduce", "scatter"):
        return math.inf if is_compared else 2 * node.args[0].size
    if node.is_map(*TRANSCENDENTAL):
        return math.inf if is_compared else _TRANSCENDENTAL * node.size
    if node.is_map("div", "sqrt", "fmod"):
        return _DIVISION * node.size
    return 0 if node.kind == "view" else node.size
