"""Peak memory, and how time and memory grow. Each figure comes from a fresh process."""

import contextlib
import ctypes
import gc
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks import passes, shapes
from benchmarks.cells import LSTM, Pair
from benchmarks.report.table import NOT_MEASURED, Row, Table, duration, megabytes, ratio_row
from benchmarks.timing import Effort, Run, in_fresh_process, race
from benchmarks.workloads import BATCHED, Workload, equal_lengths

OVER_THE_OUTPUT, WITHOUT_OUTPUT, MOST_GROWTH = 1.25, 0.25, 12
# Batches are enlarged until they dwarf the allocator's noise. Packed training is too slow for more.
_TRAINING_FACTOR, _INFERENCE_FACTOR = 2, 32
_UNEVEN, _EVEN = [16_000, *[16] * 1000], [32] * 1000
_UNSUPPORTED = Table(["Case", "Memory"], [Row("Any system but Linux", [NOT_MEASURED])])
_ratio_row = partial(ratio_row, spell=megabytes)

Prepare = Callable[[Tensor, list[int]], Run]


class _Cost(NamedTuple):
    nbytes: int
    seconds: float


def peak(effort: Effort) -> Table:
    if sys.platform != "linux":
        return _UNSUPPORTED
    rows = []
    for name, workload in BATCHED.items():
        larger = workload.times(_TRAINING_FACTOR)
        ours, packed = (_bytes(p, larger, effort) for p in (_training, _packed_training))
        rows.append(_ratio_row(f"{name}, training, against packed", ours, packed, 1))
    for name, workload in BATCHED.items():
        larger = workload.times(_INFERENCE_FACTOR)
        ys = 4 * larger.width * sum(larger.draw(effort.first_seed))
        output = ys + 4 * larger.width * 2 * larger.batch
        ours = _bytes(_inference, larger, effort)
        label = f"{name}, inference, against the output"
        rows.append(_ratio_row(label, ours, output, OVER_THE_OUTPUT))
        if name == "series":
            ours = _bytes(_final_state_only, larger, effort)
            rows.append(_ratio_row(f"{name}, no `y`, against its size", ours, ys, WITHOUT_OUTPUT))
    ours, chunked = (in_fresh_process(_matrix_bytes, who) for who in ("ours", "yardstick"))
    rows.append(_ratio_row("A matrix state, training, against chunks", ours, chunked, 1.5))
    uneven, even = (in_fresh_process(_checkpointed_bytes, n) for n in (_UNEVEN, _EVEN))
    rows.append(_ratio_row("`checkpoint=16`, uneven against even lengths", uneven, even, 1.5))
    return Table(["Case", "unpadded", "Yardstick", "Ratio"], rows)


def growth(effort: Effort) -> Table:
    if sys.platform != "linux":
        return _UNSUPPORTED
    rows, base = [], equal_lengths(200, 32, 64)
    base_bytes = _bytes(_training, base, effort)
    for name, steps, batch in (("steps", 2000, 32), ("sequences", 200, 320)):
        grown, label = equal_lengths(steps, batch, 64), f"Ten times the {name}"
        seconds = in_fresh_process(_race_sizes, grown, base, effort)
        grown_bytes = _bytes(_training, grown, effort)
        rows += [
            _ratio_row(f"{label}: time", *seconds, MOST_GROWTH, spell=duration),
            _ratio_row(f"{label}: memory", grown_bytes, base_bytes, MOST_GROWTH),
        ]
    million, is_finite = in_fresh_process(_train_on_a_million_steps)
    figures = [f"{duration(million.seconds)}, {megabytes(million.nbytes)}", "", ""]
    rows.append(Row("One sequence of a million steps", figures, "finite gradients", is_finite))
    return Table(["Case", "Cost", "Before", "Ratio"], rows)


def _training(xs: Tensor, lengths: list[int]) -> Run:
    return partial(passes.run, [passes.scanned(_cell(xs), xs, lengths)], True)


