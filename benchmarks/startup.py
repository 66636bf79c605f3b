"""The first call in a process, with an empty disk cache and with a full one."""

import compileall
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.cells import CELLS
from benchmarks.report.table import Row, Table, duration, times
from benchmarks.timing import Effort, in_fresh_process

LSTM_SECONDS, CELL_SECONDS, CACHE_SPEED_UP = 2, 6, 3
_SUBSTEPS = (50, 200, 400)
_WIDTH, _LENGTHS = 128, [9, 4, 6]


class _Seconds(NamedTuple):
    importing: float
    calling: float  # forward and backward


def measure(effort: Effort) -> Table:
    # As pip does when it installs the package. A clone may have no bytecode yet.
    compileall.compile_dir(Path(find_spec("unpadded").origin).parent, quiet=2)
    rows = []
    for name in CELLS:
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (in_fresh_process(_first_call, name, cache) for _ in range(2))
        limit = LSTM_SECONDS if name == "lstm" else CELL_SECONDS
        total, speed_up = cold.importing + cold.calling, cold.calling / cached.calling
        figures = [*map(duration, (*cold, cached.calling)), times(speed_up)]
        is_met = total <= limit and speed_up >= CACHE_SPEED_UP
        rows.append(Row(name, figures, f"≤ {limit} s, ≥ {CACHE_SPEED_UP}x", is_met))
    columns = ["Cell", "Import", "Cold call", "Cached call", "Cache's speed-up"]
    return Table(columns, rows)


def substeps(effort: Effort) -> Table:
    seconds = {count: in_fresh_process(_first_call_of_a_solver, count) for count in _SUBSTEPS}
    rows, least = [], seconds[_SUBSTEPS[0]] / _SUBSTEPS[0]
    for count, took in seconds.items():
        figures = [duration(took), duration(took / count)]
        rows.append(Row(str(count), figures, "no more than at first", took / count <= 1.1 * least))
    return Table(["Substeps", "Cold call", "For each"], rows)


def _first_call_of_a_solver(count: int) -> float:
    from benchmarks.passes import scanned

    cell = _Solver(count)
    with tempfile.TemporaryDirectory() as os.environ["UNPADDED_CACHE_DIR"]:
        start = perf_counter()
        scanned(cell, torch.randn(sum(_LENGTHS), 32), _LENGTHS)().sum().backward()
        return perf_counter() - start


class _Solver(nn.Module):
    def __init__(self, substeps: int) -> None:
        super().__init__()
        self.substeps, self.field = substeps, nn.Linear(32, 32)

    def init_state(self, batch: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(batch, 32, dtype=dtype)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(self.substeps):
            h = h + 0.01 * torch.tanh(self.field(h) + x)
        return h, h


def _first_call(name: str, cache: str) -> _Seconds:
    os.environ["UNPADDED_CACHE_DIR"] = cache
    cell = CELLS[name](_WIDTH, _WIDTH)
    xs = cell.make_inputs(sum(_LENGTHS), torch.float32, torch.default_generator)
    # Torch sets itself up in its own first pass, which any user of this cell would pay for.
    cell(xs, cell.init_state(sum(_LENGTHS), torch.float32))[0].sum().backward()
    start = perf_counter()
    from benchmarks.passes import scanned

    imported = perf_counter()
    scanned(cell, xs, _LENGTHS)().sum().backward()
    return _Seconds(imported - start, perf_counter() - imported)
