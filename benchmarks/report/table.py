"""What a section of the benchmarks finds, and how its figures are spelled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

NOT_MEASURED = "not measured"


class Row(NamedTuple):
    case: str
    figures: Sequence[str]  # the last is the one that the target is about
    target: str = ""
    is_met: bool | None = None  # None without a target, or without a measurement
    is_behind: bool = False  # a peer does better, even if the target allows it


class Table(NamedTuple):
    columns: Sequence[str]  # of the case, and of each figure
    rows: Sequence[Row]
    bars: Sequence[tuple[str, float]] = ()  # speed-ups for the chart

    def markdown(self, with_targets: bool = True) -> str:
        lines = [[*self.columns, "Target", "Met"]]
        for row in self.rows:
            verdict = {True: "yes", False: "**no**", None: ""}[row.is_met]
            lines.append([row.case, *row.figures, row.target, verdict])
        is_figure = [False, *[True] * (len(self.columns) - 1), False, False]
        if not (with_targets and any(row.target for row in self.rows)):
            lines, is_figure = [line[:-2] for line in lines], is_figure[:-2]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        shapes = list(zip(widths, is_figure, strict=True))
        lines.insert(1, ["-" * (width - 1) + (":" if right else "-") for width, right in shapes])
        return "\n".join(_aligned(line, shapes) for line in lines)

    def losses(self) -> list[str]:
        behind = (row for row in self.rows if row.is_behind)
        return [f"{row.case}. {self.columns[-1]}: {row.figures[-1]}." for row in behind]


def speed_up_row(case: str, seconds: Sequence[float], speed_up: float, target: float) -> Row:
    figures = [*map(duration, seconds), times(speed_up)]
    return Row(case, figures, f"≥ {target:.3g}x", speed_up >= target, speed_up < 1)


def ratio_row(
    case: str, ours: float, other: float, limit: float, spell: Callable[[float], str]
) -> Row:
    figures = [spell(ours), spell(other), times(ours / other)]
    return Row(case, figures, f"≤ {limit:.3g}x", ours <= limit * other)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_three_digits(seconds * scale)} {unit}"


def megabytes(nbytes: float) -> str:
    return f"{_three_digits(nbytes / 1e6)} MB"


def times(ratio: float) -> str:
    return f"{_three_digits(ratio)}x"


def _three_digits(number: float) -> str:
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f}"


def _aligned(cells: Sequence[str], shapes: Sequence[tuple[int, bool]]) -> str:
    padded = (
        cell.rjust(width) if right else cell.ljust(width)
        for cell, (width, right) in zip(cells, shapes, strict=True)
    )
    return f"| {' | '.join(padded)} |"
