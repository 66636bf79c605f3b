"""Offsets and padding in torch ops alone, for a graph in which the lengths are data.

A graph need not stop at a failed check, so indices stay in range whatever the lengths are.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unpadded._torch import Function, assert_in_graph, assume
from unpadded.ragged.offsets import check_integers, read_integers
from unpadded.ragged.rows import take_rows


def read(given: Any, name: str) -> Tensor:
    """`given` as an int64 tensor on the CPU."""
    if isinstance(given, Tensor):
        check_integers(given, name)
        return given.to("cpu", torch.int64)
    if isinstance(given, (list, tuple)) and any(isinstance(n, torch.SymInt) for n in given):
        return torch.stack([torch.full((), n, dtype=torch.int64, device="cpu") for n in given])
    return torch.tensor(read_integers(given, name).tolist(), dtype=torch.int64, device="cpu")


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def equal_offsets(sequences: int, steps: int) -> Tensor:
    return torch.arange(sequences + 1, device="cpu") * steps


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def checked_offsets(offsets: Tensor, total: int) -> Tensor:
    is_valid = (offsets[0] == 0) & (offsets[-1] == total) & (lengths_of(offsets) >= 0).all()
    assert_in_graph(is_valid, "Lengths must not be negative, and must sum to len(values).")
    return offsets.clamp(0, total)


def check_same(first: Tensor, second: Tensor, totals: tuple[int, int]) -> None:
    """Of two offsets, which cut so many items."""
    if first is not second:
        assume(first.shape[0] == second.shape[0])
        assert_in_graph((first == second).all(), "Two Raggeds must have the same lengths.")
    assume(totals[0] == totals[1])


def largest(counts: Tensor) -> Any:
    """As a size of the graph. It is 0 for no counts."""
    return as_size(F.pad(counts, (1, 0)).max())


def as_size(count: Tensor) -> Any:
    assume((size := count.item()) >= 0)
    return size


def owners_of(offsets: Tensor, total: int) -> Tensor:
    """For each of `total` items, its sequence."""
    ends = offsets[1:]
    marks = offsets.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
    return marks.cumsum(0).narrow(0, 0, total).clamp(max=ends.shape[0] - 1)


def spans(starts: Tensor, lengths: Tensor, stride: int = 1, total: int | None = None) -> Tensor:
    """For each start in turn, its length of indices."""
    offsets = offsets_of(lengths)
    total = as_size(offsets[-1]) if total is None else total
    origins = (starts - stride * offsets[:-1]).index_select(0, owners_of(offsets, total))
    return origins + stride * torch.arange(total, device="cpu")


def unmask(padded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens of `[batch, steps, ...]` at which `mask` is true, and their offsets."""
    tokens = take_rows(padded.flatten(0, 1), mask.flatten().nonzero()[:, 0])
    return tokens, offsets_of(mask.sum(1).cpu())


def unpad(padded: Tensor, lengths: Tensor, side: str) -> tuple[Tensor, Tensor]:
    batch, steps = padded.shape[:2]
    assume(lengths.shape[0] == batch)
    fitted = lengths.clamp(0, steps)
    assert_in_graph(
        (fitted == lengths).all(), "A length is negative, or more than the padded steps."
    )
    starts = torch.arange(batch, device="cpu") * steps + (0 if side == "right" else steps - fitted)
    return take_rows(padded.flatten(0, 1), spans(starts, fitted)), offsets_of(fitted)


def pad(tokens: Tensor, offsets: Tensor, value: Any, steps: int | None, side: str) -> Tensor:
    """`[batch, steps, ...]`. `value` is a number."""
    lengths = lengths_of(offsets)
    if steps is None:
        steps = largest(lengths)
    else:
        assert_in_graph((lengths <= steps).all(), "A sequence is longer than total_length.")
    starts, stops = offsets[:-1, None], offsets[1:, None]
    rows = (starts if side == "right" else stops - steps) + torch.arange(steps, device="cpu")
    rows = rows.where((rows >= starts) & (rows < stops), tokens.shape[0])
    filled = torch.cat([tokens, tokens.new_full((1, *tokens.shape[1:]), value)])
    return take_rows(filled, rows.flatten()).view(*rows.shape, *tokens.shape[1:])


class _SumOfRuns(Function):
    """Inductor would make atomic additions of a scatter, which take several times as long."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, starts: Tensor, owners: Tensor) -> Tensor:
        ctx.save_for_backward(owners)
        every = torch.arange(rows.shape[0], device=rows.device)
        return F.embedding_bag(every, rows.contiguous(), starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return take_rows(grad, *ctx.saved_tensors), None, None


class TracedSteps:
    """The `Steps` of one level."""

    has_gradients = True

    def __init__(self, offsets: Tensor, total: int, device: torch.device) -> None:
        owners, self._starts = owners_of(offsets, total), offsets[:-1].to(device)
        self.owners, self.lengths = owners.to(device), lengths_of(offsets).to(device)
        self.numbers = (torch.arange(total, device="cpu") - take_rows(offsets, owners)).to(device)

    def spread(self, per_row: Tensor) -> Tensor:
        return take_rows(per_row.expand(self.lengths.shape[0], *per_row.shape[1:]), self.owners)

    def pool(self, op: str, per_position: Tensor) -> Tensor:
        x, shape = per_position, (self.lengths.shape[0], *per_position.shape[1:])
        x = x.to(
            torch.promote_types(x.dtype, torch.float32 if x.is_floating_point() else torch.int32)
        )
        if op == "sum" and x.is_floating_point() and not torch.compiler.is_exporting():
            total: Tensor = _SumOfRuns.apply(
                x.reshape(-1, math.prod(shape[1:])), self._starts, self.owners
            )
            return total.view(shape).to(per_position.dtype)
        lowest, highest = (-torch.inf, torch.inf)
        if not x.is_floating_point():
            lowest, highest = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        start = x.new_full(shape, {"sum": 0, "amax": lowest, "amin": highest}[op])
        index = self.owners.view(-1, *[1] * (x.dim() - 1)).expand_as(x)
        return start.scatter_reduce(0, index, x, op).to(per_position.dtype)
