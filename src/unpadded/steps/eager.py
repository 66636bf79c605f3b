"""The reference: call the step itself, once for each step of the longest sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded._torch import without_saved_tensor_hooks
from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments
from unpadded.ragged import Ragged
from unpadded.ragged.rows import take_rows
from unpadded.steps.flat_step import FlatStep, Leaf, made_up_row

Leaves = Sequence[Any]
Results = tuple[Leaves, Leaves]  # the ys in the order of the tokens, and the last states


def run_eagerly(
    step: Callable[[Leaves, Leaves, Leaves], Results], batch: Batch, leaves: Arguments[Any]
) -> Results:
    if batch.tokens == 0:
        ys, _ = step(*([made_up_row(leaf) for leaf in part] for part in leaves))
        return [y[:0] for y in ys], [state.clone() for state in leaves.states]

    layout = batch.time_major
    steps = zip(*(split(take(x, layout.tokens), layout.sizes) for x in leaves.xs), strict=True)
    states: Leaves = [take(state, layout.order) for state in leaves.states]
    statics = [take(static, layout.order) for static in leaves.statics]
    outputs, finished, running = [], [], batch.sequences
    for rows, xs in zip(layout.sizes, steps, strict=True):
        if rows < running:
            finished.append([state[rows:].clone() for state in states])
            statics, running = [static[:rows] for static in statics], rows
        # Clones, so that the step may work in place on what it is given.
        ys, states = step(
            [x.clone() for x in xs], [state[:rows].clone() for state in states], statics
        )
        outputs.append(ys)
    return join(outputs, layout.slots), join([states, *reversed(finished)], layout.ranks)


def first_rows(batch: Batch, leaves: Arguments[Any], most: int | None = None) -> Arguments[Any]:
    """The arguments of the first step, or of so many of its rows."""
    lengths = batch.lengths
    rows = (-lengths).argsort(kind="stable")[: np.count_nonzero(lengths)][:most]
    tokens = batch.offsets[rows + 1] - 1 if batch.reverse else batch.offsets[rows]
    indices = (torch.from_numpy(index).to(batch.device) for index in (tokens, rows, rows))
    parts = zip(leaves, indices, strict=True)
    return Arguments(*([take(leaf, index) for leaf in part] for part, index in parts))


def run_first_step(step: FlatStep, batch: Batch, leaves: Arguments[Any]) -> None:
    """For what the step stores, and not for its results."""
    with without_saved_tensor_hooks():
        step(*first_rows(batch, leaves))


def take(leaf: Leaf, rows: Tensor) -> Any:
    return leaf[rows] if isinstance(leaf, Ragged) else take_rows(leaf, rows)


def split(leaf: Leaf, sizes: list[int]) -> Sequence[Leaf]:
    return (
        Ragged.from_lengths(leaf, sizes).unbind() if isinstance(leaf, Ragged) else leaf.split(sizes)
    )


def join(pieces: Sequence[Leaves], order: Tensor) -> list[Any]:
    """Each leaf's pieces end to end, and then in `order`."""
    for parts in zip(*pieces, strict=True):
        types = list(
            dict.fromkeys(f"{part.dtype} rows of shape {list(part.shape[1:])}" for part in parts)
        )
        if len(types) > 1:
            raise ValueError(f"y has {types[0]} in one step, and {types[1]} in a later one.")
    return [take(torch.cat(parts), order) for parts in zip(*pieces, strict=True)]
