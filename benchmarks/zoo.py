"""Each cell of the zoo against a Python loop, in training."""

from statistics import geometric_mean

import torch

from benchmarks.cells import CELLS, Cell
from benchmarks.passes import python_loop, race_passes, scanned
from benchmarks.report.table import Table, speed_up_row
from benchmarks.timing import Effort
from benchmarks.workloads import WORKLOADS, Workload

MEAN_TARGET, EACH_TARGET = 8, 3
_COLUMNS = ("Cell", "`chars`: unpadded", "Loop", "`series`: unpadded", "Loop", "Speed-up")


def measure(effort: Effort) -> Table:
    rows, speed_ups = [], {}
    for name, cell_type in CELLS.items():
        pairs = [_race(cell_type, WORKLOADS[workload], effort) for workload in ("chars", "series")]
        speed_ups[name] = geometric_mean(loop / ours for ours, loop in pairs)
        rows.append(speed_up_row(name, [*pairs[0], *pairs[1]], speed_ups[name], EACH_TARGET))
    mean = speed_up_row("Geometric mean", [], geometric_mean(speed_ups.values()), MEAN_TARGET)
    rows.append(mean._replace(figures=["", "", "", "", *mean.figures]))
    return Table(_COLUMNS, rows, sorted(speed_ups.items(), key=lambda bar: -bar[1]))


def _race(cell_type: type[Cell], workload: Workload, effort: Effort) -> tuple[float, float]:
    cell, lengths = cell_type(workload.width, workload.width), workload.draw(effort.first_seed)
    xs = cell.make_inputs(sum(lengths), torch.float32, torch.default_generator)
    batch = {"ours": scanned(cell, xs, lengths), "loop": python_loop(cell, xs, lengths)}
    took = race_passes([batch], True, effort)
    return took["ours"], took["loop"]
