"""The first call in a process, with an empty disk cache and with a full one."""

import compileall
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch

from benchmarks.cells import CELLS
from benchmarks.report.table import Row, Table, duration, times
from benchmarks.timing import Effort, in_fresh_process

LSTM_SECONDS, CELL_SECONDS, CACHE_SPEED_UP = 2, 6, 3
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
