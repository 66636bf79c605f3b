"""Keeping a large state for one token of each segment, and working it out again for the rest.

The forward pass leaves a *checkpoint* at the start of each segment. The backward pass *replays* the
segment from there into a window, which stays in the cache, and then steps back through it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from unpadded.compiler.ir import Node, Rate, ancestors, build
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.loop import DWARFS


class Replayed(NamedTuple):
    """A state, and in a backward loop, what the steps read it as before and after their token."""

    state: Node
    ends: tuple[Node, ...] = ()


def with_replays(loop: Loop) -> tuple[Loop, list[Replayed]]:
    """Afterwards no replayable state is saved. A backward loop has them as its last states."""
    nexts = {node: loop.replayable[node] for node in loop.saved if node in loop.replayable}
    loop = replace(loop, saved=[node for node in loop.saved if node not in nexts], replayable={})
    if not (loop.is_backward and nexts):
        return loop, [Replayed(state) for state in nexts]

    def named(role: str, node: Node) -> Node:
        return build.placeholder(f"{node.name} {role}", node.size, node.dtype, Rate.STEP)

    states, before, after = (
        {n: named(role, n) for n in nexts} for role in ("replayed", "in", "out")
    )
    known = {nexts[node]: after[node] for node in nexts if nexts[node].varies} | before
    early = _sums_in_passing(loop, nexts)
    known |= zip(early, build.substitute(early, states), strict=True)
    loop = loop.rewritten(partial(build.substitute, replacements=known))
    replays = map(build.for_each_token, build.substitute(list(nexts.values()), states))
    loop = replace(
        loop, states=[*loop.states, *states.values()], next_states=[*loop.next_states, *replays]
    )
    return loop, [Replayed(states[node], (before[node], after[node])) for node in nexts]


def _sums_in_passing(loop: Loop, nexts: Mapping[Node, Node]) -> list[Node]:
    """The sums that the replay can take from its registers, for one more op on each element."""
    at_hand, most = set(ancestors([*nexts, *nexts.values()])), max(n.size for n in nexts) // DWARFS

    def is_cheap(node: Node) -> bool:
        new = [n for n in ancestors([node], at_hand) if n.kind not in ("input", "view")]
        large = [n for n in new if n.size > most and n.varies]
        return node.size <= most and len(large) <= 1 and all(n.is_map("mul") for n in large)

    sums = (n for n in loop.work if n.kind in ("reduce", "contract") and n.rate is Rate.TOKEN)
    return list(filter(is_cheap, sums))
