"""The sequences of one call, and the order in which their tokens are visited."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import sub
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpadded._cached import cached
from unpadded.compiler.ir import Node, Rate
from unpadded.compiler.ir.evaluate import Rows
from unpadded.compiler.stage import Loop, Phase

IndexArray = NDArray[np.int64]
Shapes = Sequence[tuple[int, ...]]
Outcome = tuple[list[Tensor], list[Tensor]]  # a loop's results, and what it has saved
_FEW = 64  # lengths, which Python goes through sooner than a NumPy that has left the cache


class SortedAxis(NamedTuple):
    """A ragged axis with its sequences longest first, so that those still running are a prefix."""

    positions: Tensor  # where each comes from
    owners: Tensor  # the rank of its sequence
    counts: list[int]  # how many belong to the first 0, 1, 2, ... sequences


class TimeMajor(NamedTuple):
    """Every token in a slot: the first step of all sequences, then the second, and so on."""

    sizes: list[int]  # how many sequences run at each step
    order: Tensor  # the sequences, longest first
    ranks: Tensor  # where each sequence is in that order
    sequences: Tensor  # the sequence of each slot
    tokens: Tensor  # the token of each slot
    slots: Tensor  # the slot of each token
    ragged_axes: dict[int, SortedAxis]


class Batch:
    """The offsets of the tokens, and those of each ragged axis's positions.

    They must be valid, and private: native code reads memory by them. The ragged axes are numbered
    from 1, in order.
    """

    def __init__(
        self,
        offsets: IndexArray,
        reverse: bool,
        device: torch.device,
        ragged_axes: Mapping[int, IndexArray],
    ) -> None:
        self.offsets, self.reverse, self.device, self.ragged_axes = (
            offsets,
            reverse,
            device,
            ragged_axes,
        )
        self.sequences, self.tokens = len(offsets) - 1, offsets.item(-1)
        self.counts = [1, self.sequences, self.tokens]  # of rows, as `count_of` picks them
        for cuts in ragged_axes.values():
            self.counts.append(cuts.item(-1))

    @cached
    def lengths(self) -> IndexArray:
        return self.offsets[1:] - self.offsets[:-1]

    def longest(self) -> int:
        if self.sequences > _FEW:
            return int(self.lengths.max())
        offsets: list[int] = self.offsets.tolist()
        return int(max(map(sub, offsets[1:], offsets)))

    def rows(self) -> Rows:
        """A row for each sequence."""
        owners = {axis: self._index(owners_of(cuts)) for axis, cuts in self.ragged_axes.items()}
        return Rows(self.sequences, self.device, owners)

    def times(self) -> IndexArray:
        """For each token, the number of steps that its sequence has taken before it."""
        tokens, owners = np.arange(self.tokens), owners_of(self.offsets)
        if self.reverse:
            return self.offsets[owners + 1] - 1 - tokens
        return tokens - self.offsets[owners]

    @cached
    def time_major(self) -> TimeMajor:
        # Longest first, so the sequences still running at any step are a prefix.
        order = (-self.lengths).argsort(kind="stable")
        ranks, owners, times = inverse(order), owners_of(self.offsets), self.times()
        sizes = np.bincount(times)
        slots = (sizes.cumsum() - sizes)[times] + ranks[owners]
        tokens = inverse(slots)
        ragged_axes = {}
        for axis, cuts in self.ragged_axes.items():
            holders = ranks[owners_of(cuts)]
            positions, counts = holders.argsort(kind="stable"), np.diff(cuts)[order].cumsum()
            indices = (self._index(positions), self._index(holders[positions]))
            ragged_axes[axis] = SortedAxis(*indices, [0, *counts.tolist()])
        by_sequence = (self._index(order), self._index(ranks))
        by_token = (self._index(owners[tokens]), self._index(tokens), self._index(slots))
        return TimeMajor(sizes.tolist(), *by_sequence, *by_token, ragged_axes)

    def _index(self, array: IndexArray) -> Tensor:
        return torch.from_numpy(array).to(self.device)


class Runner(Protocol):
    """A loop, made ready to run by a backend."""

    loop: Loop
    phases: Mapping[Node, Phase]

    def __call__(
        self, batch: Batch, inputs: Sequence[Tensor], shapes: Shapes, saved: Sequence[Tensor]
    ) -> Outcome:
        """The loop's results as new tensors of `shapes`, and what it saves for the backward."""

    def source(self) -> str:
        """What was generated for it, as text."""


def count_of(node: Node) -> int:
    """Which of a batch's `counts` is the number of rows in a backend's input or result.

    A state is given for each sequence.
    """
    if node.rate <= Rate.WEIGHT:
        return 0
    return 2 + node.ragged_axis if node.ragged_axis or node.rate is Rate.TOKEN else 1


def rows_of(node: Node, batch: Batch) -> int:
    return batch.counts[count_of(node)]


def owners_of(offsets: IndexArray) -> IndexArray:
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))


def lengths_by_rank(sizes: Sequence[int] | IndexArray, sequences: int) -> IndexArray:
    """The lengths of so many sequences, longest first, from how many run at each step."""
    return np.searchsorted(-np.asarray(sizes), -np.arange(sequences)).astype(np.int64)


def inverse(permutation: IndexArray) -> IndexArray:
    places = np.empty_like(permutation)
    places[permutation] = np.arange(len(permutation))
    return places
