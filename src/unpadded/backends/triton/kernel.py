"""The source of the persistent kernel, which runs all of a loop's steps. It needs no Triton.

Sequences are ranked longest first, and each program owns `ROWS` neighbours. Its states are
variables of the time loop. The token of rank `r` at step `t` is in slot `starts[t] + r`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from unpadded.backends.triton import tiles
from unpadded.backends.triton.body import LoopBody
from unpadded.backends.triton.elementwise import full
from unpadded.backends.triton.limits import choose_launch
from unpadded.backends.triton.operations import Operations
from unpadded.backends.triton.source import Source
from unpadded.backends.triton.tiles import Tile, affine, along, dims, in_bounds
from unpadded.backends.triton.values import Values
from unpadded.compiler.ir import Node, Rate, ancestors
from unpadded.compiler.record.carriers import HALF
from unpadded.compiler.refusal import Refusal


class Arrays(NamedTuple):
    """The nodes whose memory the kernel is given, in the order of its parameters."""

    given: list[Node]  # read: one row, or a row for each rank or each slot, as the rate says
    first: list[Node]  # the states, read: a row for each rank
    last: list[Node]  # the states, written. In place, a fast warp could overtake a slow one's read
    collected: list[Node]  # written: a row for each slot
    totals: list[Node]  # written: a row for each rank


class Kernel:
    """Its parameters are `lengths`, `starts`, `faults`, and then the `arrays`.

    `lengths` is by rank, and filled up with -1 to whole programs. `faults` has a zero for each of
    `checks`, which the kernel overwrites if that check fails.
    """

    def __init__(self, body: LoopBody) -> None:
        given, self._next, collected, totals, is_backward = body
        self.arrays = Arrays(given, list(self._next), list(self._next), collected, totals)
        self._steps = ancestors([*self._next.values(), *collected, *totals], [*given, *self._next])
        for node in (*given, *self._next, *self._steps):
            if node.dtype in HALF:
                raise Refusal(f"computes in {node.dtype}, and one kernel only in full precision")

        self.parameters = dict.fromkeys(("lengths", "starts", "faults"), torch.int64)
        for kind, nodes in self.arrays._asdict().items():
            self.parameters |= {f"{kind}{at}": node.dtype for at, node in enumerate(nodes)}
        self._source = Source()
        self._values = Values(self._source, {n: f"given{at}" for at, n in enumerate(given)})
        self._operations = Operations(self._values)
        self._write(is_backward)

        self.name = "backward_loop" if is_backward else "forward_loop"
        constants = "ROWS: tl.constexpr, PRECISION: tl.constexpr"
        header = f"def {self.name}({', '.join(self.parameters)}, {constants}):"
        self.text = "\n".join([header, *self._source.lines, ""])
        self.checks = self._operations.checks
        carried = sum(tiles.rounded(node.nbytes) for node in (*self._next, *totals))
        panel, weight = self._operations.panel_bytes, self._operations.weight_bytes
        self.launch = choose_launch(self._values.widest_bytes, carried, panel, weight)

    def options(self) -> dict[str, int | str]:
        """TF32 is read at each launch, as torch reads it at each product."""
        rows, warps, stages = self.launch
        precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
        return {"ROWS": rows, "PRECISION": precision, "num_warps": warps, "num_stages": stages}

    def _write(self, is_backward: bool) -> None:
        source, values = self._source, self._values
        source.line("leader = tl.program_id(0).to(tl.int64) * ROWS")
        source.line("rank = leader + tl.arange(0, ROWS)")
        source.line("length = tl.load(lengths + rank)")
        source.line("present = length >= 0")
        source.line("longest = tl.load(lengths + leader)")
        states = [self._first_state(at, node) for at, node in enumerate(self._next)]
        values.tiles |= zip(self._next, states, strict=True)
        totals = [self._zeros(node) for node in self.arrays.totals]

        # Not `range`: with NumPy 2.4, Triton 3.6's interpreter cannot take a loaded bound for one.
        source.line(f"step = {'longest - 1' if is_backward else 'longest * 0'}")
        with source.block(f"while {'step >= 0' if is_backward else 'step < longest'}"):
            source.line("running = step < length")
            source.line("slot = tl.load(starts + step) + rank")
            self._write_step(states, totals)
            source.line(f"step {'-' if is_backward else '+'}= 1")

        for kind, finished in (("last", states), ("totals", totals)):
            for at, node in enumerate(getattr(self.arrays, kind)):
                values.store(f"{kind}{at}", Rate.SEQUENCE, node.size, finished[at])

    def _write_step(self, states: Sequence[Tile], totals: Sequence[Tile]) -> None:
        values, collected = self._values, self.arrays.collected
        for node in (*self._next, *self._steps):
            if node.kind not in ("input", "view", "constant"):
                values.tiles[node] = self._operations.compute(node)
            if node in collected:  # at once, so that its registers are free as early as can be
                pointer = f"collected{collected.index(node)}"
                values.store(pointer, Rate.TOKEN, node.size, values.tiles[node])

        updates = []
        for (name, shape), node in zip(states, self._next.values(), strict=True):
            updates.append((name, shape, values.read(node, shape)))
        for (name, shape), node in zip(totals, self.arrays.totals, strict=True):
            updates.append((name, shape, f"{name} + {values.read(node, shape)}"))
        # All are computed before any is assigned, since one state may be the next of another.
        where = self._source.where
        kept = [where([along("running", -1, s)], new, name) for name, s, new in updates]
        for (name, _, _), value in zip(updates, kept, strict=True):
            self._source.line(f"{name} = {value}")

    def _first_state(self, at: int, node: Node) -> Tile:
        shape = tiles.squeezed(node.size)
        self._values.account_for(shape, node.dtype)
        index, inside = affine(shape, (1,) * len(shape)), in_bounds(shape)
        loaded = self._values.load(f"first{at}", Rate.SEQUENCE, node.size, index, shape, inside)
        return Tile(self._source.variable(loaded, "state"), shape)

    def _zeros(self, node: Node) -> Tile:
        shape = tiles.squeezed(node.size)
        return Tile(self._source.variable(full(dims(shape), 0, node.dtype), "total"), shape)
