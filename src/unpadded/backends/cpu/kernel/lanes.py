"""Emitting the time loop of a widened loop, which has a sequence in each lane.

The caller's tensors stay as they are. A stretch of them is transposed into the cache, stepped
through, and transposed back. What belongs to whole sequences stays there for the whole group.
"""

from __future__ import annotations

from typing import NamedTuple

from unpadded.backends.cpu.codegen import INT, INT32, Function, Value
from unpadded.backends.cpu.kernel.driver import Kernel
from unpadded.backends.cpu.kernel.frame import Frame, Header, Progress, Span
from unpadded.backends.cpu.kernel.phases import emit_tasks
from unpadded.backends.cpu.plan.lanes import LANES, LENGTHS, TIME
from unpadded.backends.cpu.plan.memory import CACHE_LINE, Index, Place
from unpadded.backends.cpu.plan.statements import KernelPhase, Result
from unpadded.backends.cpu.runtime.interleave import interleave_name
from unpadded.compiler.ir import Node

_SMALL_BYTES, _MOST_SMALL_BUFFERS = 128, 16  # about what the registers can hold


class _Rows(NamedTuple):
    """Two arrays: each lane's first row in a tensor, and how many it has."""

    starts: Value
    counts: Value
    keyed_by: Index  # that of the buffers which hold such rows


class _Stretch:
    """A stretch of the group that begins at `edge`, of which so many stretches are `done`."""

    def __init__(self, frame: Frame, edge: Value, done: Value) -> None:
        f, slots, is_backward = frame.f, frame.tables.first_slots, frame.plan.loop.is_backward
        group, steps = edge - is_backward, frame.plan.tile_rows
        last = (slots[group + 1] - slots[group] - 1) / steps
        self.is_first, self.is_last = done.eq(0), done.eq(last)
        self.is_descending = frame.address[Header.REVERSE].ne(is_backward)
        start = self.is_descending.select(last - done, done) * steps
        self.first_slot = slots[group] + start

        offsets, order = frame.offsets(), frame.tables.order(frame.sequences)
        self.sequences = _Rows(f.stack(8 * LANES), f.stack(8 * LANES), "none")
        self.tokens = _Rows(f.stack(8 * LANES), f.stack(8 * LANES), "tile")
        with f.loop(LANES) as lane:
            rank = group * LANES + lane
            is_real, sequence = rank < frame.sequences, order[rank.at_most(frame.sequences - 1)]
            first = offsets[sequence] + start
            self.sequences.starts[lane], self.tokens.starts[lane] = sequence, first
            self.sequences.counts[lane] = is_real.select(1, 0)
            left = is_real.select(offsets[sequence + 1] - first, 0)
            self.tokens.counts[lane] = left.at_least(0).at_most(steps)


class LanedKernel(Kernel):
    @property
    def _is_inline(self) -> bool:
        """A step that fits one function is part of the time loop, with its state in registers."""
        return len(self.plan.tasks[KernelPhase.LOOP]) == 1

    def _emit_phase(self, phase: KernelPhase) -> list[Function]:
        is_loop = phase is KernelPhase.LOOP
        assert is_loop or not self.plan.tasks[phase], "Only products leave the loop."
        return [] if self._is_inline else super()._emit_phase(phase)

    def _schedule(self, frame: Frame) -> None:
        sizes = (frame.sequences, frame.tokens, frame.parts)
        frame.f.call("schedule_groups", frame.tables.first_steps, frame.offsets(), *sizes)

    def _copy_states(self, frame: Frame, is_first: bool) -> None:
        """An empty sequence may be in no group, and has to keep its state all the same."""
        for at, state in enumerate(self.plan.loop.states if is_first else ()):
            nbytes = frame.sequences * (state.nbytes // LANES)
            frame.f.copy(frame.tensor(Result("state", at)), frame.tensor(state), nbytes)

    def _emit_tile(self, frame: Frame, part: Value, edge: Value, goal: Value) -> Value:
        f, progress = frame.f, frame.scratch(part)
        stretch = _Stretch(frame, edge, progress[Progress.STRETCH])
        with f.when(stretch.is_first):
            self._transpose(frame, part, stretch.sequences, is_inwards=True)
        self._transpose(frame, part, stretch.tokens, is_inwards=True)
        if place := self.plan.memory.places.get(LENGTHS):
            counts = stretch.tokens.counts.load(INT.times(LANES))
            frame.buffer(place, part).store(counts.convert("trunc", INT32.times(LANES)))
        count, first = stretch.tokens.counts[0], stretch.first_slot
        with frame.on_stack(self._small_buffers(), part), f.loop(count) as at:
            self._prefetch_emitted(frame, stretch, at)
            slot = first + stretch.is_descending.select(count - 1 - at, at)
            self._step(frame, Span(part, slot, slot + 1, first, edge, f.constant(0), part))
        self._transpose(frame, part, stretch.tokens, is_inwards=False)
        with f.when(stretch.is_last):
            self._transpose(frame, part, stretch.sequences, is_inwards=False)
        self._add_tile_totals(frame, part)
        progress[Progress.STRETCH] = stretch.is_last.select(0, progress[Progress.STRETCH] + 1)
        return stretch.is_last.select(edge + (-1 if self.plan.loop.is_backward else 1), edge)

    def _small_buffers(self) -> list[Place]:
        if not self._is_inline:
            return []
        places = dict.fromkeys(self.plan.memory.places.values())
        rows = (p for p in places if (p.region, p.keyed_by) == ("scratch", "none"))
        return [place for place in rows if place.pitch <= _SMALL_BYTES][:_MOST_SMALL_BUFFERS]

    def _step(self, frame: Frame, span: Span) -> None:
        if place := self.plan.memory.places.get(TIME):
            frame.buffer(place, span.part).store((span.start - span.tile).convert("trunc", INT32))
        if self._is_inline:
            emit_tasks(frame, span, self.plan.tasks[KernelPhase.LOOP], KernelPhase.LOOP)
        for function in self.phases[KernelPhase.LOOP]:
            frame.f.call(function.name, frame.address, *span)

    def _prefetch_emitted(self, frame: Frame, stretch: _Stretch, step: Value) -> None:
        """Steps leave the memory idle, so each fetches where `LANES` results of one lane go."""
        token = stretch.tokens.starts[step & (LANES - 1)] + (step & -LANES)
        for at, node in enumerate(self.plan.loop.emitted):
            first = frame.tensor(Result("emitted", at)) + token * (node.nbytes // LANES)
            with frame.f.loop(node.nbytes, step=CACHE_LINE) as offset:
                (first + offset).prefetch(for_writing=True)

    def _transpose(self, frame: Frame, part: Value, rows: _Rows, is_inwards: bool) -> None:
        """Inputs go in, and results come out. A state does both, and a total starts from zero."""
        for array, node in self.plan.memory.transposed.items():
            place = self.plan.memory.places[array]
            goes_in = isinstance(array, Node) or array.kind == "state"
            comes_out = isinstance(array, Result) or array.is_total
            if place.keyed_by == rows.keyed_by and (goes_in if is_inwards else comes_out):
                ends = frame.tensor(array), frame.buffer(place, part)
                name = interleave_name(node.dtype.itemsize, is_inwards)
                frame.f.call(name, *ends, node.size // LANES, rows.starts, rows.counts)