def _packed_training(xs: Tensor, lengths: list[int]) -> Run:
    layer = nn.LSTM(xs.shape[1], xs.shape[1])
    return partial(passes.run, [passes.packed_layer(layer, xs, lengths)], True)


def _inference(xs: Tensor, lengths: list[int]) -> Run:
    cell = _cell(xs)
    return _without_gradients(cell, xs, lengths, cell.init_state(len(lengths), xs.dtype))


def _final_state_only(xs: Tensor, lengths: list[int]) -> Run:
    cell = _cell(xs)

    def step(x: Tensor, state: Pair) -> tuple[None, Pair]:
        return None, cell(x, state)[1]

    return _without_gradients(step, xs, lengths, cell.init_state(len(lengths), xs.dtype))


def _without_gradients(step: Callable, xs: Tensor, lengths: list[int], init: Pair) -> Run:
    ragged = up.Ragged.from_lengths(xs, lengths)
    return torch.no_grad()(lambda: up.scan(step, ragged, init, backend="native"))


def _cell(xs: Tensor) -> LSTM:
    return LSTM(xs.shape[1], xs.shape[1])


def _bytes(prepare: Prepare, workload: Workload, effort: Effort) -> int:
    return in_fresh_process(_bytes_here, prepare, workload, effort)


def _bytes_here(prepare: Prepare, workload: Workload, effort: Effort) -> int:
    # Compiling, and loading libraries, are not what is being measured.
    prepare(torch.randn(3, workload.width), [2, 1])()
    return _watch(_on_a_batch(prepare, workload, effort)).nbytes


def _matrix_bytes(who: str) -> int:
    small, large = (
        shapes.matrix(shapes.remember, *size, 8, 128, 128)[who] for size in ((1, 64), (2, 1024))
    )
    passes.run([small], True)
    return _watch(partial(passes.run, [large], True)).nbytes


def _checkpointed_bytes(lengths: list[int]) -> int:
    cell = LSTM(128, 128)

    def train(xs: up.Ragged) -> None:
        init = cell.init_state(len(xs), torch.float32)
        up.scan(cell, xs, init, checkpoint=16, backend="native")[0].values.sum().backward()

    small, large = (up.Ragged.from_lengths(torch.randn(sum(n), 128), n) for n in ([20, 1], lengths))
    train(small)
    return _watch(partial(train, large)).nbytes


def _race_sizes(grown: Workload, base: Workload, effort: Effort) -> tuple[float, float]:
    large, small = (_on_a_batch(_training, workload, effort) for workload in (grown, base))
    # Ten to a turn, or the small batch would always find its caches emptied by the large one.
    seconds = race({"large": large, "small": lambda: [small() for _ in range(10)]}, effort)
    return seconds["large"], seconds["small"] / 10


def _on_a_batch(prepare: Prepare, workload: Workload, effort: Effort) -> Run:
    lengths = workload.draw(effort.first_seed)
    return prepare(torch.randn(sum(lengths), workload.width), lengths)


def _train_on_a_million_steps() -> tuple[_Cost, bool]:
    xs = torch.randn(10**6, 16)
    cell = _cell(xs)
    passes.run([passes.scanned(cell, xs[:2], [2])], True)
    cost = _watch(partial(passes.run, [passes.scanned(cell, xs, [len(xs)])], True))
    return cost, all(weight.grad.isfinite().all() for weight in cell.parameters())


def _watch(run: Run) -> _Cost:
    """How far one run raises the resident memory, whoever allocates it."""
    gc.collect()
    # Memory that is free but still resident could be used again without showing.
    with contextlib.suppress(AttributeError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's record of its peak
    before, start = _peak_resident_bytes(), perf_counter()
    run()
    seconds = perf_counter() - start
    return _Cost(_peak_resident_bytes() - before, seconds)


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
