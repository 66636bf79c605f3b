"""Buffers of which a step changes a few slots."""

import pytest
import torch

import unpadded as up
from reference import (
    assert_close,
    assert_matches_reference,
    first_tokens,
    map_leaves,
    named_tensors,
    one_at_a_time,
    ragged,
    randn,
)
from unpadded.backends.cpu.plan import KernelPlan

SLOTS, WIDTH = 50, 3


def read(line, at):
    return line.gather(1, (at % SLOTS)[..., None].expand(-1, -1, WIDTH))


def written(line, at, y):
    return line.scatter(1, (at % SLOTS)[..., None].expand_as(y), y)


def echo(x, line, at):
    y = x + 0.7 * read(line, at).tanh()
    return y, written(line, at, y)


def taps_after_the_write(x, line, at):
    line = written(line, at, x)
    return read(line, at) + read(line, at - 1) * read(line, at - 3), line


def indexed(x, line, at):
    rows, line = torch.arange(len(x)), line.clone()
    y = x[:, 0] * line[rows, (at[:, 0] - 2) % SLOTS].sin()
    line[rows, at[:, 0] % SLOTS] = y
    return y, line


def two_writes_and_a_sum(x, line, at):
    line = written(line, at, x * read(line, at - 1))
    line = written(line, 2 * at, read(line, at).cos())
    return read(line, at), line.scatter_add(1, (at % 3)[..., None].expand_as(x), x)


def old_value_read_late(x, line, at):
    new = written(line, at, x)
    return read(line, (read(new, at)[..., 0] > 0) + at), new


def read_whole(x, line, at):
    return (line * x).sum(1), written(line, at, x)


def interpolated(x, line, at):
    share = x.sigmoid()
    y = share * read(line, at - 5) + (1 - share) * read(line, at - 6)
    return y, written(line, at, y)


def masked(x, line, at):
    """The position leaves the buffer at both ends, where nothing is read or written."""
    mask = (torch.arange(SLOTS) == at - 2)[..., None]
    y = x + torch.where(mask, line, 0).sum(1, keepdim=True).tanh()
    return y, torch.where(mask, y, line)


def filled(x, line, at):
    return x * read(line, at + 1), line.masked_fill((at == torch.arange(SLOTS))[..., None], 0.5)


def masked_by_one_of_two_short_integers(x, line, at):
    mask = torch.arange(SLOTS, dtype=torch.int32) == torch.cat([at, at - 2], 1).int()[:, 1:]
    return x * read(line, at - 3), torch.where(mask[..., None], x, line)


def along_a_later_axis(x, line, at):
    rows, channels = torch.arange(len(x)), line.view(-1, WIDTH, SLOTS).clone()
    channels[rows, :, at[:, 0] % SLOTS] = x[:, 0] + channels[rows, :, (at[:, 0] - 4) % SLOTS].sin()
    return channels[rows, :, (at[:, 0] - 1) % SLOTS], channels.view_as(line)


def prepended(x, line, at):
    y = x + 0.7 * line[:, -1:].tanh() * line[:, 7::25].sum(1, keepdim=True)
    return y, torch.cat([y, line[:, :-1]], 1)


def appended_and_trimmed(x, line, at):
    longer = torch.cat([line, x, x.cos()], 1)
    return longer[:, 0] * longer[:, 9:12].sum(1), longer[:, 2:]


def shifted_by_channel(x, line, at):
    channels = line.view(-1, WIDTH, SLOTS)
    y = x.mT * channels[..., :1].sin() + channels[:, 1:2, 3:4]
    return y, torch.cat([channels[..., 1:], y], 2).view_as(line)


def rolled_and_written(x, line, at):
    line = written(line.roll(-1, 1), at, x)
    return x * read(line, 3 * at), line


def dilated(x, line, at):
    """The stride does not divide the length, since there is a tap at either end."""
    line = torch.cat([line[:, 1:], x], 1)
    return (line[:, ::7].sin() * x).sum(1), line


def dilated_by_channel(x, line, at):
    channels = torch.cat([line.view(-1, WIDTH, SLOTS)[..., 1:], x.mT], 2)
    return (channels[..., ::7].sin() * x.mT).sum(2), channels.view_as(line)


def written_with_a_stride(x, line, at):
    y, line = x * read(line, at), line.clone()
    line[:, 3::11] = y
    return y, line


def shifted_twice(x, line, at):
    line = written(torch.cat([x, line[:, :-1]], 1), at, x.sin())
    return read(line, at + 1), torch.cat([line[:, 2:], x, x], 1)


IN_PLACE = [echo, taps_after_the_write, indexed, two_writes_and_a_sum, interpolated]
IN_PLACE += [masked, masked_by_one_of_two_short_integers, filled, along_a_later_axis]
IN_PLACE += [written_with_a_stride]
SHIFTS = [prepended, appended_and_trimmed, shifted_by_channel, rolled_and_written]
SHIFTS += [dilated, dilated_by_channel]
IN_PLACE += SHIFTS


