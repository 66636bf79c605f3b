"""`generate` and `beam_search` as one call of native code."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.backends.cpu import buffers
from unpadded.backends.cpu.codegen import TYPES, Module
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.kernel.frame import Status
from unpadded.backends.cpu.native import NativeLoop, refusing_without_llvm
from unpadded.backends.cpu.plan.memory import CACHE_LINE, round_up
from unpadded.backends.cpu.search.routine import (
    ENDLESS,
    OPTIONS,
    Buffers,
    Cursor,
    Entry,
    Kernel,
    Options,
    State,
    emit_search,
)
from unpadded.backends.cpu.target import host
from unpadded.backends.decoding import Strategy, Trail, check_a_token_is_possible, check_log_probs
from unpadded.compiler.ir import Rate

_SEARCH = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)
_FIRST_ENTRIES = 256  # that the trail has room for, before it doubles


@functools.cache
def _routine(dtype: torch.dtype) -> Library:
    module = Module(host())
    name = emit_search(module, TYPES[dtype])
    with refusing_without_llvm():
        return Library(str(module), [name], {})


class NativeSearch:
    """`step` is a `single_step`. It reads tokens and so many `states`, and emits the next states,
    the log-probabilities, and perhaps an error flag."""

    def __init__(self, step: NativeLoop, states: int) -> None:
        self._step, self._states, loop = step, states, step.loop
        self._dtype, self._vocabulary = loop.emitted[states].dtype, loop.emitted[states].size
        self._search = _SEARCH(_routine(self._dtype).addresses["search"])
        # The kernel's tensors that have a row for each hypothesis: where they are, and how wide.
        read = [(at, node) for at, node in enumerate(loop.inputs) if node.rate is Rate.TOKEN]
        by_row = [*read, *enumerate(loop.emitted, len(loop.inputs))]
        self._places, self._row_bytes = zip(*((at, n.nbytes) for at, n in by_row), strict=True)
        self._has_seeds, self._has_flags = len(read) > 1 + states, len(loop.emitted) > 1 + states

    def __call__(
        self, batch: Batch, inputs: Sequence[Tensor], strategy: Strategy
    ) -> tuple[Trail, list[Tensor]] | None:
        """The trail, and if there is no beam, the last states. `None` if the step met an error.

        `batch` and `inputs` are those of the first step.
        """
        step, states, vocabulary = self._step, self._states, self._vocabulary
        width, top_k = strategy.width(vocabulary), strategy.top_k or vocabulary
        rows, kept = batch.sequences * width, top_k if top_k < vocabulary else width
        given = step.tensors.checked(inputs, step.tensors.reads(batch))
        derived = step.tensors.derived(batch, given)
        first = [*map(Tensor.data_ptr, given)]
        finals = [] if strategy.beam else [s.new_empty(s.shape) for s in given[1 : 1 + states]]

        # Each with a line to spare, since the log-probabilities are read in whole vectors.
        sizes = [rows * nbytes for nbytes in self._row_bytes]
        sizes += Buffers(8 * rows, 8 * rows, 16 * kept, 16 * rows, 8 * vocabulary)
        sizes = [round_up(nbytes, CACHE_LINE) + CACHE_LINE for nbytes in sizes]
        memory = buffers.take(sum(sizes))
        starts = [*accumulate(sizes[:-1], initial=memory.address)]
        addresses = [*first, *[0] * len(step.loop.emitted), *map(Tensor.data_ptr, derived)]
        for place, start in zip(self._places, starts, strict=False):
            addresses[place] = start
        written = addresses[len(given) : len(given) + len(step.loop.emitted)]
        own = Buffers(*starts[len(self._places) :])
        widest = Batch(batch.offsets * width, False, batch.device, batch.ragged_axes)
        split = step.split(widest)
        blank = step.frame(widest, split)
        workspace = buffers.take(blank.workspace_bytes)
        frame = blank.filled(widest, addresses, workspace.address)

        seeds, flags = starts[1 + states] * self._has_seeds, written[-1] * self._has_flags
        kernel = Kernel(step.address, _address(frame), starts[0], seeds, written[states], flags)
        record = array("q", [0] * len(Cursor) + [*kernel, *own])
        for at in range(1, 1 + states):
            last = finals[at - 1].data_ptr() if finals else 0
            record.extend(State(first[at], last, starts[at], written[at - 1], self._row_bytes[at]))
        options = self._options(strategy, first[0], width, kept, split[0])
        status, trail = self._run(record, options, widest)
        if status == Status.BAD_LOG_PROBS:
            log_probs, owners = (
                torch.from_numpy(memory.array[address - memory.address :])
                for address in (kernel.log_probs, own.owners)
            )
            self._raise_for_log_probs(log_probs, owners, record[Cursor.ROWS], strategy)
        buffers.give_back(workspace)
        buffers.give_back(memory)
        return None if status else (trail, finals)

    def _options(self, strategy: Strategy, tokens: int, width: int, kept: int, parts: int) -> bytes:
        options = Options(
            tokens,
            self._states,
            self._vocabulary,
            -1 if strategy.eos is None else strategy.eos,
            min(strategy.max_length, ENDLESS),
            bool(strategy.beam),
            width,
            kept,
            parts,
            _draw_seed(strategy.generator) if strategy.temperature else 0,
            _draw_seed(None) if self._has_seeds else 0,
            strategy.temperature and strategy.temperature_in(self._dtype),
            strategy.length_penalty,
        )
        return OPTIONS.pack(*options)

    def _run(self, record: array[int], options: bytes, widest: Batch) -> tuple[int, Trail]:
        """The search pauses for the trail to grow, and for Python to notice a Ctrl-C."""
        rows = widest.tokens
        stint = max(rows, self._step.tokens_between_pauses(widest))
        trail = array("q", bytes(8 * len(Entry) * max(rows, _FIRST_ENTRIES)))
        status: int = Status.PAUSED
        while status == Status.PAUSED:
            entries = record[Cursor.ENTRIES]
            if (entries + rows) * len(Entry) > len(trail):
                trail *= 2
            record[Cursor.MOST_ENTRIES] = min(len(trail) // len(Entry), entries + stint)
            record[Cursor.TRAIL] = _address(trail)
            status = self._search(_address(record), options)
        fields = np.ndarray((record[Cursor.ENTRIES], len(Entry)), np.int64, trail)
        tokens, owners, parents, _, _, scores = fields.T
        return status, Trail(tokens, owners, parents, scores.view(np.float64))

    def _raise_for_log_probs(
        self, log_probs: Tensor, owners: Tensor, rows: int, strategy: Strategy
    ) -> None:
        """They are given as bytes."""
        nbytes = rows * self._vocabulary * self._dtype.itemsize
        log_probs = log_probs[:nbytes].view(self._dtype).view(rows, -1)
        check_log_probs(log_probs)
        if not strategy.beam:
            check_a_token_is_possible(log_probs, owners[: 8 * rows].view(torch.int64).tolist())


def _address(numbers: array[int]) -> int:
    return numbers.buffer_info()[0]


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(ENDLESS, (), generator=generator, device="cpu"))
