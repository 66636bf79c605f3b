"""What a backend runs. The forward pass and the backward pass have this same form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from unpadded._cached import cached
from unpadded.compiler.ir import Node, Rate, ancestors, build, users

_SLACK = 4  # how much wider than the widest value one may be, and still be kept for many tokens


class Phase(IntEnum):
    """When a value that varies by token is computed."""

    BEFORE = 0  # for many tokens at once, ahead of the steps
    LOOP = 1  # step by step
    AFTER = 2  # for many tokens at once, behind the steps


@dataclass(frozen=True, eq=False)
class Loop:
    """For each sequence, and each of its tokens in turn: `states = next_states`.

    A backend is given a tensor for each of `inputs`, with a row for each token or each sequence as
    its rate says. For `states`, which are among them, that is their initial value. It returns the
    last `states`, then `emitted` for each token, then `sums`, which are functions of totals.

    `saved` passes from a forward loop to its backward loop, in whatever layout suits the backend.
    There it is a list of further inputs, and the tokens are visited in the opposite order.
    """

    inputs: Sequence[Node]
    states: Sequence[Node]
    next_states: Sequence[Node]
    emitted: Sequence[Node]
    sums: Sequence[Node]
    saved: Sequence[Node]
    is_backward: bool

    @property
    def stored(self) -> Sequence[Node]:
        """What the loop writes for its backward pass."""
        return () if self.is_backward else self.saved

    @cached
    def nodes(self) -> list[Node]:
        return ancestors([*self.next_states, *self.emitted, *self.stored, *self.sums])

    @cached
    def ragged_axes(self) -> list[int]:
        return sorted({node.ragged_axis for node in self.nodes} - {0})

    @cached
    def totals(self) -> list[Node]:
        """The sums over tokens. One over sequences alone is left to what follows the loop."""
        return [n for n in self.nodes if n.is_total and any(arg.varies for arg in n.args)]

    @cached
    def work(self) -> list[Node]:
        """What is computed for each token. Views are no work: they belong to their users."""
        totals = set(self.totals)
        per_token = (node for node in self.nodes if node.varies or node in totals)
        return [node for node in per_token if node.kind not in ("input", "view")]

    def rewritten(self, rewrite: Callable[[list[Node]], Sequence[Node]]) -> Loop:
        """The loop that computes `rewrite(results)` in place of its results."""
        results = iter(rewrite([*self.next_states, *self.emitted, *self.sums, *self.stored]))
        next_states, emitted, sums = (
            [next(results) for _ in part] for part in (self.next_states, self.emitted, self.sums)
        )
        return replace(
            self,
            next_states=[build.for_each_token(node) for node in next_states],
            emitted=[build.for_each_token(node) for node in emitted],
            sums=sums,
            saved=self.saved if self.is_backward else list(results),
        )

    def phases(self, is_worth_moving: Callable[[Node], bool]) -> dict[Node, Phase]:
        """Moves the chosen nodes out of the loop where it can, along with whatever must follow.

        What does not depend on the state can be hoisted, and what the next state does not depend
        on can be sunk. What is wider than the loop's other values stays, or it would fill memory.
        """
        work, widest = set(self.work), widest_value(self.nodes)
        used_by = users(self.nodes)
        recurrent = set(ancestors(self.next_states))

        def is_narrow(node: Node) -> bool:
            touched = (n.base for n in (node, *node.args))
            return not node.domain and all(n.size <= _SLACK * widest for n in touched if n.varies)

        hoistable: set[Node] = set()
        for node in self.nodes:
            fast = [arg for arg in node.args if arg.varies]
            if node.rate is Rate.TOKEN and is_narrow(node) and hoistable.issuperset(fast):
                hoistable.add(node)
        before = set(ancestors(node for node in work & hoistable if is_worth_moving(node)))

        sinkable: set[Node] = set()
        for node in reversed(self.nodes):
            is_free = node not in recurrent and node not in before and is_narrow(node)
            if is_free and (node.is_total or sinkable.issuperset(used_by[node])):
                sinkable.add(node)
        after: set[Node] = set()
        for node in self.nodes:
            is_chosen = node in sinkable and node in work and is_worth_moving(node)
            if is_chosen or after.intersection(node.args):
                after.add(node)

        def phase(node: Node) -> Phase:
            return Phase.BEFORE if node in before else Phase.AFTER if node in after else Phase.LOOP

        return {node: phase(node) for node in self.work}


def widest_value(nodes: Iterable[Node]) -> int:
    """The size of the largest value that a token is bound to have in memory."""
    products = (
        n for n in nodes if n.kind == "input" or (n.kind == "contract" and n.contraction.k > 1)
    )
    sizes = (n.base.size for product in products for n in (product, *product.args) if n.varies)
    return max(sizes, default=0)
