"""What a kernel assumes of the order in which it is given the tokens."""

import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

from backends.harness import c_function
from unpadded.backends.cpu import runtime
from unpadded.backends.cpu.runtime.schedule import Tables

BORDER, UNTOUCHED = 8, -7


class Schedule(NamedTuple):
    lengths: list[int]
    group: int
    reverse: bool
    parts: list[list[list[tuple[int, int]]]]  # of steps, of a sequence and its token


def schedule(lengths, parts, group, reverse=False):
    tokens, offsets = sum(lengths), np.cumsum([0, *lengths], dtype=np.int64)
    memory = np.full(
        Tables.nbytes(parts, tokens, len(lengths)) // 8 + 2 * BORDER, UNTOUCHED, np.int64
    )
    tables = memory[BORDER:-BORDER]
    addresses = [array.ctypes.data for array in (tables, offsets)]
    sizes = (len(lengths), tokens, parts, group, 1, reverse)
    c_function(runtime.scheduler(), "schedule", 8)(*addresses, *sizes)
    assert {*memory[:BORDER], *memory[-BORDER:]} == {UNTOUCHED}

    at = Tables.at(0, parts, tokens)
    first_steps, first_slots, token_of, sequence_of = (
        tables[start // 8 :].tolist()
        for start in (at.first_steps, at.first_slots, at.tokens, at.sequences)
    )
    steps = [
        list(zip(sequence_of[start:stop], token_of[start:stop], strict=True))
        for start, stop in itertools.pairwise(first_slots[: first_steps[parts] + 1])
    ]
    bounds = itertools.pairwise(first_steps[: parts + 1])
    return Schedule(lengths, group, reverse, [steps[start:stop] for start, stop in bounds])


@pytest.fixture(scope="module")
def schedules():
    rng = random.Random(0)
    batches = [[0], [0, 0, 0], [1], [40], [1] * 50, [7] * 8, [30, 0, 1], [0, 0, 5]]
    for _ in range(80):
        longest = rng.choice([1, 3, 10, 40])
        batches.append([int(rng.random() ** 2 * (longest + 1)) for _ in range(rng.randint(1, 60))])
    return [
        schedule(lengths, parts, rng.choice([1, 2, 5, 48]), rng.random() < 0.5)
        for lengths in batches
        for parts in (1, 2, 3, 7)
    ]


def loads(found):
    return [sum(map(len, part)) for part in found.parts]


def test_every_sequence_is_visited_whole_and_in_order(schedules):
    for found in schedules:
        visited = [[] for _ in found.lengths]
        for sequence, token in itertools.chain(*itertools.chain(*found.parts)):
            visited[sequence].append(token)
        bounds = itertools.pairwise(itertools.accumulate(found.lengths, initial=0))
        assert visited == [sorted(range(*ends), reverse=found.reverse) for ends in bounds]


def test_no_sequence_is_shared_between_parts(schedules):
    for found in schedules:
        owned = [{sequence for step in part for sequence, _ in step} for part in found.parts]
        assert sum(map(len, owned)) == np.count_nonzero(found.lengths)


def test_a_step_has_distinct_sequences_and_fits_in_a_group(schedules):
    for found in schedules:
        for step in itertools.chain(*found.parts):
            assert 1 <= len(step) == len({sequence for sequence, _ in step}) <= found.group


def test_a_step_continues_a_prefix_of_the_last_or_starts_a_new_group(schedules):
    for part in itertools.chain(*(found.parts for found in schedules)):
        seen, last = set(), []
        for step in part:
            running = [sequence for sequence, _ in step]
            assert running == last[: len(running)] or seen.isdisjoint(running)
            seen, last = seen | set(running), running


def test_no_part_has_more_than_its_share_and_one_sequence(schedules):
    for found in schedules:
        assert max(loads(found)) <= sum(found.lengths) / len(found.parts) + max(found.lengths)


def test_sequences_start_longest_first_and_ties_in_the_callers_order(schedules):
    for found in (found for found in schedules if len(found.parts) == 1):
        started = dict.fromkeys(sequence for step in found.parts[0] for sequence, _ in step)
        order = np.argsort(np.negative(found.lengths), kind="stable")
        assert list(started) == order[: np.count_nonzero(found.lengths)].tolist()


def test_equal_lengths_are_shared_evenly():
    for count, parts in itertools.product(range(1, 20), range(1, 6)):
        shares = loads(schedule([10] * count, parts, 48))
        assert max(shares) - min(shares) <= 10


def test_a_part_with_more_steps_has_fewer_tokens():
    lengths = [200] + [2] * 200
    assert loads(schedule(lengths, 2, 48)) == [252, 348]  # with half a token a step: 352 and 352
    assert loads(schedule(lengths, 2, 1)) == [300, 300]


def test_one_group_takes_as_many_steps_as_its_longest_sequence():
    (steps,) = schedule([2, 0, 3, 2], 1, 48).parts
    assert steps == [[(2, 2), (0, 0), (3, 5)], [(2, 3), (0, 1), (3, 6)], [(2, 4)]]
