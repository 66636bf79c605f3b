"""Where each value lives: for as short a time, and so in as small a buffer, as its uses allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from unpadded.backends.cpu.plan.fusion import Task
from unpadded.backends.cpu.plan.in_place import distance_moved, is_update, updated_state
from unpadded.backends.cpu.plan.lanes import LENGTHS, TIME
from unpadded.backends.cpu.plan.replay import Replayed
from unpadded.backends.cpu.plan.statements import KernelPhase, Result, Statement
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.stage import Loop

CACHE_LINE = 64

Region: TypeAlias = Literal["tensor", "saved", "checkpoints", "states", "scratch", "positions"]
# What picks a row of a buffer. "tile", "segment" and "step" count the slots from their start.
Index: TypeAlias = Literal["token", "sequence", "slot", "tile", "segment", "step", "none"]


class Place(NamedTuple):
    """A buffer with rows `pitch` bytes apart.

    In the region "tensor", `start` is a position in `Memory.tensors`. In the others it is the sum
    of the pitches of the buffers before it that have the same index.

    With a `ragged_axis`, a row of the index is itself a run of rows, one for each position. With
    `slice_bytes`, it holds only the slice at hand, and each thread has its own. A state that
    `moves_by` some bytes at each step has room for that, and its row opens with its present offset.
    """

    region: Region
    start: int
    keyed_by: Index
    pitch: int
    ragged_axis: int = 0
    slice_bytes: int = 0
    rows_ahead: int = 0  # of the row that the index picks
    moves_by: int = 0


def pitch_of(nbytes: int) -> int:
    """An odd number of cache lines, so that a column does not fall into a few sets of the cache."""
    if nbytes <= CACHE_LINE // 2:
        return round_up(nbytes, 8)
    return (round_up(nbytes, CACHE_LINE) // CACHE_LINE | 1) * CACHE_LINE


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def totals_in_order(loop: Loop) -> list[Node]:
    """Those that are results of the loop as they stand come first."""
    return list(dict.fromkeys([*(node for node in loop.sums if node in loop.totals), *loop.totals]))


class Memory:
    def __init__(
        self,
        loop: Loop,
        tasks: Mapping[KernelPhase, Sequence[Task]],
        replayed: Sequence[Replayed],
        slices: int,
        lanes: int,
    ) -> None:
        self.places: dict[Node | Result, Place] = {}
        # Those whose addresses the caller passes. What it has to derive from the inputs comes last.
        self.tensors: list[Node | Result] = [*loop.inputs]
        self.tensors += [Result("state", at) for at in range(len(loop.states))]
        # With lanes, the arrays that the kernel works on in a transposed copy, and their values.
        self.transposed: dict[Node | Result, Node] = {}
        self._has_lanes = lanes > 1
        self.row_bytes: dict[tuple[Region, Index], int] = defaultdict(int)

        for at, state in enumerate(loop.states):
            if moves_by := distance_moved(loop.next_states[at]):
                room = round_up(CACHE_LINE + 2 * state.nbytes + abs(moves_by), CACHE_LINE)
                place = self.allocate("states", "sequence", room)
                self.places[Result("state", at)] = place._replace(moves_by=moves_by)
            # Whole cache lines, or two threads would fight over one at every step.
            elif state.nbytes % CACHE_LINE and lanes == 1:
                place = self.allocate("states", "sequence", round_up(state.nbytes, CACHE_LINE))
                self.places[Result("state", at)] = place
            else:
                self._pass_in(Result("state", at), "sequence", state)
            self.places[state] = self.places[Result("state", at)]
        for node in filter(is_update, loop.nodes):
            self.places[node] = self.places[updated_state(node)]
        for node in loop.saved:
            self.places[node] = self.allocate("saved", "slot", pitch_of(node.nbytes))
        self.checkpoints = {
            state: self.allocate("checkpoints", "none", round_up(state.nbytes, CACHE_LINE))
            for state, _ in replayed
        }
        for at, (state, ends) in enumerate(replayed if loop.is_backward else (), len(loop.states)):
            window = self._scratch(state, "segment", slices)
            ahead = window._replace(rows_ahead=1)
            self.places |= {
                state: window,
                ends[0]: window,
                ends[1]: ahead,
                Result("state", at): ahead,
            }
        for at, node in enumerate(loop.emitted):
            self._pass_in(Result("emitted", at), "token", node)
        for node in totals_in_order(loop):
            self._pass_in(node, _INDEX_OF_RATE[node.rate], node)

        sites: dict[Node | Result, set[_Site]] = defaultdict(set)
        for site, statement in _sites(tasks):
            weights = statement.is_product and not statement.node.is_total
            for access in (*statement.reads[: 1 if weights else None], statement.write):
                sites[access.array].add(site)
        for array, seen in sites.items():
            if array in self.places or not isinstance(array, Node) or array.kind == "constant":
                continue
            if array in (TIME, LENGTHS):
                self.places[array] = self.allocate("scratch", "none", array.nbytes)
            elif array.kind == "input" or not array.varies:
                self._pass_in(array, _INDEX_OF_RATE[array.rate], array)
            elif array.ragged_axis and len({site[:3] for site in seen}) > 1:
                place = self.allocate("positions", _lifetime(seen), pitch_of(array.nbytes))
                self.places[array] = place._replace(ragged_axis=array.ragged_axis)
            elif len(seen) > 1 or array.kind not in ("map", "gather"):
                is_sliced = all(site.phase.is_stepped for site in seen)
                self.places[array] = self._scratch(
                    array, _lifetime(seen), slices if is_sliced else 1
                )

    def _scratch(self, node: Node, index: Index, slices: int) -> Place:
        place = self.allocate("scratch", index, pitch_of(node.nbytes // slices))
        return place._replace(slice_bytes=node.nbytes // slices) if slices > 1 else place

    def allocate(self, region: Region, index: Index, pitch: int) -> Place:
        start = self.row_bytes[region, index]
        is_one_row = (region, index) == ("scratch", "none")
        self.row_bytes[region, index] += round_up(pitch, CACHE_LINE) if is_one_row else pitch
        return Place(region, start, index, pitch)

    def position_of(self, array: Node | Result) -> int:
        if array not in self.tensors:
            self.tensors.append(array)
        return self.tensors.index(array)

    def _pass_in(self, array: Node | Result, index: Index, node: Node) -> None:
        place = Place("tensor", self.position_of(array), index, node.nbytes, node.ragged_axis)
        if self._has_lanes and index != "none":
            self.transposed[array] = node
            place = self.allocate("scratch", "tile" if index == "token" else "none", node.nbytes)
        self.places[array] = place


_INDEX_OF_RATE: dict[Rate, Index] = {
    Rate.CONSTANT: "none",
    Rate.WEIGHT: "none",
    Rate.SEQUENCE: "sequence",
    Rate.TOKEN: "token",
    Rate.STEP: "sequence",  # a static of a widened loop
}


class _Site(NamedTuple):
    phase: KernelPhase
    task: int
    run: int
    nest: int


def _sites(tasks: Mapping[KernelPhase, Sequence[Task]]) -> Iterator[tuple[_Site, Statement]]:
    for phase in KernelPhase:
        for at, task in enumerate(tasks[phase]):
            if isinstance(task, Statement):
                yield _Site(phase, at, 0, 0), task
                continue
            for run, (_, nests) in enumerate(task):
                for number, nest in enumerate(nests):
                    yield from ((_Site(phase, at, run, number), s) for s in nest.statements)


def _lifetime(sites: set[_Site]) -> Index:
    if len({site[:2] for site in sites}) == 1:
        return "none"
    phases = {site.phase for site in sites}
    if not all(phase.is_stepped for phase in phases):
        return "tile"
    return "step" if len(phases) == 1 else "segment"
