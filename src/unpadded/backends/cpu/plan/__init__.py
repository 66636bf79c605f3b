"""From a staged loop to tasks and buffers. Nothing here depends on LLVM."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from unpadded.backends.cpu.plan.fusion import Task, fuse
from unpadded.backends.cpu.plan.in_place import in_place, updated_state
from unpadded.backends.cpu.plan.lanes import STRETCH_ROWS
from unpadded.backends.cpu.plan.memory import CACHE_LINE, Memory, Place, pitch_of, round_up
from unpadded.backends.cpu.plan.normalize import normalize
from unpadded.backends.cpu.plan.replay import with_replays
from unpadded.backends.cpu.plan.slices import (
    Slicing,
    outgoing_reductions,
    slicings,
    stay_apart,
    with_partial_reductions,
)
from unpadded.backends.cpu.plan.statements import KernelPhase, Statement, statements
from unpadded.compiler.ir import Layout, Node, Rate
from unpadded.compiler.ir.maps import TRANSCENDENTAL
from unpadded.compiler.stage import Loop, Phase
from unpadded.compiler.stage.inference import fold_weights
from unpadded.compiler.stage.loop import DWARFS, large_states

STEP_ROWS = 48  # the most sequences that a thread steps through together
SEGMENT_ROWS = 32  # a power of two
_TILE_ROWS = 144
_MOST_TILE_BYTES = 2**24
_CACHED_TILE_BYTES = 2**19


class Weight(NamedTuple):
    """The right operand of products, and where its packed copy goes."""

    source: Node
    strides: tuple[int, ...]  # of `[groups, k, n]`
    offset: int
    shape: tuple[int, int, int]
    is_rounded: bool  # to bfloat16, once it is packed


def weight_of(product: Node) -> Weight:
    (groups, _, k, n), right = product.contraction, product.args[1]
    if product.is_widening:
        (right,) = right.args
    source, layout = right.window
    if layout.strides_over((groups, k, n)) is None:
        source, layout = right, Layout.of([right.size])
    strides = layout.strides_over((groups, k, n)) or ()
    return Weight(source, strides, layout.offset, (groups, k, n), product.is_widening)


class KernelPlan:
    """A thread works through its steps a *tile* at a time: the phase before the loop for the whole
    tile, then each step, then the phase after. What passes between them stays in the cache.

    Large states go another way, *by segment*: up to `SEGMENT_ROWS` tokens of one sequence, which
    the schedule counts as one step. Each of their `slices` goes through a whole tile by itself.

    A loop that `is_packed` has been through `with_panels`, and its last inputs are the values of
    `folded`. The tokens of one that `is_single_step` are rows that need not wait for each other.
    With several `lanes` the loop has been `widened`, and a tile is one stretch of one group.
    """

    def __init__(
        self, loop: Loop, is_packed: bool = False, is_single_step: bool = False, lanes: int = 1
    ) -> None:
        self.is_packed, self.is_single_step, self.lanes = is_packed, is_single_step, lanes
        own, (loop, self.replayed) = len(loop.states), with_replays(loop)
        # What is saved lies in the order of the schedule, so both passes must have the same one.
        is_large = self.replayed or (not loop.saved and large_states(loop))
        self.is_by_segment = bool(is_large) and lanes == 1  # widening makes any state look large
        may_shift = lanes == 1 and not is_single_step
        loop = normalize(loop if self.replayed else in_place(loop, may_shift))
        loop, self.folded = fold_weights(loop) if is_packed else (loop, [])
        loop, self.phases, self.statements, slicing = self._staged(loop, len(loop.states) - own)
        self.slices, self.bundles = slicing
        self.outgoing = outgoing_reductions(self.statements)
        self.tasks: dict[KernelPhase, list[Task]] = {
            phase: fuse([s for s in self.statements if s.phase is phase]) for phase in KernelPhase
        }
        self.loop = loop = replace(
            loop, states=loop.states[:own], next_states=loop.next_states[:own]
        )
        self.memory = memory = Memory(loop, self.tasks, self.replayed, self.slices, lanes)
        products = [s.node for s in self.statements if s.is_product and not s.node.is_total]
        self.weights = {} if is_packed else _rows_of_weights(products)
        for weight in self.weights:
            memory.position_of(weight.source)

        # Each thread sums into a copy of its own, but the first into the result itself.
        shared = [node for node in loop.totals if node.rate is Rate.WEIGHT]
        self.own_totals = {node: self._for_each_thread(node) for node in shared}
        # One addition for each token would lose precision, so a tile is summed by itself first.
        self.tile_totals = {n: self._for_each_thread(n) for n in shared if n.kind == "map"}
        # The terms of a total are tokens, and those in bfloat16 have to come two to a word.
        narrow = (arg.base for node in shared if node.is_widening for arg in node.args)
        self.pairs = {
            node: memory.allocate("scratch", "tile", pitch_of(2 * node.nbytes))
            for node in dict.fromkeys(narrow)
        }

        row_bytes = memory.row_bytes["scratch", "tile"]
        most_bytes = _MOST_TILE_BYTES if products else _CACHED_TILE_BYTES
        self.tile_rows = max(1, min(_TILE_ROWS, most_bytes // max(row_bytes, 1)))
        if lanes > 1:
            self.tile_rows = STRETCH_ROWS

    def _staged(self, loop: Loop, replayed: int) -> _Staged:
        if not self.is_by_segment:
            # Only products gain from many rows at once. The rest stays where its data is cached.
            return _stage(loop, lambda node: node.kind == "contract")
        # All that can leaves the steps, so that what is left of them may fall into slices.
        most = max(state.size for state in loop.states) // DWARFS
        stage = partial(_stage, is_worth_moving=lambda node: True, most=most, replayed=replayed)
        changing = [*loop.states, *(end for _, ends in self.replayed for end in ends)]
        staged = cache(lambda bundles: stage(with_partial_reductions(loop, bundles, most)))
        for slicing in slicings(loop, most):
            if stay_apart(staged(slicing.bundles).statements, changing, slicing):
                return staged(slicing.bundles)._replace(slicing=slicing)
        return stage(loop)

    def _for_each_thread(self, node: Node) -> Place:
        return self.memory.allocate("scratch", "none", round_up(node.nbytes, CACHE_LINE))

    @property
    def step_rows(self) -> int:
        return 1 if self.is_by_segment or self.lanes > 1 else STEP_ROWS

    def is_descending(self, phase: KernelPhase) -> bool:
        """Whether its slots have to be taken from the last to the first."""
        return self.is_by_segment and self.loop.is_backward and phase is KernelPhase.LOOP

    def cost(self, axis: int = 0) -> int:
        """The rough time of one token, or of each position of a ragged axis, in multiply-adds."""
        return sum(cost_of(s) for s in self.statements if s.domain == axis)


class _Staged(NamedTuple):
    loop: Loop
    phases: dict[Node, Phase]
    statements: list[Statement]
    slicing: Slicing = Slicing()


def _stage(
    loop: Loop, is_worth_moving: Callable[[Node], bool], most: int = 0, replayed: int = 0
) -> _Staged:
    states = set(loop.states)  # whose memory the next step overwrites
    readers = (n for n in loop.work if any(updated_state(a.base) in states for a in n.args))
    phases = loop.phases(is_worth_moving, most, readers)
    found = statements(loop, phases, replayed, most)
    return _Staged(loop, phases, [statement for statement in found if statement.node.size])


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


def cost_of(statement: Statement) -> int:
    if statement.is_product:
        return int(statement.node.size * statement.node.contraction.k)
    return statement.write.layout.size * (24 if statement.op in TRANSCENDENTAL else 2)
