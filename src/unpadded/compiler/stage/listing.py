"""A trace or a staged loop as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from unpadded.compiler.ir import Node, ancestors
from unpadded.compiler.record import Trace
from unpadded.compiler.stage.loop import Loop, Phase

_ONCE = "once a call"
_HEADINGS: dict[Phase | None, str] = {
    Phase.BEFORE: "before the loop",
    Phase.LOOP: "in the loop",
    Phase.AFTER: "after the loop",
}


def list_trace(trace: Trace) -> str:
    """A line for each node of the forward pass."""
    names, nodes = _names(trace.outputs), ancestors(trace.outputs)
    lines = [f"{_line(node, names):46}per {node.rate.name.lower()}" for node in nodes if node.args]
    return "\n".join([*lines, f"return {', '.join(names[node] for node in trace.outputs)}"])


def list_loop(loop: Loop, phases: Mapping[Node, Phase]) -> str:
    """A line for each node, under the time at which it is computed."""
    names, lines = _names(loop.nodes), dict[str, list[str]]()
    for node in (node for node in loop.nodes if node.args):
        phase = phases.get(node, phases.get(node.base, Phase.LOOP) if node.varies else None)
        lines.setdefault(_HEADINGS.get(phase, _ONCE), []).append(_line(node, names))
    pairs = zip(loop.states, loop.next_states, strict=True)
    lines.setdefault(_HEADINGS[Phase.LOOP], []).extend(f"{a.name} = {names[b]}" for a, b in pairs)
    blocks = ([f"{h}:", *lines[h]] for h in (_ONCE, *_HEADINGS.values()) if h in lines)
    emitted = ", ".join(names[node] for node in loop.emitted) or "nothing"
    return "\n".join([*map("\n  ".join, blocks), f"emit {emitted}"])


def _names(roots: Iterable[Node]) -> dict[Node, str]:
    nodes = ancestors(roots)
    names = {node: f"%{at}" for at, node in enumerate(node for node in nodes if node.args)}
    leaves = (node for node in nodes if not node.args)
    return names | {n: "literal" if n.kind == "literal" else str(n.attr) for n in leaves}


def _line(node: Node, names: Mapping[Node, str]) -> str:
    what = node.op if node.kind == "map" else "matmul" if node.kind == "contract" else node.kind
    return f"{names[node]}[{node.size}] = {what}({', '.join(names[arg] for arg in node.args)})"


def summarize(loop: Loop, phases: Mapping[Node, Phase]) -> list[str]:
    """A line for each time at which work is done."""
    once = (
        n for n in loop.nodes if n.args and n not in phases and n.kind != "view" and not n.varies
    )
    parts = {_ONCE: _count(once)}
    for phase, heading in _HEADINGS.items():
        parts[heading] = _count(node for node in phases if phases[node] is phase)
    if loop.stored:
        parts["saved"] = f"{sum(node.nbytes for node in loop.stored):,} bytes a token"
    return [f"{heading + ':':17}{work}" for heading, work in parts.items()]


def _count(nodes: Iterable[Node]) -> str:
    counts = Counter(_describe(node) for node in nodes if node.is_total or not node.is_map("copy"))
    products_first = sorted(counts.items(), key=lambda item: "matmul" not in item[0])
    return ", ".join(f"{n} x {what}" if n > 1 else what for what, n in products_first) or "nothing"


def _describe(node: Node) -> str:
    if node.kind == "contract":
        groups, m, k, n = node.contraction
        batch = f"{groups} of " if groups > 1 else ""
        if node.is_total:
            return f"matmul over tokens {batch}[{m}, {n}]"
        inputs = dict.fromkeys(
            a.name for a in ancestors(node.args) if a.kind == "input" and a.varies
        )
        named = [name for name in inputs if name.startswith(("xs", "state"))]
        source = f" from {' and '.join(named)}" if named else ""
        return f"matmul {batch}[{k}, {n}]{source}"
    if node.kind == "map":
        return "sum over tokens" if node.is_total else node.op
    if node.kind == "reduce":
        return node.reduction.op
    return node.function.name if node.kind == "opaque" else node.kind
