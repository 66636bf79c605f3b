"""`generate` and `beam_search` as one call of native code."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.backends.cpu import buffers
from unpadded.backends.cpu.codegen import TYPES, Module
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.kernel.frame import Header, Status
from unpadded.backends.cpu.native import NativeLoop, refusing_without_llvm
from unpadded.backends.cpu.plan.memory import CACHE_LINE
from unpadded.backends.cpu.search.routine import (
    OPTIONS_FORMAT,
    Buffers,
    Cursor,
    Entry,
    Options,
    emit_search,
)
from unpadded.backends.cpu.target import host
from unpadded.backends.decoding import Strategy, Trail, check_a_token_is_possible, check_log_probs
from unpadded.compiler.ir import Rate

_SEARCH = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_ENDLESS = 2**62
_FIRST_STEPS = 128  # that the trail has room for, before it doubles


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
        self._by_row = [at for at, node in enumerate(loop.inputs) if node.rate is Rate.TOKEN]
        self._seeds = self._by_row[1 + states :]

    def __call__(
        self, batch: Batch, inputs: Sequence[Tensor], strategy: Strategy
    ) -> tuple[Trail, list[Tensor]] | None:
        """The trail, and if there is no beam, the last states. `None` if the step met an error.

        `batch` and `inputs` are those of the first step.
        """
        step, states, vocabulary = self._step, self._states, self._vocabulary
        sequences, width = batch.sequences, strategy.width(vocabulary)
        widest = Batch(batch.offsets * width, False, batch.device, batch.ragged_axes)
        inputs, rows = list(inputs), widest.tokens
        finals = [] if strategy.beam else [s.new_empty(s.shape) for s in inputs[1 : 1 + states]]
        for at in self._by_row:
            inputs[at] = torch.cat([inputs[at]] * width)
        # With room to spare, since the log-probabilities are read in whole vectors.
        shapes = [(rows * node.size + CACHE_LINE,) for node in step.loop.emitted]
        line, written = step.tensors.line_up(widest, inputs, shapes)
        addresses, split = list(map(Tensor.data_ptr, line)), step.split(widest)
        results = addresses[len(inputs) : len(inputs) + len(written)]
        frame, workspace = step.frame(widest, split, addresses)

        moves = array("q")
        for at, node in enumerate(step.loop.emitted[:states]):
            final = finals[at].data_ptr() if finals else 0
            moves.extend((addresses[1 + at], results[at], final, node.nbytes))
        owners, entries = array("q", range(rows)), array("q", [-1]) * rows
        kept = strategy.top_k if strategy.temperature and strategy.top_k else width
        kept = kept if strategy.beam or kept < vocabulary else 1
        candidates, weights = (array("q", [0]) * (n + CACHE_LINE) for n in (2 * kept, vocabulary))
        finished = array("f" if self._dtype is torch.float32 else "d", [-math.inf])
        finished *= 16 * rows // finished.itemsize
        frame[Header.OWNERS], frame[Header.TILES] = _address(owners), _ENDLESS

        places = Buffers(
            step.address,
            _address(frame),
            addresses[0],
            _address(owners),
            addresses[self._seeds[0]] if self._seeds else 0,
            results[states],
            results[-1] if len(results) > states + 1 else 0,
            _address(moves),
            _address(entries),
            0,
            _address(candidates),
            _address(finished),
            _address(weights),
        )
        options = Options(
            states,
            vocabulary,
            -1 if strategy.eos is None else strategy.eos,
            min(strategy.max_length, _ENDLESS),
            bool(strategy.beam),
            width,
            kept,
            split[0],
            _draw_seed(strategy.generator) if strategy.temperature else 0,
            _draw_seed(None) if self._seeds else 0,
            strategy.temperature and strategy.temperature_in(self._dtype),
            strategy.length_penalty,
        )
        cursor = array("q", [sequences, 0, 0, 0])
        status, trail = self._run(places, options, cursor, widest)
        buffers.give_back(workspace)

        if status == Status.BAD_LOG_PROBS:
            log_probs = written[states][: cursor[Cursor.ROWS] * vocabulary].view(-1, vocabulary)
            check_log_probs(log_probs)
            if not strategy.beam:
                check_a_token_is_possible(log_probs, owners)
        return None if status else (trail, finals)

    def _run(
        self, places: Buffers, options: Options, cursor: array[int], widest: Batch
    ) -> tuple[int, Trail]:
        """The search pauses for the trail to grow, and for Python to notice a Ctrl-C."""
        rows, packed = widest.tokens, struct.pack(OPTIONS_FORMAT, *options)
        stint = max(rows, self._step.tokens_between_pauses(widest))
        trail = np.empty((rows * min(options.max_length, _FIRST_STEPS), len(Entry)), np.int64)
        status: int = Status.PAUSED
        while status == Status.PAUSED:
            if cursor[Cursor.ENTRIES] + rows > len(trail):
                trail = np.concatenate([trail, np.empty_like(trail)])
            cursor[Cursor.MOST_ENTRIES] = min(len(trail), cursor[Cursor.ENTRIES] + stint)
            addresses = array("q", places._replace(trail=trail.ctypes.data))
            status = self._search(addresses.tobytes(), packed, _address(cursor))
        tokens, owners, parents, _, _, scores = trail[: cursor[Cursor.ENTRIES]].T
        return status, Trail(tokens, owners, parents, scores.view(np.float64))


def _address(numbers: array[int] | array[float]) -> int:
    return numbers.buffer_info()[0]


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(_ENDLESS, (), generator=generator, device="cpu"))
