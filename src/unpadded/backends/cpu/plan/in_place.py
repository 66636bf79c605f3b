"""Changing a few rows of a state where it lies, so that a step's time does not grow with the rest.

An *update* is a scatter with more arguments: `(values, index, base, *readers)`. It writes into the
memory of `base`, which is a state or another update, once its `readers` have gathered from that.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from unpadded.compiler.ir import Node, ancestors, build, users
from unpadded.compiler.ir.node import Scatter, intern
from unpadded.compiler.stage import Loop

OVERWRITE = "copy"  # in place of an update's reduction


def is_update(node: Node) -> bool:
    return node.kind == "scatter" and len(node.args) > 2


def updated_state(node: Node) -> Node:
    """The state in whose memory an update lies. Any other node is its own."""
    while is_update(node):
        node = node.args[2]
    return node


def in_place(loop: Loop) -> Loop:
    for at, state in enumerate(loop.states):
        if _rows_written(loop.next_states[at]):
            updating = loop.rewritten(partial(build.rewrite, rule=partial(_as_update, state)))
            loop = _after_its_readers(updating, at) or loop
    return loop


def _rows_written(node: Node) -> tuple[Node, list[tuple[str, Node, Node, int]]] | None:
    """What `node` differs from in some rows only, and each write's op, values, index and width."""
    if node.ragged_axis or not node.varies:
        return None
    if found := build.as_overwrite(node):
        return found[0], [(OVERWRITE, *found[1:])]
    for base, others in (node.args, node.args[::-1]) if node.is_map("add") else ():
        if scatters := _scattered_terms(others):
            return base, [("sum", s.args[0], s.args[1], s.scatter.inner) for s in scatters]
    return None


def _scattered_terms(root: Node) -> list[Node]:
    """The sums into rows of zeros that add up to `root`, if it has no other terms."""
    terms, pending = list[Node](), [root]
    while pending and len(pending) + len(terms) <= root.size:
        node = pending.pop()
        if node.is_map("add"):
            pending += node.args
        elif node.kind == "scatter" and node.scatter.op == "sum" and not is_update(node):
            terms.append(node)
        else:
            return []
    return [] if pending else terms


def _as_update(state: Node, node: Node) -> Node:
    if not (found := _rows_written(node)) or updated_state(found[0]) is not state:
        return node
    base, writes = found
    for op, values, index, inner in writes:
        base = _update([values, index, base], Scatter(op, inner))
    return base


def _update(args: Sequence[Node], attr: Scatter) -> Node:
    return intern("scatter", tuple(args), attr, args[2].size, args[2].dtype)


def _after_its_readers(loop: Loop, at: int) -> Loop | None:
    """None, if any value of the state `at` is still needed when the next one overwrites it."""
    state, versions = loop.states[at], _versions(loop.next_states[at])
    others = [*loop.next_states[:at], *loop.next_states[at + 1 :], *loop.emitted, *loop.stored]
    if versions[0] is not state or not {*versions}.isdisjoint(others):
        return None
    for number in range(len(versions)):
        old, *new = _versions(loop.next_states[at])[number : number + 2]
        readers = [user for user in users(loop.nodes)[old] if user not in new]
        if any(user.kind != "gather" or user.args[1] is old for user in readers):
            return None
        for update in new:
            if old in update.args[:2] or update in ancestors(readers):
                return None
            ordered = {update: _update([*update.args, *readers], update.scatter)}
            loop = loop.rewritten(partial(build.substitute, replacements=ordered))
    return loop


def _versions(last: Node) -> list[Node]:
    versions = [last]
    while is_update(versions[-1]):
        versions.append(versions[-1].args[2])
    return versions[::-1]
