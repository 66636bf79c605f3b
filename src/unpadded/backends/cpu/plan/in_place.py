"""Changing a few slots of a state where it lies, so that a step's time does not grow with the rest.

An *update* writes into the memory of its `base`, which is a state or another update, once its
`readers` have taken what they need from that. It has one of two forms:

- a scatter with more arguments, `(values, index, base, *readers)`;
- a shift, `(base, *parts, *readers)`. What it keeps stays where it is, and the state's start moves.

A *tap* is a view of a few slots of a base.
"""

from __future__ import annotations

from functools import partial

from unpadded.backends.cpu.plan.slots import with_plain_slots
from unpadded.compiler.ir import Node, ancestors, build, users
from unpadded.compiler.ir.node import Scatter, Shift, intern
from unpadded.compiler.stage import Loop
from unpadded.compiler.stage.loop import DWARFS

OVERWRITE = "copy"  # in place of an update's reduction


def is_update(node: Node) -> bool:
    return node.kind == "shift" or (node.kind == "scatter" and len(node.args) > 2)


def updated_state(node: Node) -> Node:
    """The state in whose memory an update lies. Any other node is its own."""
    return _versions(node)[0]


def distance_moved(last: Node) -> int:
    """The bytes by which a state's start moves in a step, given its next value."""
    return sum(_moves(last)) * last.dtype.itemsize


def in_place(loop: Loop, may_shift: bool) -> Loop:
    for at, state in enumerate(loop.states):
        # No other elementwise op can turn out to be an update.
        if loop.next_states[at].kind != "map" or loop.next_states[at].is_map("add", "where"):
            rewrite = partial(build.rewrite, rule=partial(_as_update, state, may_shift))
            updating = with_plain_slots(loop, state.size).rewritten(rewrite)
            loop = _after_its_readers(updating, at) or loop
    return loop


def _as_update(state: Node, may_shift: bool, node: Node) -> Node:
    if node.ragged_axis or not node.varies:
        return node
    if found := build.as_overwrite(node):
        # A base that is a concat has merged with the overwrite's own, and is seen only now.
        base, (values, index, inner) = _as_update(state, may_shift, found[0]), found[1:]
        update: Node | None = _scatter_into(base, values, index, Scatter(OVERWRITE, inner))
    else:
        update = _as_sums(node) or (_as_shift(node) if may_shift else None)
    return update if update and updated_state(update) is state else node


def _as_sums(node: Node) -> Node | None:
    for base, others in (node.args, node.args[::-1]) if node.is_map("add") else ():
        if scatters := _scattered_terms(others):
            for scatter in scatters:
                base = _scatter_into(base, scatter.args[0], scatter.args[1], scatter.scatter)
            return base
    return None


def _as_shift(node: Node) -> Node | None:
    """A concat whose parts are nearly all from one value, and have all moved as far."""
    if node.kind != "concat":
        return None
    parts = list(zip(node.args, build.part_windows(node), strict=True))
    largest, window = max(parts, key=lambda pair: pair[0].size)
    base, by = largest.window[0], largest.window[1].offset - window.offset
    fresh = [(p, w) for p, w in parts if p.window != (base, w._replace(offset=w.offset + by))]
    if base.size != node.size or not 0 < sum(p.size for p, _ in fresh) <= node.size // DWARFS:
        return None
    values, windows = zip(*fresh, strict=True)
    return intern("shift", (base, *values), Shift(by, windows), node.size, node.dtype)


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


def _scatter_into(base: Node, values: Node, index: Node, attr: Scatter) -> Node:
    return intern("scatter", (values, index, base), attr, base.size, base.dtype)


def _after_its_readers(loop: Loop, at: int) -> Loop | None:
    """None, if much of the state `at` is read, or any is still needed when it is overwritten."""
    state, versions = loop.states[at], _versions(loop.next_states[at])
    others = [*loop.next_states[:at], *loop.next_states[at + 1 :], *loop.emitted, *loop.stored]
    taps = {node for node in loop.nodes if node.kind == "view" and node.args[0] in versions}
    if (
        versions[0] is not state
        or len(versions) == 1
        or not {*versions}.isdisjoint(others)
        or sum(tap.size for tap in taps) > state.size // DWARFS
        or len(_moves(versions[-1])) > 1
    ):
        return None
    for number in range(len(versions)):
        loop = _with_copies_of_taps(loop, _versions(loop.next_states[at])[number])
        used_by = users(loop.nodes)
        old, *new = _versions(loop.next_states[at])[number : number + 2]
        readers = [user for user in used_by[old] if user not in new]
        if any(n.kind != "view" and (n.kind != "gather" or n.args[1] is old) for n in readers):
            return None
        readers = [used_by[node][0] if node.kind == "view" else node for node in readers]
        for update in new:
            if update.args.count(old) > 1 or update in ancestors(readers):
                return None
            ordered = {update: build.with_args(update, [*update.args, *readers])}
            loop = loop.rewritten(partial(build.substitute, replacements=ordered))
    return loop


def _with_copies_of_taps(loop: Loop, version: Node) -> Loop:
    """Each copy becomes its tap's only user. The others might read it at any time."""
    taps = (user for user in users(loop.nodes)[version] if user.kind == "view")
    copies = {tap: build.apply("copy", tap) for tap in taps}
    return loop.rewritten(partial(build.substitute, replacements=copies)) if copies else loop


def _versions(last: Node) -> list[Node]:
    versions = [last]
    while is_update(node := versions[-1]):
        versions.append(node.args[0 if node.kind == "shift" else 2])
    return versions[::-1]


def _moves(last: Node) -> list[int]:
    return [node.shift.by for node in _versions(last) if node.kind == "shift" and node.shift.by]
