"""The loop of a search: it runs a single-step kernel, chooses tokens, and moves the states.

`search(record, options)` returns a `Status`. After `PAUSED` it may be called again. The
*rows* of a step are the hypotheses that are running, in the order of their sequences.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from unpadded.backends.cpu.codegen import BOOL, INT, POINTER, Module, Type, Value
from unpadded.backends.cpu.codegen.transcendental import resized
from unpadded.backends.cpu.kernel.frame import Header, Status
from unpadded.backends.cpu.search.selection import DOUBLE, Heap, emit_selection, random_bits, sample

ENDLESS = 2**62


class Buffers(NamedTuple):
    """The search's own memory: first the size of each buffer, and then its address."""

    owners: Any  # the sequence of each row
    entries: Any  # the last entry of each row, or -1
    candidates: Any  # a heap
    finished: Any  # a heap of `width` scores for each sequence
    weights: Any  # for `sample`


class Kernel(NamedTuple):
    """Addresses: of a kernel, of its frame, and of what it reads and writes for each row."""

    run: Any
    frame: Any
    tokens: Any
    seeds: Any  # or null, if the step draws no noise
    log_probs: Any
    error_flags: Any  # or null


class State(NamedTuple):
    """The addresses of one leaf of the state."""

    first: Any  # for each sequence
    last: Any
    read: Any  # for each row
    written: Any
    row_bytes: Any


class Options(NamedTuple):
    first_tokens: Any  # an address
    states: Any  # how many
    vocabulary: Any
    eos: Any
    max_length: Any
    is_beam: Any
    width: Any
    kept: Any  # how many of a sequence's candidates a step picks out
    parts: Any
    seed: Any
    noise_seed: Any
    temperature: Any  # this and the next are float64
    length_penalty: Any


OPTIONS = struct.Struct(f"{len(Options._fields) - 2}q2d")


class Cursor(IntEnum):
    """The first fields of the record. `Kernel`, `Buffers` and each `State` follow."""

    ROWS = 0
    LENGTH = 1
    ENTRIES = 2
    MOST_ENTRIES = 3  # the search pauses before a step that might pass this
    TRAIL = 4


class Entry(IntEnum):
    """The fields of each entry of the trail. The last two are float64."""

    TOKEN = 0
    OWNER = 1
    PARENT = 2
    ROW = 3  # of the step that chose it
    TOTAL = 4
    SCORE = 5


_FIRST_STATE = len(Cursor) + len(Kernel._fields) + len(Buffers._fields)


def emit_search(module: Module, type: Type) -> str:
    """`type` is that of the log-probabilities."""
    emit_selection(module, type)
    return _Search(module, type).f.name


