"""What a kernel is told about a call, and how it finds its buffers from that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from unpadded.backends.cpu.codegen import POINTER, Function, Value
from unpadded.backends.cpu.plan import SEGMENT_ROWS, STEP_ROWS, KernelPlan, Weight
from unpadded.backends.cpu.plan.memory import CACHE_LINE, Index, Place, round_up
from unpadded.backends.cpu.plan.statements import Result
from unpadded.backends.cpu.runtime.gemm import panel_width
from unpadded.backends.cpu.runtime.schedule import Size, Tables
from unpadded.backends.cpu.target import Target
from unpadded.compiler.ir import Node

SLACK = 4 * CACHE_LINE  # after the last buffer, since `gemm` reads whole panels


class Header(IntEnum):
    """The first fields of the frame, an array of int64.

    The addresses of the tensors follow, then those of the axes' offsets, and then the offsets.
    """

    RESUMING = 0
    FAULT_INDEX = 1
    FAULT_BOUND = 2
    TEAM = 3
    SEQUENCES = 4
    TOKENS = 5  # with lanes: how many slots there is room for
    LONGEST_AXIS = 6
    PARTS = 7
    TEAM_SIZE = 8  # how many threads share the columns of one part's products
    TILES = 9  # how many each part may work through before the kernel returns
    REVERSE = 10
    SAVED = 11
    WORKSPACE = 12
    OWNERS = 13  # for a single step, which has no offsets: the sequence of each row, or null
    ROUND = 14  # how many times the kernel has run to its end with this frame


class Status(IntEnum):
    DONE = 0
    PAUSED = 1
    BAD_INDEX = 2
    DIVIDED_BY_ZERO = 3
    FAILED_CHECK = 4  # these two are found by a search, and not by its kernel
    BAD_LOG_PROBS = 5


class Progress(IntEnum):
    """The first fields of each part's scratch memory."""

    STEP = 0
    STATUS = 1
    FAULT_INDEX = 2
    FAULT_BOUND = 3
    STRETCH = 4  # with lanes: how many of the group at hand are done


class Workspace:
    """The layout of a call's temporary memory: packed weights, the schedule, each part's scratch,
    the states, and each part's buffers for the positions of a ragged axis."""

    def __init__(self, plan: KernelPlan, target: Target) -> None:
        self.packed: dict[Weight, int] = {}
        self.weight_bytes = 0
        for weight in plan.weights:
            self.packed[weight] = self.weight_bytes
            self.weight_bytes += round_up(
                weight.shape[0] * packed_bytes(weight, target), CACHE_LINE
            )
        row_bytes = plan.memory.row_bytes
        capacity = plan.tile_rows + STEP_ROWS  # since a tile takes whole steps
        self.rows: dict[Index, int] = {"none": 1, "step": plan.step_rows, "tile": capacity}
        self.rows["segment"] = SEGMENT_ROWS + 1
        self.starts, self.part_bytes = {}, CACHE_LINE
        for index, rows in self.rows.items():
            self.starts[index] = self.part_bytes
            self.part_bytes += round_up(rows * row_bytes["scratch", index], CACHE_LINE) + SLACK
        self.state_bytes = row_bytes["states", "sequence"]
        # For each position of the longest axis: a part's buffers for one row, then for a step.
        self.position_starts = {"none": 0, "step": row_bytes["positions", "none"]}
        self.position_bytes = (
            self.position_starts["step"] + STEP_ROWS * row_bytes["positions", "step"]
        )

    def nbytes(self, sequences: Size, tokens: Size, longest_axis: Size, parts: Size) -> Size:
        """Each member of a team that shares slices counts as a part."""
        part_bytes = longest_axis * self.position_bytes + self.part_bytes + SLACK
        rest = parts * part_bytes + sequences * self.state_bytes + self.weight_bytes
        return Tables.nbytes(parts, tokens, sequences) + rest


def packed_bytes(weight: Weight, target: Target) -> int:
    """The size of one group of a weight, once it is packed."""
    itemsize, (_, k, n) = weight.source.dtype.itemsize, weight.shape
    return k * round_up(n, panel_width(target, itemsize)) * itemsize


