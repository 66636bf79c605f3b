"""Each cell of the zoo against a Python loop, in training."""

from collections.abc import Sequence
from itertools import product
from statistics import geometric_mean

import torch

from benchmarks.cells import CELLS, Cell
from benchmarks.passes import python_loop, race_passes, scanned
from benchmarks.report.table import Table, speed_up_row
from benchmarks.timing import Effort
from benchmarks.workloads import WORKLOADS, Workload, equal_lengths

MEAN_TARGET, EACH_TARGET = 8, 3
_COLUMNS = ("Cell", "`chars`: unpadded", "Loop", "`series`: unpadded", "Loop", "Speed-up")


def measure(effort: Effort) -> Table:
    workloads = WORKLOADS["chars"], WORKLOADS["series"]
    return _against_the_loop(workloads, "native", (EACH_TARGET, MEAN_TARGET), effort)


def on_the_host(effort: Effort) -> Table:
    """So narrow that all the time goes into calling torch, as it does on a GPU."""
    workloads = [WORKLOADS[name]._replace(width=8) for name in ("chars", "series")]
    return _against_the_loop(workloads, "torch", (1, 1.3), effort)._replace(bars=())


def briefly_on_the_host(effort: Effort) -> Table:
    rows = []
    for name, steps in product(("lstm", "layernorm_lstm"), (5, 20, 80)):
        ours, loop = _race(CELLS[name], equal_lengths(steps, 8, 8), "torch", effort)
        rows.append(speed_up_row(f"{name}, {steps} steps", [ours, loop], loop / ours, 1))
    return Table(["Case", "unpadded", "Loop", "Speed-up"], rows)


def _against_the_loop(
    workloads: Sequence[Workload], backend: str, targets: tuple[float, float], effort: Effort
) -> Table:
    rows, speed_ups = [], {}
    for name, cell_type in CELLS.items():
        pairs = [_race(cell_type, workload, backend, effort) for workload in workloads]
        speed_ups[name] = geometric_mean(loop / ours for ours, loop in pairs)
        rows.append(speed_up_row(name, [*pairs[0], *pairs[1]], speed_ups[name], targets[0]))
    mean = speed_up_row("Geometric mean", [], geometric_mean(speed_ups.values()), targets[1])
    rows.append(mean._replace(figures=["", "", "", "", *mean.figures]))
    return Table(_COLUMNS, rows, sorted(speed_ups.items(), key=lambda bar: -bar[1]))


def _race(
    cell_type: type[Cell], workload: Workload, backend: str, effort: Effort
) -> tuple[float, float]:
    cell, lengths = cell_type(workload.width, workload.width), workload.draw(effort.first_seed)
    xs = cell.make_inputs(sum(lengths), torch.float32, torch.default_generator)
    ours = scanned(cell, xs, lengths, backend=backend)
    took = race_passes([{"ours": ours, "loop": python_loop(cell, xs, lengths)}], True, effort)
    return took["ours"], took["loop"]
