"""Emitting a kernel: the time loop, and what it does before and after.

`run(frame)` returns a `Status`. When that is `PAUSED`, another call goes on from the same step.
"""

from __future__ import annotations

import torch

from unpadded.backends.cpu.codegen import INT, POINTER, RANGE_BODY, TYPES, Function, Module, Value
from unpadded.backends.cpu.kernel.frame import Frame, Header, Progress, Span, Status, Workspace
from unpadded.backends.cpu.kernel.phases import emit_phase
from unpadded.backends.cpu.kernel.products import starts_itself
from unpadded.backends.cpu.kernel.rows import total_buffer
from unpadded.backends.cpu.kernel.segments import emit_segments, run_segments
from unpadded.backends.cpu.kernel.shifts import start_state, state_in
from unpadded.backends.cpu.kernel.weights import pack_weights
from unpadded.backends.cpu.plan import SEGMENT_ROWS, STEP_ROWS, KernelPlan
from unpadded.backends.cpu.plan.statements import KernelPhase, Result
from unpadded.backends.cpu.runtime.team import emit_members, run_team
from unpadded.backends.cpu.target import Target

_SHARE = 2**14  # the elements of a total that one thread adds up at a time


class Kernel:
    def __init__(self, plan: KernelPlan, target: Target, name: str) -> None:
        self.plan, self.module = plan, Module(target)
        self.workspace = Workspace(plan, target)
        self.phases = {phase: self._emit_phase(phase) for phase in KernelPhase}
        if plan.is_by_segment:
            self.segments = emit_segments(self.module, plan, self.workspace, self.phases)
        dtypes = dict.fromkeys(node.dtype for node in plan.own_totals)
        self.adders = {dtype: _emit_adder(self.module, dtype).name for dtype in dtypes}
        self._emit_run(name, self._emit_parts(), self._emit_join())

    def _emit_phase(self, phase: KernelPhase) -> list[Function]:
        return emit_phase(self.module, self.plan, self.workspace, phase)

    def _frame(self, f: Function) -> Frame:
        return Frame(f, f.args[-1], self.plan, self.workspace)

    def _emit_run(self, name: str, parts: Function, join: Function) -> None:
        def lead(f: Function, team: Value, address: Value) -> None:
            address[Header.TEAM] = team
            f.call(parts.name, 0, 1, address)

        f = self.module.function(name, POINTER, returns=INT)
        frame, members = self._frame(f), emit_members(self.module, lead)
        with f.when(frame.address[Header.RESUMING].eq(0)):
            self._schedule(frame)
            with f.when(frame.address[Header.ROUND].eq(0)):
                pack_weights(frame)
            self._copy_states(frame, is_first=True)
        has_team = frame.address[Header.TEAM_SIZE] > 1
        with f.when(has_team):
            run_team(f, members, frame.address[Header.TEAM_SIZE], frame.address)
        with f.when(~has_team):
            f.in_parallel(parts, frame.parts, 1, frame.address)
        frame.address[Header.RESUMING] = 1

        status = f.variable(Status.DONE)
        with f.loop(frame.parts) as part:
            progress = frame.scratch(part)
            with f.when(progress[Progress.STATUS] > status.value):
                status.value = progress[Progress.STATUS]
                frame.address[Header.FAULT_INDEX] = progress[Progress.FAULT_INDEX]
                frame.address[Header.FAULT_BOUND] = progress[Progress.FAULT_BOUND]
        with f.when(status.value.eq(Status.DONE)):
            frame.address[Header.ROUND] += 1
            self._copy_states(frame, is_first=False)
            if self.plan.own_totals:
                shares = -(-max(node.size for node in self.plan.own_totals) // _SHARE)
                with f.when(frame.parts > 1):
                    f.in_parallel(join, shares, 1, frame.address)
        f.leave(status.value)

    def _schedule(self, frame: Frame) -> None:
        if self.plan.is_single_step:
            rows = (frame.address[Header.OWNERS], frame.tokens, frame.parts, STEP_ROWS)
            frame.f.call("schedule_rows", frame.tables.first_steps, *rows)
            return
        shape = (1, SEGMENT_ROWS) if self.plan.is_by_segment else (STEP_ROWS, 1)
        sizes = (frame.sequences, frame.tokens, frame.parts, *shape)
        reverse = frame.address[Header.REVERSE]
        frame.f.call("schedule", frame.tables.first_steps, frame.offsets(), *sizes, reverse)

    def _copy_states(self, frame: Frame, is_first: bool) -> None:
        for at, state in enumerate(self.plan.loop.states):
            place = self.plan.memory.places[state]
            if place.region == "tensor" and not is_first:  # it has been kept in the result itself
                continue
            first, last = frame.tensor(state), frame.tensor(Result("state", at))
            with frame.f.loop(frame.sequences) as sequence:
                row = frame.buffer(place) + sequence * place.pitch
                if is_first:
                    start_state(row, place, state.nbytes)
                own, offset = state_in(row, place), sequence * state.nbytes
                ends = (own, first + offset) if is_first else (last + offset, own)
                frame.f.copy(*ends, state.nbytes)

    def _emit_parts(self) -> Function:
        f = self.module.function("parts", *RANGE_BODY)
        frame = self._frame(f)
        with f.flushing_denormals(), f.loop(f.args[1], start=f.args[0]) as part:
            progress = frame.scratch(part)
            ends = (frame.tables.first_steps[part], frame.tables.first_steps[part + 1])
            origin, goal = ends[::-1] if self.plan.loop.is_backward else ends
            with f.when(frame.address[Header.RESUMING].eq(0)):
                progress[Progress.STEP], progress[Progress.STRETCH] = origin, 0
                for node in self.plan.own_totals:
                    with f.when(origin.eq(goal) | (not starts_itself(node))):
                        f.fill_with_zeros(total_buffer(frame, node, part), node.nbytes)
                for node, place in self.plan.tile_totals.items():
                    f.fill_with_zeros(frame.buffer(place, part), node.nbytes)
            progress[Progress.STATUS] = Status.DONE
            tiles = f.variable(frame.address[Header.TILES])
            top = f.mark()
            is_going = progress[Progress.STEP].ne(goal) & progress[Progress.STATUS].eq(Status.DONE)
            with f.when(is_going & (tiles.value > 0), then_jump_to=top):
                progress[Progress.STEP] = self._emit_tile(
                    frame, part, progress[Progress.STEP], goal
                )
                tiles.value -= 1
            with f.when(is_going):
                progress[Progress.STATUS] = Status.PAUSED
        return f

    def _emit_tile(self, frame: Frame, part: Value, edge: Value, goal: Value) -> Value:
        """Runs the steps from the boundary `edge` that fit in a tile, and gives the next edge."""
        f, slots, is_backward = frame.f, frame.tables.first_slots, self.plan.loop.is_backward
        direction = -1 if is_backward else 1
        # Tiles of equal size, since a small last one would stream all the weights for little.
        left = (slots[goal] - slots[edge]) * direction
        even = left / ((left + (self.plan.tile_rows - 1)) / self.plan.tile_rows)
        reach = f.variable(edge + direction)
        top = f.mark()
        with f.when((slots[reach.value] - slots[edge]) * direction < even, then_jump_to=top):
            reach.value += direction
        first, last = (reach.value, edge) if is_backward else (edge, reach.value)

        def run(phase: KernelPhase, start: Value, stop: Value) -> None:
            for function in self.phases[phase]:
                span = Span(
                    part, slots[start], slots[stop], slots[first], start, f.constant(0), part
                )
                f.call(function.name, frame.address, *span)

        run(KernelPhase.BEFORE, first, last)
        if self.plan.is_by_segment:
            run_segments(frame, self.segments, part, first, last)
        else:
            with f.loop(last - first) as count:
                step = last - 1 - count if is_backward else first + count
                run(KernelPhase.LOOP, step, step + 1)
        run(KernelPhase.AFTER, first, last)
        self._add_tile_totals(frame, part)
        return reach.value

    def _add_tile_totals(self, frame: Frame, part: Value) -> None:
        f = frame.f
        for node, place in self.plan.tile_totals.items():
            share = frame.buffer(place, part)
            f.call(self.adders[node.dtype], total_buffer(frame, node, part), share, 0, node.size)
            f.fill_with_zeros(share, node.nbytes)

    def _emit_join(self) -> Function:
        """Adds the other parts' totals to the first part's, always in the same order."""
        f = self.module.function("join", *RANGE_BODY)
        frame = self._frame(f)
        with f.loop(f.args[1], start=f.args[0]) as share, f.loop(frame.parts, start=1) as part:
            for node, place in self.plan.own_totals.items():
                ends = frame.buffer(self.plan.memory.places[node]), frame.buffer(place, part)
                start = share * _SHARE
                f.call(self.adders[node.dtype], *ends, start, (start + _SHARE).at_most(node.size))
        return f


def _emit_adder(module: Module, dtype: torch.dtype) -> Function:
    """`total[start:stop] += share[start:stop]`. A loop for each of many totals would slow LLVM."""
    f = module.function(f"add_{TYPES[dtype]}", POINTER, POINTER, INT, INT)
    (total, share, start, stop), widest = f.args, f.target.lanes(dtype.itemsize)
    middle = (stop & -widest).at_least(start)
    for first, last, lanes in ((start, middle, widest), (middle, stop, 1)):
        with f.loop(last, start=first, step=lanes) as index:
            type, offset = TYPES[dtype].times(lanes), index * dtype.itemsize
            (total + offset).store((total + offset).load(type) + (share + offset).load(type))
    return f
