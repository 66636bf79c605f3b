"""In which of its arguments a node is linear."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from unpadded.compiler.ir.node import Node, ancestors


def factors(node: Node) -> tuple[Node, ...]:
    """The arguments in each of which, the others held fixed, the node is linear."""
    if node.is_map("mul") or node.kind == "contract":
        return node.args
    is_sum = node.kind == "reduce" and node.reduction.op == "sum"
    is_sum |= node.kind == "scatter" and node.scatter.op == "sum"
    is_sum |= node.is_map("copy") or (node.kind == "pool" and node.op == "sum")
    is_cast = node.is_map("cast") and node.dtype.is_floating_point
    if is_sum or is_cast or node.is_map("neg", "div") or node.kind in ("view", "gather"):
        return node.args[:1] if node.args[0].dtype.is_floating_point else ()
    return ()


def terms(node: Node) -> tuple[Node, ...]:
    """The arguments in all of which together the node is linear."""
    if node.is_map("where"):
        return node.args[1:]
    if node.kind == "opaque":
        return node.args[: node.function.linear_arguments]
    return node.args if node.kind == "concat" or node.is_map("add", "sub") else ()


def nonlinear_nodes(roots: Iterable[Node], sources: Collection[Node]) -> list[Node]:
    """Where `roots` stop being linear in `sources`."""
    reached, zeros, found = set(sources), set[Node](), []
    for node in ancestors(roots):
        moving, summands = [arg for arg in node.args if arg in reached], terms(node)
        if moving:
            reached.add(node)
            is_scaled = len(moving) == 1 and moving[0] in factors(node)
            if not is_scaled and set(moving) != set(summands) - zeros:
                found.append(node)
        elif node.is_zero or zeros & set(factors(node)) or (summands and zeros >= set(summands)):
            zeros.add(node)
    return found
