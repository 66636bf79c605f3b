"""The work of a step that depends on which sequences are running, or that has no single op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.ir.evaluate import Rows, Values, arguments, compute, flat, sum_over_rows


class Running(NamedTuple):
    """`places[0]` has the sequence of each row, and `places[axis]` each position's own place."""

    rows: Rows
    places: Mapping[int, Tensor]
    totals: Values


def spread(running: Running, source: Tensor, axis: int, out: Tensor) -> None:
    torch.index_select(source, 0, running.rows.owners[axis], out=out)


def interpret(node: Node, running: Running, *args: Tensor, out: Tensor) -> None:
    values = dict(zip(node.args, args, strict=True))
    compute([node], values, running.rows)
    out.copy_(flat(values[node]))


def add_to_total(node: Node, running: Running, *args: Tensor) -> None:
    terms = arguments(node, dict(zip(node.args, args, strict=True)), running.rows)
    if node.rate is Rate.SEQUENCE:
        running.totals[node].index_add_(0, running.places[node.ragged_axis], flat(terms[0]))
    else:
        running.totals[node] += sum_over_rows(node, *terms)
