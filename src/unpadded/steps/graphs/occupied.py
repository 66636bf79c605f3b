"""Running a loop, forward or backward, on only those sequences that have a token.

Work on a static is hoisted, and must not meet a row that no step would have seen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import Batch, Outcome, Shapes, count_of, owners_of
from unpadded.compiler.stage import Loop
from unpadded.ragged.offsets import offsets_from_lengths

Tensors = Sequence[Tensor]


def on_occupied_sequences(
    launch: Callable[[Batch, Tensors, Shapes], Outcome],
    loop: Loop,
    batch: Batch,
    inputs: Tensors,
    shapes: Shapes,
) -> Outcome:
    """The other sequences keep their states, and their sums are zero."""
    results = [inputs[loop.inputs.index(state)].clone().contiguous() for state in loop.states]
    for node, shape in zip([*loop.emitted, *loop.sums], shapes[len(results) :], strict=True):
        results.append(torch.zeros(tuple(shape), dtype=node.dtype, device=batch.device))
    if not batch.tokens:
        return results, []
    batch, picks = _occupied(batch)
    read = [picks.get(count_of(node)) for node in loop.inputs]
    written = [picks[1]] * len(loop.states) + [None] * len(loop.emitted)
    written += [picks.get(count_of(node)) for node in loop.sums]
    found, saved = launch(
        batch,
        [t if rows is None else t[rows] for t, rows in zip(inputs, read, strict=True)],
        [
            s if rows is None else (len(rows), *s[1:])
            for s, rows in zip(shapes, written, strict=True)
        ],
    )
    for at, rows in enumerate(written):
        results[at] = found[at] if rows is None else results[at].index_copy_(0, rows, found[at])
    return results, saved


def _occupied(batch: Batch) -> tuple[Batch, dict[int, Tensor]]:
    """With the rows that are left, by which of the batch's `counts` they were among."""
    is_kept = batch.lengths > 0
    picks, axes = {1: np.flatnonzero(is_kept)}, {}
    for axis, offsets in batch.ragged_axes.items():
        picks[2 + axis] = np.flatnonzero(is_kept[owners_of(offsets)])
        axes[axis] = offsets_from_lengths(np.diff(offsets)[is_kept])
    offsets = offsets_from_lengths(batch.lengths[is_kept])
    indices = {count: torch.from_numpy(rows).to(batch.device) for count, rows in picks.items()}
    return Batch(offsets, batch.reverse, batch.device, axes), indices
