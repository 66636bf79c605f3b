"""A staged loop as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from unpadded.compiler.ir import Node, ancestors
from unpadded.compiler.stage.loop import Loop, Phase

_HEADINGS = {
    Phase.BEFORE: "before the loop",
    Phase.LOOP: "in the loop",
    Phase.AFTER: "after the loop",
}


def summarize(loop: Loop, phases: Mapping[Node, Phase]) -> list[str]:
    """A line for each time at which work is done."""
    once = (
        n for n in loop.nodes if n.args and n not in phases and n.kind != "view" and not n.varies
    )
    parts = {"once a call": _count(once)}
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