def as_step(update):
    def step(x, state):
        y, line = update(x, *state)
        return y, (line, state[1] + 1)

    return step


def arguments(lengths=(9, 0, 70, 3)):
    return ragged(1, WIDTH, lengths=lengths), (randn(4, SLOTS, WIDTH), torch.arange(4)[:, None])


@pytest.mark.parametrize("update", [*IN_PLACE, old_value_read_late, read_whole, shifted_twice])
def test_values_and_gradients_match(update):
    assert_matches_reference(as_step(update), *arguments(), backend="native")


@pytest.mark.parametrize("update", IN_PLACE)
def test_no_statement_visits_the_whole_buffer(update):
    xs, init = arguments()
    program = up.compile(as_step(update), first_tokens(xs, init), init).binding.executable.program
    for loop in (program.forward, program.backward((True, False, True)).loop):
        assert max(s.write.layout.size for s in KernelPlan(loop).statements) < SLOTS


@pytest.mark.parametrize("update", SHIFTS)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_shifted_buffer_returns_to_its_start_many_times(update, reverse):
    xs, init = arguments(lengths=[SLOTS + 1, 3 * SLOTS + 7, SLOTS, SLOTS - 1])
    assert_matches_reference(as_step(update), xs, init, backend="native", reverse=reverse)


@pytest.mark.parametrize("update", [masked, along_a_later_axis, *SHIFTS])
def test_a_frozen_step_matches(update):
    step, (xs, init) = as_step(update), arguments()
    x = first_tokens(xs, init)
    frozen = up.compile(step, x, init).freeze()
    actual = up.scan(frozen, xs, init), frozen(x, init)
    expected = map_leaves(lambda t: t.detach(), (one_at_a_time(step, xs, init), step(x, init)))
    assert_close(named_tensors(actual, "result"), named_tensors(expected, "result"))


def test_a_position_that_is_saved_as_checked_keeps_the_gradient_in_place():
    def step(x, state):
        line, at = state
        y = x + 0.7 * line.gather(1, at)
        return y, (line.scatter(1, at, y), (at + 1) % SLOTS)

    xs, init = ragged(1, lengths=[9, 0, 70, 3]), (randn(4, SLOTS), torch.arange(4)[:, None])
    assert_matches_reference(step, xs, init, backend="native")
    program = up.compile(step, first_tokens(xs, init), init).binding.executable.program
    plan = KernelPlan(program.backward((True, False, True)).loop)
    assert max(s.write.layout.size for s in plan.statements) < SLOTS


def test_a_long_buffer_is_not_replayed_for_the_sake_of_a_few_slots():
    def step(x, line):
        return x * line.gather(1, (x > 0) * 700), torch.cat([x, line[:, :-1]], 1)

    xs, init = ragged(1, lengths=[9, 0, 70]), randn(3, 2000)
    assert_matches_reference(step, xs, init, backend="native")
    program = up.compile(step, first_tokens(xs, init), init).binding.executable.program
    assert sum(node.size for node in program.forward.saved) == 1


def test_the_last_of_two_writes_to_one_slot_wins():
    def step(x, line):
        return None, line.scatter(1, x.long() * 0 + 1, x)

    _, line = up.scan(step, torch.tensor([[[5.0, 6.0]]]), torch.zeros(1, 9), backend="native")
    assert line.tolist() == [[0, 6, 0, 0, 0, 0, 0, 0, 0]]


def test_a_slot_out_of_range_is_an_error_and_spares_the_initial_state():
    def step(at, line):
        return None, line.scatter(1, at, 1.0)

    init = torch.zeros(1, 9)
    with pytest.raises(IndexError, match="index 9"):
        up.scan(step, torch.tensor([[[0], [9]]]), init, backend="native")
    assert not init.any()


@pytest.mark.parametrize("axis", [1, 2])
def test_the_parts_of_a_shifted_window_go_straight_into_the_state(axis):
    def step(x, state):
        window, other = state
        kept, oldest = other.narrow(axis, 1, 7), window.narrow(axis, 0, 1)
        newest = x.unsqueeze(axis) + oldest.tanh()
        return oldest, (torch.cat([kept, newest], axis), window)

    xs, init = ragged(8, lengths=[9, 0, 20, 3]), (randn(4, 8, 8), randn(4, 8, 8))
    assert_matches_reference(step, xs, init, backend="native")
    program = up.compile(step, first_tokens(xs, init), init).binding.executable.program
    plan = KernelPlan(program.forward)
    assert plan.loop.next_states[0].kind == "concat"
    assert plan.loop.next_states[0] not in plan.memory.places


def test_a_write_that_a_maximum_reads_is_differentiated_through_saved_positions():
    def step(x, line):
        line = line.scatter(1, (x > 0).sum(1, keepdim=True), x[:, :1])
        return None, x.repeat(1, 2) * line.amax(1, keepdim=True)

    assert_matches_reference(step, ragged(3, lengths=[4, 0, 7]), randn(3, 6), backend="native")
