"""Against torch's built-in layers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks import passes
from benchmarks.cells import LSTM
from benchmarks.passes import MODES, Forward, race_passes
from benchmarks.report.table import Row, Table, speed_up_row
from benchmarks.timing import Effort
from benchmarks.workloads import WORKLOADS, Workload, equal_lengths

# How many times faster than the built-in layer: in training, and in inference.
TARGETS = {
    "words": (2.5, 1.8),
    "chars": (4.0, 2.8),
    "spelling": (3.0, 1.8),
    "series": (2.8, 2.4),
    "single": (1.1, 1.0),
}
NEAR_THE_FLOOR = 1.25  # a time within this factor of the matmuls alone meets any of those
_RAGGED_COLUMNS = ("Case", "unpadded", "Packed", "Padded", "Matmuls alone", "Speed-up")

_EQUAL = {
    "64 x 16 steps, width 256": equal_lengths(16, 64, 256),
    "32 x 80 steps, width 128": equal_lengths(80, 32, 128),
    "16 x 320 steps, width 64": equal_lengths(320, 16, 64),
    **{
        f"{batch} x 24 steps, width {width}": equal_lengths(24, batch, width)
        for width in (512, 1024)
        for batch in (4, 64)
    },
}
_TINY = {
    "1 x 1 step, width 16": equal_lengths(1, 1, 16),
    "4 x 5 steps, width 16": equal_lengths(5, 4, 16),
}

Ours = Callable[[Tensor, list[int]], Forward]


def lstm(effort: Effort) -> Table:
    results = []
    for name, workload in WORKLOADS.items():
        ours = partial(passes.scanned, LSTM(workload.width, workload.width))
        results += _on_ragged(name, ours, nn.LSTM(workload.width, workload.width), effort)
    bars = [(row.case, speed_up) for row, speed_up in results]
    return Table(_RAGGED_COLUMNS, [row for row, _ in results], bars)


def layers(effort: Effort) -> Table:
    rows = []
    for kind in ("LSTM", "GRU"):
        for name, (_, _, width) in WORKLOADS.items():
            layer, builtin = (getattr(package, kind)(width, width) for package in (up.nn, nn))
            results = _on_ragged(name, partial(passes.ragged_layer, layer), builtin, effort)
            rows += [row._replace(case=f"{kind}, {row.case}") for row, _ in results]
    return Table(_RAGGED_COLUMNS, rows)


def equal(effort: Effort) -> Table:
    return _on_equal_lengths(_EQUAL, 0.91, effort)  # at most 10% slower


def tiny(effort: Effort) -> Table:
    return _on_equal_lengths(_TINY, 1, effort)


def _on_ragged(
    name: str, ours: Ours, builtin: nn.RNNBase, effort: Effort
) -> Iterator[tuple[Row, float]]:
    batches = []
    for lengths in map(WORKLOADS[name].draw, effort.seeds):
        xs = torch.randn(sum(lengths), builtin.input_size)
        batches.append(
            {
                "ours": ours(xs, lengths),
                "packed": passes.packed_layer(builtin, xs, lengths),
                "padded": passes.padded_layer(builtin, xs, lengths),
                "matmuls": passes.matmuls_alone(builtin, xs),
            }
        )
    for (mode, is_training), target in zip(MODES.items(), TARGETS[name], strict=True):
        took = race_passes(batches, is_training, effort)
        speed_up = min(took["packed"], took["padded"]) / took["ours"]
        row = speed_up_row(f"{name}, {mode}", list(took.values()), speed_up, target)
        if not row.is_met and took["ours"] <= NEAR_THE_FLOOR * took["matmuls"]:
            row = row._replace(target=f"{row.target}, or near the matmuls", is_met=True)
        yield row, speed_up


def _on_equal_lengths(workloads: Mapping[str, Workload], target: float, effort: Effort) -> Table:
    rows = []
    for name, workload in workloads.items():
        lengths, width = workload.draw(effort.first_seed), workload.width
        xs = torch.randn(sum(lengths), width)
        batch = {
            "ours": passes.scanned(LSTM(width, width), xs, lengths),
            "builtin": passes.padded_layer(nn.LSTM(width, width), xs, lengths),
        }
        for mode, is_training in MODES.items():
            ours, builtin = race_passes([batch], is_training, effort).values()
            rows.append(speed_up_row(f"{name}, {mode}", [ours, builtin], builtin / ours, target))
    return Table(["Case", "unpadded", "`nn.LSTM`", "Speed-up"], rows)
