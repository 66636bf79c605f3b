"""From a staged loop to tasks and buffers. Nothing here depends on LLVM."""

from __future__ import annotations

from typing import NamedTuple

from unpadded.backends.cpu.plan.fusion import Task, fuse
from unpadded.backends.cpu.plan.memory import CACHE_LINE, Memory, Place, round_up
from unpadded.backends.cpu.plan.normalize import normalize
from unpadded.backends.cpu.plan.statements import Statement, statements
from unpadded.compiler.ir import Layout, Node, Rate
from unpadded.compiler.ir.maps import TRANSCENDENTAL
from unpadded.compiler.stage import Loop, Phase
from unpadded.compiler.stage.inference import fold_weights

STEP_ROWS = 48  # the most sequences that a thread steps through together
_TILE_ROWS = 144
_MOST_TILE_BYTES = 2**24


class Weight(NamedTuple):
    """The right operand of products, and where its packed copy goes."""

    source: Node
    strides: tuple[int, ...]  # of `[groups, k, n]`
    offset: int
    shape: tuple[int, int, int]


def phases(loop: Loop) -> dict[Node, Phase]:
    """Only products gain from many rows at once. The rest stays where its data is in the cache."""
    return loop.phases(lambda node: node.kind == "contract")


def weight_of(product: Node) -> Weight:
    (groups, _, k, n), right = product.contraction, product.args[1]
    source, layout = right.window
    if layout.strides_over((groups, k, n)) is None:
        source, layout = right, Layout.of([right.size])
    return Weight(source, layout.strides_over((groups, k, n)) or (), layout.offset, (groups, k, n))


class KernelPlan:
    """A thread works through its steps a *tile* at a time: the phase before the loop for the whole
    tile, then each step, then the phase after. What passes between them stays in the cache.

    A loop that `is_packed` has been through `with_panels`, and its last inputs are the values of
    `folded`. The tokens of one that `is_single_step` are rows that need not wait for each other.
    """

    def __init__(self, loop: Loop, is_packed: bool = False, is_single_step: bool = False) -> None:
        self.is_packed, self.is_single_step = is_packed, is_single_step
        loop = normalize(loop)
        loop, self.folded = fold_weights(loop) if is_packed else (loop, [])
        self.loop = loop
        self.phases = phases(loop)
        self.statements: list[Statement] = [s for s in statements(loop, self.phases) if s.node.size]
        self.tasks: dict[Phase, list[Task]] = {
            phase: fuse([s for s in self.statements if s.phase is phase]) for phase in Phase
        }
        self.memory = memory = Memory(loop, self.tasks)
        products = [node for node in loop.work if node.kind == "contract" and not node.is_total]
        self.weights = {} if is_packed else _rows_of_weights(products)
        for weight in self.weights:
            memory.position_of(weight.source)

        # Each thread sums into a copy of its own, but the first into the result itself.
        shared = [node for node in loop.totals if node.rate is Rate.WEIGHT]
        self.own_totals = {node: self._for_each_thread(node) for node in shared}
        # One addition for each token would lose precision, so a tile is summed by itself first.
        self.tile_totals = {n: self._for_each_thread(n) for n in shared if n.kind == "map"}

        row_bytes = memory.row_bytes["scratch", "tile"]
        self.tile_rows = max(1, min(_TILE_ROWS, _MOST_TILE_BYTES // max(row_bytes, 1)))

    def _for_each_thread(self, node: Node) -> Place:
        return self.memory.allocate("scratch", "none", round_up(node.nbytes, CACHE_LINE))

    def cost(self, axis: int = 0) -> int:
        """The rough time of one token, or of each position of a ragged axis, in multiply-adds."""
        return sum(_cost(s) for s in self.statements if s.domain == axis)


def _rows_of_weights(products: list[Node]) -> dict[Weight, int | None]:
    """How many rows each weight multiplies for a token, if they are contiguous and countable."""
    found: dict[Weight, int | None] = {}
    for product in products:
        weight, (groups, m, k, _) = weight_of(product), product.contraction
        strides = product.args[0].window[1].strides_over((groups, m, k))
        rows = found.get(weight, 0)
        is_plain = strides and strides[2] == 1 and not product.domain
        found[weight] = rows + m if is_plain and rows is not None else None
    return found


def _cost(statement: Statement) -> int:
    if statement.is_product:
        return int(statement.node.size * statement.node.contraction.k)
    return statement.write.layout.size * (24 if statement.op in TRANSCENDENTAL else 2)
