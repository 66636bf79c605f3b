"""One call of `scan`, checked and taken apart into flat lists."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded._tree import flatten
from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments
from unpadded.ragged import Ragged, checked_offsets
from unpadded.ragged.container import unchecked
from unpadded.ragged.lists import MAX_LEVELS
from unpadded.ragged.offsets import IndexArray, equal_offsets
from unpadded.steps.flat_step import FlatStep, Leaf, Step

_ROOTS = ("xs", "init", "static")
_device = attrgetter("device")
# Dense inputs share them, within a call and from one to the next. Nothing writes to them.
_shared_offsets = lru_cache(maxsize=4)(equal_offsets)


class Call:
    """`leaves.xs` have a row for each token of the level that is scanned. The states and the
    statics have one for each sequence."""

    def __init__(
        self, step: Step, xs: Any, init: Any, static: Any, reverse: bool, level: int
    ) -> None:
        (tokens, x_tree), (states, state_tree) = flatten(xs), flatten(init)
        statics, static_tree = flatten(static)
        self.step = FlatStep(step, (x_tree, state_tree, static_tree))
        self._take_apart(tokens, level)
        device = tokens[0].device
        self.batch = self._new_batch(bool(reverse), device)
        self.leaves: Arguments[Leaf] = Arguments(tokens, states, statics)
        rows = (self.batch.sequences,)
        for leaf in states + statics:
            if not (isinstance(leaf, Tensor) and leaf.shape[:1] == rows):
                names = self.step.names(_ROOTS)
                states[:] = map(self._rows, states, names.states)
                statics[:] = map(self._rows, statics, names.statics)
                break
        devices = [*map(_device, tokens + states + statics)]
        if devices.count(device) < len(devices):
            at = next(at for at, other in enumerate(devices) if other != device)
            raise ValueError(
                f"{self._name(at)} is on {devices[at]}, but {self._name(0)} is on {device}."
            )

    def _offsets_of(self, leaf: Ragged) -> IndexArray:
        return checked_offsets(leaf)

    def _equal_offsets(self, batch: int, steps: int) -> IndexArray:
        return _shared_offsets(batch, steps)

    def _new_batch(self, reverse: bool, device: torch.device) -> Batch:
        return Batch(self._levels[-1], reverse, device, {})

    def _difference(self, first: list[IndexArray], second: list[IndexArray]) -> str | None:
        return _difference(first, second)

    def _name(self, at: int) -> str:
        return self.step.names(_ROOTS).leaves[at]

    def result(self, ys: Sequence[Any], final: Sequence[Any]) -> tuple[Any, Any]:
        """The flat results in the caller's trees and levels."""
        if self._cuts:
            ys = list(map(unchecked, ys, repeat(self._cuts[-1])))
        else:
            ys = list(map(self._like_dense_input, ys))
        for cuts in self._cuts[-2::-1]:
            ys, final = (list(map(unchecked, part, repeat(cuts))) for part in (ys, final))
        return self.step.build(ys, final)

    def _like_dense_input(self, y: Leaf) -> Leaf:
        if isinstance(y, Ragged):
            return Ragged.from_offsets(y, self.batch.offsets)
        return torch.unflatten(y, 0, self.dense_shape)

    def _take_apart(self, leaves: list[Any], level: int) -> None:
        """Finds the offsets that the inputs share down to `level`, and keeps what is under them."""
        if not leaves:
            raise ValueError("xs holds no sequences. It must hold a Ragged or a tensor.")
        depth = min(map(_depth, leaves))
        if type(level) is not int or not -depth <= level < depth:
            raise ValueError(
                f"level is {level!r}, but xs has {depth} ragged level{'s' * (depth > 1)}. "
                f"It must be an integer from {-depth} to {depth - 1}."
            )
        self._cuts: list[Tensor] = []  # the offsets of the ragged inputs, outermost first
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Ragged):
                levels, self._cuts = [], []
                for _ in range(level % depth + 1):
                    levels.append(self._offsets_of(leaf))
                    self._cuts.append(leaf.offsets)
                    leaves[at] = leaf = leaf.values
            else:
                levels, leaves[at] = self._take_dense_apart(leaf, at)
            if at == 0:
                self._levels = levels
            elif difference := self._difference(self._levels, levels):
                message = difference.format(self._name(0), self._name(at))
                raise ValueError(f"{message}. All the inputs of a scan must have the same lengths.")

    def _take_dense_apart(self, leaf: Any, at: int) -> tuple[list[IndexArray], Tensor]:
        if not isinstance(leaf, Tensor) or leaf.is_nested:
            actual = "a nested tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{self._name(at)} must be a Ragged or a dense tensor, not {actual}.")
        if leaf.dim() < 2:
            raise ValueError(
                f"{self._name(at)} has shape {list(leaf.shape)}, "
                "but a dense input must be [batch, steps, ...]."
            )
        self.dense_shape = batch, steps = leaf.shape[:2]
        return [self._equal_offsets(batch, steps)], leaf.flatten(0, 1)

    def _rows(self, leaf: Any, name: str) -> Leaf:
        """A state or a static with a row for each sequence, from under any outer levels."""
        sequences, outer = self.batch.sequences, self._levels[:-1]
        if not isinstance(leaf, (Tensor, Ragged)):
            raise TypeError(f"{name} must be a tensor or a Ragged, not {type(leaf).__name__}.")
        levels: list[IndexArray] = []
        inner = leaf
        while isinstance(inner, Ragged) and len(levels) < len(outer):
            levels.append(self._offsets_of(inner))
            inner = inner.values
        difference = self._difference(outer, levels)
        if outer and not difference:
            return inner
        if leaf.shape[:1] == (sequences,):
            return leaf
        actual = f"has {len(leaf)} rows" if leaf.dim() else "has no axes"
        message = f"{name} {actual}, but xs has {sequences} sequences. It must have a row for each"
        if levels and difference:
            message += f", or the outer levels of xs: {difference.format('xs', name)}"
        raise ValueError(f"{message}.")


def _depth(leaf: object) -> int:
    """A dense input counts as one level."""
    depth = 0
    while isinstance(leaf, Ragged):
        depth, leaf = depth + 1, leaf.values
    if depth > MAX_LEVELS:
        raise ValueError(f"xs has {depth} ragged levels, but scan takes at most {MAX_LEVELS}.")
    return depth or 1


def _difference(first: list[IndexArray], second: list[IndexArray]) -> str | None:
    """How two sets of levels differ, with a `{}` for the name of each."""
    if len(first) != len(second):
        return f"{{}} has {len(first)} such levels, but {{}} has {len(second)}"
    for ours, theirs in zip(first, second, strict=True):
        if len(ours) != len(theirs):
            return f"{{}} has {len(ours) - 1} sequences, but {{}} has {len(theirs) - 1}"
        if ours is not theirs and ours.tobytes() != theirs.tobytes():
            at = int((ours != theirs).argmax()) - 1
            a, b = np.diff(ours)[at], np.diff(theirs)[at]
            return f"{{}} has {a} steps in sequence {at}, but {{}} has {b}"
    return None
