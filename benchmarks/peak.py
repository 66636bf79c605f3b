"""The processor's peak rate of multiply-adds, as a loop of nothing else on torch's threads."""

import ctypes
import functools

import torch

from benchmarks.timing import Run
from unpadded.backends.cpu import runtime
from unpadded.backends.cpu.codegen import INT, POINTER, RANGE_BODY, TYPES, Module
from unpadded.backends.cpu.jit import Library
from unpadded.backends.cpu.target import host

_SUMS = 12  # independent ones, to keep two pipelines of depth four or five full


def multiply_adds(count: int) -> Run:
    """Does so many, in float32 vectors that never leave the registers."""
    numbers, turns = torch.rand(64) * 1e-3, count // (_SUMS * host().lanes(4))
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(_library().addresses["peak"])
    return lambda: run(turns, numbers.data_ptr())


@functools.cache
def _library() -> Library:
    module, vector = Module(host()), TYPES[torch.float32].times(host().lanes(4))
    spin = module.function("spin", *RANGE_BODY)
    first, last, numbers = spin.args
    factor, sums = numbers.load(vector), [(numbers + 4 * at).load(vector) for at in range(_SUMS)]
    totals = list(map(spin.variable, sums))
    with spin.loop(last, start=first):
        for total in totals:
            total.value = factor.fma(factor, total.value)
    (numbers + 128).store(sum((total.value for total in totals), factor))
    peak = module.function("peak", INT, POINTER)
    peak.in_parallel(spin, peak.args[0], 1, peak.args[1])
    return Library(str(module), ["peak"], runtime.torch_symbols())
