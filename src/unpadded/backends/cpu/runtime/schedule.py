"""Dealing the sequences out to threads, and putting their tokens in the order of work.

Each thread has a *part*: sequences of its own, so that it never waits for another. It takes them
in groups of similar length. A *step* is one token from each sequence of a group that is still
running, and every token has a *slot*, in the order of the steps. With groups of one, so many
steps in a row can count as a single one, which is then called a *segment*.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from unpadded.backends.cpu.codegen import INT, POINTER, Function, Module, Value
from unpadded.backends.cpu.plan.lanes import LANES

Size = TypeVar("Size", int, Value)


class Tables(NamedTuple):
    """The schedule: arrays of int64, end to end in one buffer."""

    first_steps: Value  # for each part, and then the number of steps
    first_slots: Value  # for each step, and then the number of slots
    tokens: Value  # for each slot
    sequences: Value  # for each slot
    workspace: Value  # two entries for each sequence

    def order(self, sequences: Value) -> Value:
        """Where they are sorted, longest first."""
        return self.workspace + sequences * 8

    @staticmethod
    def at(buffer: Value, parts: Value, tokens: Value) -> Tables:
        first_slots = buffer + (parts + 1) * 8
        return Tables(buffer, first_slots, *(first_slots + (tokens * n + 1) * 8 for n in (1, 2, 3)))

    @staticmethod
    def nbytes(parts: Size, tokens: Size, sequences: Size) -> Size:
        """In whole cache lines."""
        return ((parts + 2 + 3 * tokens + 2 * sequences) * 8 + 63) & -64


def emit_schedule(module: Module) -> str:
    """`schedule(buffer, offsets, sequences, tokens, parts, group size, segment size, reverse)`."""
    f = module.function("schedule", POINTER, POINTER, *[INT] * 6)
    buffer, offsets, count, tokens, parts, group_size, segment_size, reverse = f.args
    tables = Tables.at(buffer, parts, tokens)
    waiting, slot, step = f.variable(count), f.variable(0), f.variable(0)
    order, length = tables.order(count), partial(_length, offsets)
    _longest_first(f, order, tables.workspace, count, length)
    with f.loop(parts) as part:
        tables.first_steps[part] = step.value
        share = (tokens - slot.value) / (parts - part)
        taken, left, load = f.variable(0), f.variable(0), f.variable(0)
        with f.when(waiting.value > 0):
            # Long sequences go together, since few rows at a step make poor use of the weights.
            # Shorter ones then fill what room is left.
            room = share + length(order[waiting.value - 1]) / 2
            longest, others = length(order[0]), parts - part - 1
            with f.loop(waiting.value) as at:
                sequence = order[at]
                # A step costs about half a token, so a part with more steps gets fewer tokens.
                next_longest = length(order[left.value.eq(0).select(at, 0)])
                more_steps = group_size.eq(1).select(0, longest - next_longest)
                handicap = more_steps * others / (2 * (others + 1))
                fits = (load.value + length(sequence) + handicap <= room) | at.eq(0)
                with f.when(fits):
                    tables.workspace[taken.value] = sequence
                    taken.value += 1
                    load.value += length(sequence)
                with f.when(~fits):
                    order[left.value] = sequence
                    left.value += 1
        waiting.value = left.value

        with f.loop(taken.value, step=group_size) as first:
            group = tables.workspace + first * 8
            running = f.variable((taken.value - first).at_most(group_size))
            with f.loop(length(group[0])) as time:
                top = f.mark()
                with f.when(length(group[running.value - 1]) <= time, then_jump_to=top):
                    running.value -= 1
                with f.when((time & (segment_size - 1)).eq(0)):
                    tables.first_slots[step.value] = slot.value
                    step.value += 1
                with f.loop(running.value) as row:
                    sequence = group[row]
                    forwards, backwards = offsets[sequence] + time, offsets[sequence + 1] - 1 - time
                    tables.tokens[slot.value + row] = reverse.ne(0).select(backwards, forwards)
                    tables.sequences[slot.value + row] = sequence
                slot.value += running.value
    tables.first_steps[parts] = step.value
    tables.first_slots[step.value] = slot.value
    return f.name


def emit_schedule_rows(module: Module) -> str:
    """`schedule_rows(buffer, owners, rows, parts, group size)`, for a single step.

    `owners` has the sequence of each row, or is null if each row is a sequence.
    """
    f = module.function("schedule_rows", POINTER, INT, INT, INT, INT)
    buffer, owners, rows, parts, group_size = f.args
    tables, step = Tables.at(buffer, parts, rows), f.variable(0)
    with f.loop(parts) as part:
        tables.first_steps[part] = step.value
        with f.loop(rows * (part + 1) / parts, start=rows * part / parts, step=group_size) as slot:
            tables.first_slots[step.value] = slot
            step.value += 1
    tables.first_steps[parts] = step.value
    tables.first_slots[step.value] = rows
    with f.loop(rows) as row:
        tables.tokens[row] = tables.sequences[row] = row
    with f.when(owners.ne(0)):
        f.copy(tables.sequences, owners.convert("inttoptr", POINTER), rows * 8)
    return f.name


def emit_schedule_groups(module: Module) -> str:
    """`schedule_groups(buffer, offsets, sequences, slots, parts)`, with room for so many `slots`.

    Here a group has `LANES` sequences, and a slot for each token of the longest. It counts as one
    step in the tables. `Tables.order` has the sequences, group by group.
    """
    f = module.function("schedule_groups", POINTER, POINTER, INT, INT, INT)
    buffer, offsets, count, slots, parts = f.args
    tables, length = Tables.at(buffer, parts, slots), partial(_length, offsets)
    first_slots, order, groups = tables.first_slots, tables.order(count), f.variable(0)
    _longest_first(f, order, tables.workspace, count, length)
    first_slots[0] = 0
    with f.loop(count, step=LANES) as first, f.when(length(order[first]) > 0):
        first_slots[groups.value + 1] = first_slots[groups.value] + length(order[first])
        groups.value += 1
    group = f.variable(0)
    with f.loop(parts) as part:
        tables.first_steps[part] = group.value
        twice_the_goal = first_slots[groups.value] * 2 * (part + 1) / parts
        top = f.mark()
        with f.when(group.value < groups.value):
            twice_the_middle = first_slots[group.value] + first_slots[group.value + 1]
            with f.when(twice_the_middle <= twice_the_goal, then_jump_to=top):
                group.value += 1
    tables.first_steps[parts] = groups.value
    return f.name


def _length(offsets: Value, sequence: Value) -> Value:
    return offsets[sequence + 1] - offsets[sequence]


def _longest_first(
    f: Function, order: Value, spare: Value, count: Value, length: Callable[[Value], Value]
) -> None:
    """A radix sort, a bit at a time. Ties keep the caller's order."""
    differing = f.variable(0)
    with f.loop(count) as sequence:
        order[sequence] = sequence
        differing.value |= length(sequence) ^ length(f.constant(0))
    bit = f.variable(0)
    top = f.mark()
    with f.when(differing.value >> bit.value > 0, then_jump_to=top):
        ahead, behind = f.variable(0), f.variable(0)
        with f.loop(count) as at:
            # Written to both lists and counted in one, since a branch would be mispredicted.
            sequence = order[at]
            order[ahead.value] = spare[behind.value] = sequence
            is_set = length(sequence) >> bit.value & 1
            ahead.value += is_set
            behind.value += 1 - is_set
        f.copy(order + ahead.value * 8, spare, behind.value * 8)
        bit.value += 1
