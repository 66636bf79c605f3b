"""Algebra that lets more work leave the loop. It may change rounding, but nothing else."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import groupby, pairwise

from unpadded.compiler.ir import Layout, Node, Rate, ancestors, build, users


def simplify(node: Node) -> Node:
    """One step of `build.rewrite`."""
    if node.kind != "pool" and any(arg.is_spread for arg in node.args):
        # What is the same at every position of a ragged axis is computed once for them all.
        inner = build.with_args(node, [arg.args[0] if arg.is_spread else arg for arg in node.args])
        return build.spread(simplify(inner), node.ragged_axis)
    if node.kind == "contract" and node.args[0].kind == "concat":
        return _split_product(node)
    if node.is_map("add"):
        return _add(*node.args)
    return node


def _split_product(node: Node) -> Node:
    """`cat([x, h]) @ w` as `x @ w[:k] + h @ w[k:]`, so that the first product can be hoisted."""
    (left, right), (groups, m, _, n) = node.args, node.contraction
    rates = {(part.rate, part.ragged_axis) for part in left.args}
    if right.rate > Rate.WEIGHT or left.outer != groups * m or len(rates) == 1:
        return node
    terms, start = [], 0
    for _, run in groupby(left.args, lambda part: (part.rate, part.ragged_axis)):
        part = build.concat(list(run), left.outer)
        width = part.size // left.outer
        rows = build.columns(right, groups, start * n, (start + width) * n)
        terms.append(build.contract(part, rows, groups, m, width, n))
        start += width
    return reduce(partial(build.apply, "add"), sorted(terms, key=lambda term: term.rate))


def _add(a: Node, b: Node) -> Node:
    """The gradient of a slice is padded with zeros. A sum of such is a concat, with no adding."""
    if a.is_zero or b.is_zero:
        return b if a.is_zero else a
    padded = [n for n in (a, b) if n.kind == "concat" and any(part.is_zero for part in n.args)]
    if not padded or any(n.kind == "concat" and n.outer != padded[0].outer for n in (a, b)):
        return build.apply("add", a, b)
    # Scatters stay whole and outermost, where they can add to their few rows in place.
    other, scatters = b if a is padded[0] else a, list[Node]()
    while other.is_map("add") and other.args[1].kind == "scatter":
        other, scatters = other.args[0], [other.args[1], *scatters]
    if other.kind == "scatter":
        return reduce(partial(build.apply, "add"), [other, *scatters], padded[0])
    if scatters:
        return reduce(partial(build.apply, "add"), scatters, _add(other, padded[0]))
    outer = padded[0].outer
    edges = sorted({edge for n in (a, b) if n.kind == "concat" for edge in build.part_edges(n)})
    parts = [
        _add(build.columns(a, outer, *span), build.columns(b, outer, *span))
        for span in pairwise(edges)
    ]
    return build.concat(parts, outer)


def split_sliced_products(roots: Sequence[Node], keep: Collection[Node]) -> list[Node]:
    """`(g @ w)[a:b]` as `g @ w[:, a:b]`, where the product is only ever used in such slices.

    This is the gradient of `cat([x, h]) @ w`. Once it is split, the share of `x` can leave the
    loop, or is not computed at all. The nodes to `keep` stay as they are.
    """
    used_by = users(ancestors(roots))

    products, fixed = set[Node](), {*keep, *roots}  # and sums of products
    for node in (node for node in used_by if node not in fixed):
        if (
            node.kind == "contract"
            and node.args[1].rate <= Rate.WEIGHT
            and node.contraction[:2] == (1, 1)
        ):
            products.add(node)
        if node.is_map("add") and all(len(used_by[a]) == 1 and a in products for a in node.args):
            products.add(node)

    def is_only_sliced(node: Node) -> bool:
        if not all(user.kind == "view" and user.layout.is_contiguous for user in used_by[node]):
            return False
        spans = sorted(user.layout.bounds for user in used_by[node])
        return all(left[1] < right[0] for left, right in pairwise(spans))

    def sliced(root: Node, window: Layout) -> Node:
        terms, pending = [], [root]
        while pending:
            node = pending.pop()
            if node.kind == "map":
                pending += reversed(node.args)
                continue
            (left, right), k = (done[arg] for arg in node.args), node.contraction.k
            part = build.columns(right, k, window.offset, window.offset + window.size)
            terms.append(build.contract(left, part, 1, 1, k, window.size))
        return reduce(partial(build.apply, "add"), terms)

    split = {node for node in products if node.rate is Rate.STEP and is_only_sliced(node)}
    done: dict[Node, Node] = {}
    for node in used_by:
        if node.kind == "view" and node.args[0] in split:
            done[node] = sliced(node.args[0], node.layout)
        else:
            done[node] = build.with_args(node, [done[arg] for arg in node.args])
    return [done[root] for root in roots]
