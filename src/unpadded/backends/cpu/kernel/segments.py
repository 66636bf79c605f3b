"""Emitting the steps of a plan that goes by segment: one slice after another, through a tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from unpadded.backends.cpu.codegen import INT, POINTER, RANGE_BODY, Function, Module, Value
from unpadded.backends.cpu.kernel.frame import Frame, Header, Span, Workspace
from unpadded.backends.cpu.plan import KernelPlan
from unpadded.backends.cpu.plan.statements import KernelPhase, Statement
from unpadded.backends.cpu.runtime.team import share

Phases = Mapping[KernelPhase, Sequence[Function]]


def emit_segments(
    module: Module, plan: KernelPlan, workspace: Workspace, phases: Phases
) -> Function:
    """What each of the threads that share a tile's slices runs."""
    f = module.function("segments", *RANGE_BODY)
    member, _, record = f.args
    address, part, first, last, members = f.unpack(record, [POINTER, *[INT] * 4])
    frame = Frame(f, address, plan, workspace)
    slots, is_backward = frame.tables.first_slots, plan.loop.is_backward
    bundle = plan.slices // plan.bundles
    start, stop = (edge * plan.bundles / members * bundle for edge in (member, member + 1))
    with f.loop(stop, start=start) as slice, f.loop(last - first) as count:
        segment = last - 1 - count if is_backward else first + count
        rows = slots[segment], slots[segment + 1], slots[first]
        span = Span(part, *rows, segment, slice, part + member)
        _copy_checkpoints(frame, span)
        for phase in (KernelPhase.REPLAY, KernelPhase.LOOP):
            _run_steps(frame, span, phase, phases[phase])
    return f


def _run_steps(frame: Frame, span: Span, phase: KernelPhase, functions: Sequence[Function]) -> None:
    f, tasks = frame.f, frame.plan.tasks[phase]
    if len(tasks) == 1 and not isinstance(tasks[0], Statement):  # it goes slot by slot
        f.call(functions[0].name, frame.address, *span)
        return
    with f.loop(span.stop - span.start) as at:
        slot = span.stop - 1 - at if frame.plan.is_descending(phase) else span.start + at
        for function in functions:
            f.call(function.name, frame.address, *span._replace(start=slot, stop=slot + 1))


def run_segments(frame: Frame, segments: Function, part: Value, first: Value, last: Value) -> None:
    f, team = frame.f, frame.address[Header.TEAM]
    members = f.variable(1)
    with f.when(team.ne(0)):
        members.value = team.convert("inttoptr", POINTER)[0].at_most(frame.plan.bundles)
    record = f.record([frame.address, part, first, last, members.value])
    with f.when(members.value > 1):
        share(f, team.convert("inttoptr", POINTER), segments, members.value, members.value, record)
    with f.when(members.value.eq(1)):
        f.call(segments.name, 0, 1, record)


def _copy_checkpoints(frame: Frame, span: Span) -> None:
    """From the states as a segment starts, or back into the first row of their windows."""
    plan = frame.plan
    for state, _ in plan.replayed:
        place, nbytes = plan.memory.places[state], state.nbytes // plan.slices
        checkpoint = frame.checkpoint(state, span.step) + span.slice * nbytes
        if plan.loop.is_backward:
            frame.f.copy(frame.buffer(place, span.thread), checkpoint, nbytes)
        else:
            row = frame.buffer(place) + frame.tables.sequences[span.start] * place.pitch
            frame.f.copy(checkpoint, row + span.slice * nbytes, nbytes)
