"""The form in which operations see a ragged tensor: its tokens and a tuple of levels.

Axis 0 is the batch, axes 1 to `depth` are ragged, and the rest are features. An *item* of an axis
is one entry along it: a document, a sentence, a word. Index arithmetic is NumPy on the CPU, so the
tokens' device is never waited for.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from unpadded._cached import cached
from unpadded._torch import assume
from unpadded._tracing import is_graphing
from unpadded.ragged import traced
from unpadded.ragged.offsets import (
    IndexArray,
    check_offsets,
    copy_to_numpy,
    equal_offsets,
    offsets_from_lengths,
    path_of,
    spans,
)
from unpadded.ragged.rows import take_rows


@dataclass(frozen=True, eq=False)
class Flat:
    """`levels` holds the offsets of each ragged axis, outermost first. A dense tensor has none."""

    tokens: Tensor
    levels: tuple[Tensor, ...] = ()

    @property
    def depth(self) -> int:
        return len(self.levels)

    @property
    def ndim(self) -> int:
        return self.depth + self.tokens.ndim

    @property
    def features(self) -> tuple[int, ...]:
        return tuple(self.tokens.shape[1:])

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (self.count(0), *[None] * self.depth, *self.features)

    @cached
    def offsets(self) -> list[IndexArray]:
        """Private copies of the levels, validated again: a tensor can be edited in place."""
        copies = [copy_to_numpy(level) for level in self.levels]
        for axis, offsets in enumerate(copies, 1):
            check_offsets(offsets, self.count(axis))
        return copies

    def count(self, axis: int) -> int:
        """The number of items of `axis` in the whole batch."""
        return self.levels[axis].shape[0] - 1 if axis < self.depth else self.tokens.shape[0]

    def lengths(self, axis: int) -> IndexArray:
        """The length of every sequence that runs along the ragged `axis`."""
        return np.diff(self.offsets[axis - 1])

    def owners(self, axis: int) -> IndexArray:
        """For each token, the item of `axis` that holds it."""
        owners = np.arange(self.count(axis))
        for below in range(axis + 1, self.depth + 1):
            owners = owners.repeat(self.lengths(below))
        return owners

    def spread(self, per_item: Tensor, axis: int) -> Tensor:
        """For each token, the row of the item of `axis` that holds it."""
        if not is_graphing():
            return take_rows(per_item, self.owners(axis))
        for below in range(axis, self.depth):
            owners = traced.owners_of(self.levels[below], self.count(below + 1))
            per_item = take_rows(per_item, owners)
        return per_item

    def axis(self, dim: int, *, inserting: bool = False) -> int:
        """`dim` counted from the front. An axis that is to be inserted may lie one further."""
        ndim, dim = self.ndim + inserting, operator.index(dim)
        if not -ndim <= dim < ndim:
            raise IndexError(f"dim {dim} is out of range for shape {self.shape}.")
        return dim % ndim

    def axes(self, dims: int | Sequence[int]) -> list[int]:
        axes = [self.axis(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
        if len(set(axes)) != len(axes):
            raise ValueError(f"dim={dims} names an axis twice.")
        return axes

    def path(self, axis: int, item: int) -> str:
        """How the caller would spell an item of `axis`: `[2][0]`."""
        return path_of(item, self.offsets[:axis] if axis else [])

    def with_tokens(self, tokens: Tensor) -> Flat:
        return self if tokens is self.tokens else Flat(tokens, self.levels)

    def below(self, axis: int) -> Flat:
        """All the items of `axis` as one batch."""
        return Flat(self.tokens, self.levels[axis:]) if axis else self

    def under(self, *levels: Tensor | IndexArray) -> Flat:
        """This batch, cut by further levels above it."""
        above = (torch.from_numpy(cut) if isinstance(cut, np.ndarray) else cut for cut in levels)
        return Flat(self.tokens, (*above, *self.levels))

    def on_device(self, index: IndexArray) -> Tensor:
        return torch.from_numpy(index).to(self.tokens.device)

    def take(self, rows: IndexArray) -> Flat:
        """A copy of the given rows of the batch, with all that they hold."""
        levels = []
        for offsets in self.offsets:
            lengths = offsets[rows + 1] - offsets[rows]
            levels.append(offsets_from_lengths(lengths))
            rows = spans(offsets[rows], lengths)
        return Flat(take_rows(self.tokens, rows)).under(*levels)

    def narrow(self, start: int, stop: int) -> Flat:
        """A view of consecutive rows. It reads only their offsets, so its cost is theirs alone."""
        levels = []
        for axis, level in enumerate(self.levels, 1):
            offsets = copy_to_numpy(level[start : stop + 1])
            start, stop = int(offsets[0]), int(offsets[-1])
            if start < 0 or stop > self.count(axis) or (offsets[1:] < offsets[:-1]).any():
                check_offsets(copy_to_numpy(level), self.count(axis))
            levels.append(offsets - start)
        return Flat(self.tokens[start:stop]).under(*levels)

    def split(self, cuts: IndexArray) -> list[Flat]:
        """Views of the rows between each two of `cuts`, which cover the batch."""
        if not self.levels:
            # One split, since the backward pass of each separate slice would allocate all tokens.
            return list(map(Flat, self.tokens.split_with_sizes(np.diff(cuts).tolist())))
        offsets = self.offsets[0]
        parts = zip(self.below(1).split(offsets[cuts]), pairwise(cuts), strict=True)
        return [part.under(offsets[a : b + 1] - offsets[a]) for part, (a, b) in parts]

    def deepened(self, depth: int) -> Flat:
        """The same tensor, with its first feature axes turned into levels of equal lengths."""
        if self.depth >= depth:
            return self
        count, steps = self.tokens.shape[:2]
        flat = Flat(self.tokens.flatten(0, 1)).under(*self.levels, equal_offsets(count, steps))
        return flat.deepened(depth)


def as_flat(operand: Flat | Tensor) -> Flat:
    return operand if isinstance(operand, Flat) else Flat(operand)


def check_same_lengths(first: Flat, second: Flat, depth: int) -> None:
    """Raises unless the two have the same batch, and the same lengths in `depth` levels."""
    if is_graphing():
        assume(first.count(0) == second.count(0))
    elif first.count(0) != second.count(0):
        raise ValueError(
            f"One operand has {first.count(0)} sequences and another has {second.count(0)}. "
            "They must have the same batch size."
        )
    for level in range(depth):
        ours, theirs = first.levels[level], second.levels[level]
        if is_graphing():
            traced.check_same(ours, theirs, (first.count(level + 1), second.count(level + 1)))
        elif ours is not theirs and not torch.equal(ours, theirs):
            left, right = first.lengths(level + 1), second.lengths(level + 1)
            at = int(np.argmax(left != right))
            raise ValueError(
                f"Sequence {first.path(level, at)} has length {left[at]} in one operand and "
                f"{right[at]} in another. Their lengths must agree."
            )
