"""A forward loop as torch's `scan` operator, which the ONNX exporter writes as a `Scan`.

The sequences are sorted, longest first, and each step computes only those that are still running.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded._torch import assume, scan_operator
from unpadded.compiler.ir import Node, Rate, ancestors
from unpadded.compiler.ir.evaluate import Values
from unpadded.compiler.refusal import Refusal
from unpadded.compiler.stage import Loop, Phase
from unpadded.export.plain_ops import Rows, evaluate


class Level(NamedTuple):
    """Of the tokens, or of the positions of a ragged axis."""

    lengths: Tensor  # of each sequence
    owners: Tensor  # the sequence of each item
    numbers: Tensor  # of each item, within its sequence


def onnx_scan(
    loop: Loop, inputs: Sequence[Tensor], tokens: Level, axes: Mapping[int, Level], reverse: bool
) -> list[Tensor]:
    """The loop's results, each as `[rows, size]`."""
    if any(node.is_map("lgamma") for node in loop.nodes):
        raise Refusal("uses lgamma, which ONNX does not have")
    sequences, device = tokens.lengths.shape[0], tokens.lengths.device
    pairs = zip(loop.inputs, inputs, strict=True)
    values = {node: tensor.reshape(-1, node.size) for node, tensor in pairs}
    results = [*loop.next_states, *loop.emitted]
    known = _before_the_loop(loop, values, tokens, axes)
    inside = ancestors(results, known)
    read = dict.fromkeys([*(arg for node in inside for arg in node.args), *results])
    outer = [node for node in read if node in known]

    lengths, order = tokens.lengths.sort(descending=True)
    ranks = order.argsort()
    firsts = (tokens.lengths.cumsum(0) - (1 if reverse else tokens.lengths)).index_select(0, order)
    # ONNX Runtime needs a step even if no sequence has a token.
    assume((steps := F.pad(lengths, (1, 0), value=1).max().item()) >= 1)
    times = torch.arange(steps, device=device)
    counts = [(lengths > times.unsqueeze(1)).sum(1)]  # of rows, and then of each axis's positions
    owners, orders = [], {0: order}
    for axis, level in axes.items():
        holders, orders[axis] = ranks.index_select(0, level.owners).sort()
        owners.append(holders)
        edges = F.pad(level.lengths.index_select(0, order).cumsum(0), (1, 0))
        counts.append(edges.index_select(0, counts[0]))

    def in_order(node: Node) -> Tensor:
        if node.rate in (Rate.SEQUENCE, Rate.STEP):
            return values[node].index_select(0, orders[node.ragged_axis])
        return values[node].clone()  # since no two of the operator's arguments may share memory

    def step(*args: Tensor) -> list[Tensor]:
        rest = iter(args)
        states, (time, *sizes), (firsts, *owners), given = (
            [next(rest) for _ in range(count)]
            for count in (len(loop.states) or 1, 2 + len(axes), 1 + len(axes), len(outer))
        )
        running = {axis: _size(size) for axis, size in zip([0, *axes], sizes, strict=True)}
        rows = running[0]
        picks = _first(firsts, rows) + (-time if reverse else time)
        now: Values = {
            node: _first(state, rows) for node, state in zip(loop.states, states, strict=False)
        }
        for node, value in zip(outer, given, strict=True):
            if node.rate is Rate.SEQUENCE:
                value = _first(value, running[node.ragged_axis])
            now[node] = value.index_select(0, picks) if node.rate is Rate.TOKEN else value
        holders = {axis: _first(o, running[axis]) for axis, o in zip(axes, owners, strict=True)}
        evaluate(results, now, Rows(rows, holders, device))
        # What a `Scan` carries and stacks has one shape, so the other rows are filled in.
        carried = [_refilled(now[n], old) for n, old in zip(loop.next_states, states, strict=False)]
        blanks = (now[node].new_zeros(firsts.shape[0], node.size) for node in loop.emitted)
        emitted = [
            _refilled(now[node], blank) for node, blank in zip(loop.emitted, blanks, strict=True)
        ]
        return [*(carried or [states[0].clone()]), *emitted]

    init = [*map(in_order, loop.states)] or [torch.zeros(1, device=device)]
    found = scan_operator(step, init, [times, *counts], (firsts, *owners, *map(in_order, outer)))
    own_lengths = tokens.lengths.index_select(0, tokens.owners)
    slots = own_lengths - 1 - tokens.numbers if reverse else tokens.numbers
    slots = slots * sequences + ranks.index_select(0, tokens.owners)
    finals = [state.index_select(0, ranks) for state in found[: len(loop.states)]]
    return finals + [ys.flatten(0, 1).index_select(0, slots) for ys in found[len(init) :]]


def _before_the_loop(
    loop: Loop, values: Values, tokens: Level, axes: Mapping[int, Level]
) -> set[Node]:
    """Works out all that is the same at every step, and the products that need no state."""
    device, slow = tokens.lengths.device, [node for node in loop.nodes if not node.varies]
    owners = {axis: level.owners for axis, level in axes.items()}
    evaluate(slow, values, Rows(tokens.lengths.shape[0], owners, device))
    phases = loop.phases(lambda node: node.kind == "contract")
    hoisted = [node for node, phase in phases.items() if phase is Phase.BEFORE]
    by_token = {
        node: value.index_select(0, tokens.owners) if node.rate is Rate.SEQUENCE else value
        for node, value in values.items()
        if not node.ragged_axis
    }
    evaluate(hoisted, by_token, Rows(tokens.owners.shape[0], {}, device))
    values |= {node: by_token[node] for node in hoisted}
    return values.keys() - set(loop.states)


def _size(count: Tensor) -> int:
    assume((size := count.item()) >= 0)
    return size  # type: ignore[return-value]


def _first(value: Tensor, rows: int) -> Tensor:
    assume(rows <= value.shape[0])
    return value.narrow(0, 0, rows)


def _refilled(fresh: Tensor, old: Tensor) -> Tensor:
    rows = fresh.shape[0]
    return torch.cat([fresh, old.narrow(0, rows, old.shape[0] - rows)])
