"""What a backend runs. The forward pass and the backward pass have this same form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from unpadded._cached import cached
from unpadded.compiler.ir import Node, Rate, ancestors, build, users

_SLACK = 4  # how much wider than the widest value one may be, and still be kept for many tokens
DWARFS = 4  # how many times as large as the values around it a large state is
_LARGE_BYTES = 2**12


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

    Those of `saved` that are keys of `replayable` are large states, each with its next value. A
    backend may keep them for only some tokens, and work the others out again.
    """

    inputs: Sequence[Node]
    states: Sequence[Node]
    next_states: Sequence[Node]
    emitted: Sequence[Node]
    sums: Sequence[Node]
    saved: Sequence[Node]
    is_backward: bool
    replayable: Mapping[Node, Node] = field(default_factory=dict)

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
        parts = self.next_states, self.emitted, self.sums, self.replayable.values(), self.stored
        results = iter(rewrite([node for part in parts for node in part]))
        next_states, emitted, sums, replays, stored = ([next(results) for _ in p] for p in parts)
        return replace(
            self,
            next_states=[build.for_each_token(node) for node in next_states],
            emitted=[build.for_each_token(node) for node in emitted],
            sums=sums,
            saved=self.saved if self.is_backward else stored,
            replayable=dict(zip(self.replayable, replays, strict=True)),
        )

    def phases(
        self, is_worth_moving: Callable[[Node], bool], most: int = 0, staying: Iterable[Node] = ()
    ) -> dict[Node, Phase]:
        """Moves the chosen nodes out of the loop where it can, along with whatever must follow.

        What does not depend on the state can be hoisted, and what the next state does not depend
        on can be sunk, unless it is among `staying`. What has more than `most` elements stays too,
        or it would fill memory. By default that is what is far wider than the loop's other values.
        """
        work, most = set(self.work), most or _SLACK * widest_value(self.nodes)
        used_by = users(self.nodes)
        recurrent = set(ancestors([*self.next_states, *staying]))

        def is_narrow(node: Node) -> bool:
            touched = (n.base for n in (node, *node.args))
            return not node.domain and all(n.size <= most for n in touched if n.varies)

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


def large_states(loop: Loop) -> list[Node]:
    """The states that dwarf all else that a token needs in memory, as a matrix memory does.

    A loop that multiplies a state by a weight has none, since its time goes into that.
    """
    if loop.ragged_axes or any(map(_is_serial_product, ancestors(loop.next_states))):
        return []
    products = [node for node in loop.nodes if node.varies and _is_with_weight(node)]
    traffic = [*(n for n in loop.inputs if n.rate is Rate.TOKEN), *loop.emitted, *products]
    widest = max((n.size for n in [*traffic, *(p.args[0] for p in products)]), default=0)
    largest = max((state.size for state in loop.states), default=0)
    found = [state for state in loop.states if state.size > largest // DWARFS]
    is_large = largest >= DWARFS * widest and sum(n.nbytes for n in found) >= _LARGE_BYTES
    return found if is_large else []


def _is_with_weight(node: Node) -> bool:
    return node.kind == "contract" and node.contraction.k > 1 and node.args[1].rate <= Rate.WEIGHT


def _is_serial_product(node: Node) -> bool:
    return node.rate is Rate.STEP and _is_with_weight(node)


def widest_value(nodes: Iterable[Node]) -> int:
    """The size of the largest value that a token is bound to have in memory."""
    products = (
        n for n in nodes if n.kind == "input" or (n.kind == "contract" and n.contraction.k > 1)
    )
    sizes = (n.base.size for product in products for n in (product, *product.args) if n.varies)
    return max(sizes, default=0)