class _Search:
    def __init__(self, module: Module, type: Type) -> None:
        self.f = f = module.function("search", POINTER, POINTER, returns=INT)
        self.type, self.cursor = type, f.args[0]
        addresses = f.unpack(self.cursor, [POINTER] * _FIRST_STATE)[Cursor.TRAIL :]
        self.trail, self.kernel = addresses[0], Kernel(*addresses[1 : 1 + len(Kernel._fields)])
        self.buffers = Buffers(*addresses[1 + len(Kernel._fields) :])
        integers = [INT] * (len(Options._fields) - 3)
        self.options = Options(*f.unpack(f.args[1], [POINTER, *integers, DOUBLE, DOUBLE]))
        self.is_beam, sequences = self.options.is_beam.ne(0), self.kernel.frame[Header.SEQUENCES]

        with f.when(self.cursor[Cursor.LENGTH].eq(0)):
            self._start(sequences)
        top = f.mark()
        rows, first_entry = self.cursor[Cursor.ROWS], self.cursor[Cursor.ENTRIES]
        with f.when(rows > 0, then_jump_to=top):
            most = rows.at_most(sequences) * self.options.width
            with f.when(first_entry + most > self.cursor[Cursor.MOST_ENTRIES]):
                f.leave(Status.PAUSED)
            self._run_kernel(rows)
            self.cursor[Cursor.LENGTH] += 1
            self._extend_each_sequence(rows)
            self._make_rows(first_entry)
        f.leave(Status.DONE)

    def _start(self, sequences: Value) -> None:
        f = self.f
        self.cursor[Cursor.ROWS] = sequences
        self.kernel.frame[Header.OWNERS] = self.buffers.owners
        self.kernel.frame[Header.TILES] = ENDLESS
        f.copy(self.kernel.tokens, self.options.first_tokens, sequences * 8)
        with self._each_state() as state:
            f.copy(state.read, state.first, sequences * state.row_bytes)
        with f.loop(sequences) as row:
            self.buffers.owners[row], self.buffers.entries[row] = row, -1
            self._finished(row).clear(f)

    def _run_kernel(self, rows: Value) -> None:
        f, buffers, frame = self.f, self.buffers, self.kernel.frame
        with f.when(_is_given(self.kernel.seeds)), f.loop(rows) as row:
            # An entry feeds one row at most, and the start tokens are numbered below them all.
            number = (buffers.entries[row] < 0).select(-1 - row, buffers.entries[row])
            self.kernel.seeds[row] = random_bits(self.options.noise_seed, number)
        frame[Header.RESUMING], frame[Header.TOKENS] = 0, rows
        frame[Header.PARTS] = rows.at_most(self.options.parts)
        status = self.kernel.run.call(frame, returns=INT)
        with f.when(status.ne(Status.DONE)):
            f.leave(status)
        flags = _is_given(self.kernel.error_flags).select(rows, 0)
        with f.loop(flags) as row, f.when((self.kernel.error_flags + row).load(BOOL)):
            f.leave(Status.FAILED_CHECK)

    def _extend_each_sequence(self, rows: Value) -> None:
        f, owners, start = self.f, self.buffers.owners, self.f.variable(0)
        divisor = self._divisor(self.cursor[Cursor.LENGTH])
        with f.loop(rows + 1, start=1) as stop:
            is_last = stop.eq(rows) | owners[stop.at_most(rows - 1)].ne(owners[start.value])
            with f.when(is_last):
                self._extend(start.value, stop, divisor)
                start.value = stop

    def _extend(self, start: Value, stop: Value, divisor: Value) -> None:
        """Adds the best extensions of one sequence's rows to the trail."""
        f, vocabulary = self.f, self.options.vocabulary
        size = self.options.kept.at_most((stop - start) * vocabulary)
        best = Heap(self.buffers.candidates, size, self.type)
        best.clear(f)
        with f.loop(stop, start=start) as row:
            log_probs, total = self._log_probs(row), self._total(row)
            with f.when(~best.offer_row(f, log_probs, vocabulary, total, row * vocabulary)):
                f.leave(Status.BAD_LOG_PROBS)
        best.sort(f)
        with f.when(~self.is_beam & best.value(0).eq(-math.inf)):
            f.leave(Status.BAD_LOG_PROBS)
        with f.when(self.options.temperature > 0):
            best.indices[0] = self._sample(best, start)
        with f.loop(size.at_most(self.options.width)) as at, f.when(best.value(at) > -math.inf):
            total, index = best[at]
            self._append(index / vocabulary, index % vocabulary, total, divisor)

    def _sample(self, best: Heap, row: Value) -> Value:
        """Among the best, or if only one has been kept, among all."""
        options, is_whole = self.options, best.size.eq(1)
        pick = sample(
            self.f,
            is_whole.select(self._log_probs(row), best.values),
            is_whole.select(options.vocabulary, best.size),
            best.value(0),
            resized(options.temperature, self.type.bits),
            random_bits(options.seed, self.cursor[Cursor.ENTRIES]),
            self.buffers.weights,
        )
        among_best = best.indices[pick.at_most(best.size - 1)]
        return is_whole.select(row * options.vocabulary + pick, among_best)

    def _append(self, row: Value, token: Value, total: Value, divisor: Value) -> None:
        buffers, number = self.buffers, self.cursor[Cursor.ENTRIES]
        self.cursor[Cursor.ENTRIES] += 1
        entry, owner, score = self._entry(number), buffers.owners[row], total / divisor
        ends = self._ends(token)
        entry[Entry.TOKEN], entry[Entry.OWNER] = token, owner
        entry[Entry.PARENT], entry[Entry.ROW] = buffers.entries[row], row
        entry[Entry.TOTAL] = resized(self.is_beam.select(total, 0), 64)
        entry[Entry.SCORE] = resized(ends.select(score, -math.inf), 64)
        with self.f.when(ends & self.is_beam):
            self._finished(owner).offer(self.f, score, number)

    def _make_rows(self, first_entry: Value) -> None:
        """From the step's entries, of which a sequence's likeliest come first."""
        f, buffers, length = self.f, self.buffers, self.cursor[Cursor.LENGTH]
        # A total can only fall, so at best it stays as it is until the most favoured length.
        divisor = self._divisor(length + 1).at_least(self._divisor(self.options.max_length))
        rows, hopeful = f.variable(0), f.variable(-1)
        with f.loop(self.cursor[Cursor.ENTRIES], start=first_entry) as number:
            entry = self._entry(number)
            owner, ends = entry[Entry.OWNER], self._ends(entry[Entry.TOKEN])
            with f.when(ends & ~self.is_beam):
                self._copy_states(entry[Entry.ROW], owner, is_last=True)
            with f.when(~ends):
                hope = self._number(entry, Entry.TOTAL) / divisor
                with f.when(hopeful.value.eq(owner) | (hope > self._finished(owner).value(0))):
                    hopeful.value, row = owner, rows.value
                    self.kernel.tokens[row], buffers.owners[row] = entry[Entry.TOKEN], owner
                    buffers.entries[row] = number
                    self._copy_states(entry[Entry.ROW], row, is_last=False)
                    rows.value += 1
        self.cursor[Cursor.ROWS] = rows.value

    @contextmanager
    def _each_state(self) -> Iterator[State]:
        with self.f.loop(self.options.states) as at:
            address = self.cursor + (at * len(State._fields) + _FIRST_STATE) * 8
            yield State(*self.f.unpack(address, [POINTER] * 4 + [INT]))

    def _copy_states(self, source: Value, destination: Value, is_last: bool) -> None:
        with self._each_state() as state:
            target, nbytes = state.last if is_last else state.read, state.row_bytes
            self.f.copy(target + destination * nbytes, state.written + source * nbytes, nbytes)

    def _ends(self, token: Value) -> Value:
        return token.eq(self.options.eos) | self.cursor[Cursor.LENGTH].eq(self.options.max_length)

    def _divisor(self, length: Value) -> Value:
        power = length.convert("sitofp", DOUBLE).intrinsic("pow", self.options.length_penalty)
        return resized(power, self.type.bits)

    def _log_probs(self, row: Value) -> Value:
        start: Value = self.kernel.log_probs + row * self.options.vocabulary * (self.type.bits // 8)
        return start

    def _total(self, row: Value) -> Value:
        number, total = self.buffers.entries[row], self.f.variable(self.f.constant(0, self.type))
        with self.f.when(number >= 0):
            total.value = self._number(self._entry(number), Entry.TOTAL)
        return total.value

    def _entry(self, number: Value) -> Value:
        return self.trail + number * (8 * len(Entry))

    def _number(self, entry: Value, field: Entry) -> Value:
        return resized((entry + 8 * field).load(DOUBLE), self.type.bits)

    def _finished(self, owner: Value) -> Heap:
        width = self.options.width
        return Heap(self.buffers.finished + owner * width * 16, width, self.type)


def _is_given(address: Value) -> Value:
    return address.convert("ptrtoint", INT).ne(0)
