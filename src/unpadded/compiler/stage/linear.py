"""What follows from a backward pass being linear in the gradients that it is given."""

from __future__ import annotations

from collections.abc import Collection, Generator, Sequence

from unpadded.compiler.ir import Node, Rate, ancestors, build
from unpadded.compiler.ir.linearity import factors, terms

_Sum = tuple[Node, Rate]


def without(roots: Sequence[Node], absent: Collection[Node]) -> list[Node | None]:
    """`roots` when the cotangents `absent` are not given, and `None` for those that vanish.

    Zeros would not do: autograd never visits the branch of an unused output, so an infinite
    derivative there makes no NaN.
    """
    gone, rebuilt = set(absent), {}
    for node in ancestors(roots):
        summands = [term for term in terms(node) if not term.is_zero]
        if gone.intersection(factors(node)) or (summands and gone.issuperset(summands)):
            gone.add(node)
        if node in gone:
            rebuilt[node] = build.constant(0, node.size, node.dtype)
        elif node.is_map("add") and gone.intersection(node.args):
            rebuilt[node] = rebuilt[node.args[node.args[0] in gone]]
        else:
            rebuilt[node] = build.with_args(node, [rebuilt[arg] for arg in node.args])
    return [None if root in gone else rebuilt[root] for root in roots]


def summed(root: Node, rate: Rate, computed: Collection[Node]) -> Node:
    """`root` summed over tokens, with the sum moved as early as it can go.

    What comes after it, such as the gradient of a weight's parametrisation or of a projection of
    a static, then runs once and not once a token. The sum stops at the nodes that are `computed`
    for each token anyway.
    """
    # A stack of generators in place of recursion: an unrolled solver makes very long chains.
    done: dict[_Sum, Node] = {}
    stack = [((root, rate), _total(root, rate, computed))]
    answer = None
    while stack:
        key, pending = stack[-1]
        try:
            needed = pending.send(answer) if answer else next(pending)
        except StopIteration as finished:
            answer = done[key] = finished.value
            stack.pop()
            continue
        if not (answer := done.get(needed)):
            stack.append((needed, _total(*needed, computed)))
    return done[root, rate]


def _total(node: Node, rate: Rate, computed: Collection[Node]) -> Generator[_Sum, Node, Node]:
    """Yields each sum that this one is made from, and is sent its node."""
    if node.is_zero and rate is Rate.WEIGHT:  # a static's zeros need a row for each sequence
        return node
    moving = () if node in computed else _summable_args(node)
    if not moving:
        return build.total(build.for_each_token(node), rate)
    if rate is Rate.WEIGHT:
        if node.is_spread or any(arg.rate is Rate.SEQUENCE for arg in node.args):
            return build.total((yield node, Rate.SEQUENCE), rate)
        if node.kind == "pool":
            return (yield node.args[0], rate)
    args = []
    for arg in node.args:
        if arg in moving:
            arg = yield (build.spread(arg, node.ragged_axis) if rate is Rate.WEIGHT else arg), rate
        args.append(arg)
    if node.is_map("add") and all(arg.is_total and arg.kind == "map" for arg in args):
        return build.total(node, rate)  # one sum in place of two
    if node.is_map("copy"):
        return build.spread(args[0], node.ragged_axis)
    return build.with_args(node, args)


def _summable_args(node: Node) -> Collection[Node]:
    """The arguments that can be summed in the node's place."""
    fast, summands = [arg for arg in node.args if arg.varies], terms(node)
    if len(fast) == 1 and fast[0] in factors(node):
        return fast
    is_linear = all(term.varies or term.is_zero for term in summands)
    return fast if is_linear and set(fast) <= set(summands) else ()
