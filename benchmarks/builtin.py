"""Against torch's built-in layers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

import unpadded as up
from benchmarks import passes
from benchmarks.cells import LSTM
from benchmarks.passes import MODES, Forward, race_passes
from benchmarks.report.table import Row, Table, duration, speed_up_row
from benchmarks.timing import Effort
from benchmarks.workloads import BATCHED, WORKLOADS, Workload, equal_lengths

# How many times faster than the built-in layer: in training, and in inference.
TARGETS = {
    "words": (2.5, 1.8),
    "chars": (4.0, 2.8),
    "spelling": (3.0, 1.8),
    "series": (2.8, 2.4),
    "single": (1.1, 1.0),
}
SHARES_OF_THE_PEAK = {"words": 0.8, "chars": 0.72, "spelling": 0.55, "series": 0.6}
_RAGGED_COLUMNS = ("Case", "unpadded", "Packed", "Padded", "Speed-up")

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


def peak(effort: Effort) -> Table:
    rows = []
    for name, target in SHARES_OF_THE_PEAK.items():
        width, drawn = WORKLOADS[name].width, list(map(WORKLOADS[name].draw, effort.seeds))
        cell, layer = LSTM(width, width), nn.LSTM(width, width)
        batches = [{"ours": passes.scanned(cell, torch.randn(sum(n), width), n)} for n in drawn]
        for mode, is_training in MODES.items():
            spin = passes.at_the_peak(layer, sum(map(sum, drawn)), is_training)
            ours, least = race_passes(batches, is_training, effort, peak=spin).values()
            figures = [duration(ours), duration(least), f"{least / ours:.0%}"]
            rows.append(Row(f"{name}, {mode}", figures, f"≥ {target:.0%}", least >= target * ours))
    return Table(["Case", "unpadded", "At the peak", "Share"], rows)


def bfloat16(effort: Effort) -> Table:
    rows = []
    for name, workload in BATCHED.items():
        lengths, cell = workload.draw(effort.first_seed), LSTM(workload.width, workload.width)
        xs, state = torch.randn(sum(lengths), workload.width), cell.init_state(1, torch.float32)
        batch = {
            precision: passes.scanned(
                cell, xs, lengths, up.compile(cell, xs[:1], state, precision=precision)
            )
            for precision in ("bfloat16", "float32")
        }
        narrow, full = race_passes([batch], True, effort).values()
        rows.append(
            speed_up_row(name, [narrow, full], full / narrow, 1.4 if name == "words" else 1)
        )
    return Table(["Workload", "bfloat16", "float32", "Speed-up"], rows)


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
    return _on_equal_lengths(_TINY, 1.5, effort)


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
            }
        )
    for (mode, is_training), target in zip(MODES.items(), TARGETS[name], strict=True):
        took = race_passes(batches, is_training, effort)
        speed_up = min(took["packed"], took["padded"]) / took["ours"]
        yield speed_up_row(f"{name}, {mode}", list(took.values()), speed_up, target), speed_up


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