class Span(NamedTuple):
    """What a function of a phase is run on. The frame's address comes ahead of these arguments."""

    part: Value
    start: Value  # the first slot
    stop: Value
    tile: Value  # the first slot of the tile
    step: Value
    slice: Value
    thread: Value  # whose scratch memory holds the slice


class Frame:
    """The frame, from inside one function of a kernel. It must be made at the function's start."""

    def __init__(self, f: Function, address: Value, plan: KernelPlan, workspace: Workspace) -> None:
        self.f, self.address, self.plan, self.workspace = f, address, plan, workspace
        self.sequences, self.tokens, self.parts = (
            address[field] for field in (Header.SEQUENCES, Header.TOKENS, Header.PARTS)
        )
        self.longest_axis, self._threads = address[Header.LONGEST_AXIS], self.parts
        if plan.slices > 1:
            self._threads = self.parts.at_least(address[Header.TEAM_SIZE])
        self._on_stack: dict[Place, Value] = {}
        count = len(plan.memory.tensors) + len(plan.loop.ragged_axes)
        self._arrays = [self._pointer(len(Header) + at) for at in range(count)]
        self._saved, self._packed = self._pointer(Header.SAVED), self._pointer(Header.WORKSPACE)
        start = self._packed + workspace.weight_bytes
        self.tables = Tables.at(start, self.parts, self.tokens)
        self._memory = start + Tables.nbytes(self.parts, self.tokens, self.sequences)

    def _pointer(self, field: int) -> Value:
        return (self.address + 8 * field).load(POINTER)

    def tensor(self, array: Node | Result) -> Value:
        return self._arrays[self.plan.memory.tensors.index(array)]

    def offsets(self, axis: int = 0) -> Value:
        """Those of the tokens, or of a ragged axis's positions."""
        if not axis:
            return self.address + 8 * (len(Header) + len(self._arrays))
        ragged_axes = self.plan.loop.ragged_axes
        return self._arrays[ragged_axes.index(axis) - len(ragged_axes)]

    def packed(self, weight: Weight) -> Value:
        return self._packed + self.workspace.packed[weight]

    def scratch(self, part: Value) -> Value:
        return self._memory + part * self.workspace.part_bytes

    def checkpoint(self, state: Node, segment: Value) -> Value:
        """They follow what is saved for the tokens, from the start of a cache line."""
        memory = self.plan.memory
        first = (self.tokens * memory.row_bytes["saved", "slot"] + (CACHE_LINE - 1)) & -CACHE_LINE
        row = segment * memory.row_bytes["checkpoints", "none"]
        return self._saved + (first + row + memory.checkpoints[state].start)

    @contextmanager
    def on_stack(self, places: Iterable[Place], part: Value) -> Iterator[None]:
        """Meanwhile these buffers of one row are local to the function, and so can be registers."""
        copies = {place: self.f.stack(place.pitch) for place in places}
        for place, copy in copies.items():
            self.f.copy(copy, self.buffer(place, part), place.pitch)
        self._on_stack = copies
        yield
        self._on_stack = {}
        for place, copy in copies.items():
            self.f.copy(self.buffer(place, part), copy, place.pitch)

    def buffer(self, place: Place, part: Value | None = None) -> Value:
        if place in self._on_stack:
            return self._on_stack[place]
        if place.region == "tensor":
            return self._arrays[place.start]
        if place.region == "saved":
            return self._saved + self.tokens * place.start
        if place.region == "states":
            return self.scratch(self._threads) + self.sequences * place.start
        assert part is not None
        workspace, rows = self.workspace, self.workspace.rows[place.keyed_by]
        if place.region == "positions":
            origin = self.scratch(self.parts) + self.sequences * workspace.state_bytes
            start = part * workspace.position_bytes + workspace.position_starts[place.keyed_by]
            return origin + part * SLACK + self.longest_axis * (start + rows * place.start)
        return self.scratch(part) + (workspace.starts[place.keyed_by] + rows * place.start)
