"""Finding a token's row in each kind of buffer."""

from __future__ import annotations

from typing import NamedTuple

from unpadded.backends.cpu.codegen import Value
from unpadded.backends.cpu.kernel.footprints import Locate
from unpadded.backends.cpu.kernel.frame import Frame, Span
from unpadded.backends.cpu.kernel.shifts import state_in
from unpadded.backends.cpu.plan.memory import Index
from unpadded.backends.cpu.plan.statements import Result
from unpadded.compiler.ir import Node

Picks = dict[Index, Value | int]  # a token's row, by what a buffer is keyed by


def total_buffer(frame: Frame, node: Node, part: Value) -> Value:
    """Where a part sums its share of a total over all tokens."""
    result, own = frame.plan.memory.places[node], frame.plan.own_totals[node]
    return part.eq(0).select(frame.buffer(result), frame.buffer(own, part))


class Rows(NamedTuple):
    """Those of the slots that a function of a phase is run on."""

    frame: Frame
    span: Span

    def picks(self, slot: Value) -> Picks:
        tables = self.frame.tables
        return {
            "token": tables.tokens[slot],
            "sequence": tables.sequences[slot],
            "slot": slot,
            "tile": slot - self.span.tile,
            "segment": slot - tables.first_slots[self.span.step],
            "step": slot - self.span.start,
            "none": 0,
        }

    def positions(self, axis: int, picks: Picks) -> tuple[Value, Value]:
        """Where a sequence's positions start in the whole ragged axis, and how many it has."""
        offsets = self.frame.offsets(axis)
        first = offsets[picks["sequence"]]
        return first, offsets[picks["sequence"] + 1] - first

    def locator(self, picks: Picks, first: Value | int = 0, position: Value | int = 0) -> Locate:
        frame, plan = self.frame, self.frame.plan

        def locate(array: Node | Result) -> Value | None:
            if isinstance(array, Node) and array in plan.tile_totals:
                return frame.buffer(plan.tile_totals[array], self.span.part)
            if isinstance(array, Node) and array in plan.own_totals:
                return total_buffer(frame, array, self.span.part)
            if (place := plan.memory.places.get(array)) is None:
                return None
            row = picks[place.keyed_by]
            if place.ragged_axis:
                row = position + (first if place.region == "tensor" else row * frame.longest_axis)
            offset = (row + place.rows_ahead) * place.pitch
            if not place.slice_bytes:
                return state_in(frame.buffer(place, self.span.part) + offset, place)
            # Where the whole row would start, if the other slices were there too.
            offset = self.span.slice * -place.slice_bytes + offset
            return frame.buffer(place, self.span.thread) + offset

        return locate
