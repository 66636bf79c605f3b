"""Running a scan on parts of its batch: a few steps at a time, or without its empty sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from unpadded._torch import version_of
from unpadded.backends.batch import Batch, inverse
from unpadded.compiler.record import Arguments
from unpadded.ragged.offsets import IndexArray, offsets_from_lengths
from unpadded.steps.cache import guard_and_values
from unpadded.steps.eager import Leaves, Results, join, run_eagerly, split, take
from unpadded.steps.flat_step import FlatStep

Scan = Callable[[Batch, Arguments[Any]], Results]


def without_empty_sequences(scan: Scan, batch: Batch, leaves: Arguments[Any]) -> Results:
    """Work on a static input is hoisted, and must not meet a row that no step would have seen."""
    lengths = np.diff(batch.offsets)
    if lengths.all() or batch.tokens == 0:
        return scan(batch, leaves)
    kept, dropped = np.flatnonzero(lengths), np.flatnonzero(lengths == 0)
    states, statics = (_rows(part, kept, batch) for part in (leaves.states, leaves.statics))
    ys, final = scan(_with_lengths(batch, lengths[kept]), Arguments(leaves.xs, states, statics))
    order = _index(inverse(np.concatenate([kept, dropped])), batch)
    return ys, join([final, _rows(leaves.states, dropped, batch)], order)


def in_chunks(scan: Scan, steps: int, batch: Batch, leaves: Arguments[Any]) -> Results:
    """Runs `scan` on so many steps at a time, and carries the state across."""
    chunks, lengths = batch.times() // steps, np.diff(batch.offsets)
    order, sizes = chunks.argsort(kind="stable"), np.bincount(chunks).tolist()
    pieces = zip(*(split(x, sizes) for x in _rows(leaves.xs, order, batch)), strict=True)
    states, outputs = leaves.states, []
    for number, xs in enumerate(pieces):
        chunk = _with_lengths(batch, (lengths - number * steps).clip(0, steps))
        ys, states = without_empty_sequences(scan, chunk, Arguments(xs, states, leaves.statics))
        outputs.append(ys)
    return join(outputs, _index(inverse(order), batch)), states


def run_eagerly_twice(step: FlatStep, batch: Batch, leaves: Arguments[Any]) -> Results:
    """Keeps nothing for the backward pass, which runs the step again with the same noise."""
    keys: list[object] = []

    def run(*tensors: Any) -> Results:
        keys.append(_all_that_is_read(step))
        # A step that changes what it reads, by counting its calls, cannot be checked.
        if len(keys) > 2 and keys[0] == keys[1] != keys[-1]:
            raise RuntimeError(
                f"checkpoint has to run {step.name} again, but a value that it reads has "
                "changed since the forward pass. Change it only after the backward pass."
            )
        results = run_eagerly(step, batch, leaves)
        keys.append(_all_that_is_read(step))
        return results

    # The tensors only tell torch which devices' generators to rewind.
    results: Results = torch.utils.checkpoint.checkpoint(run, *leaves.leaves, use_reentrant=False)
    return results


def _all_that_is_read(step: FlatStep) -> object:
    guard, tensors, numbers = guard_and_values(step.function)
    return guard, numbers, [(id(tensor), version_of(tensor)) for tensor in tensors]


def _with_lengths(batch: Batch, lengths: IndexArray) -> Batch:
    return Batch(offsets_from_lengths(lengths), batch.reverse, batch.device, {})


def _rows(leaves: Leaves, rows: IndexArray, batch: Batch) -> Leaves:
    return [take(leaf, _index(rows, batch)) for leaf in leaves]


def _index(rows: IndexArray, batch: Batch) -> torch.Tensor:
    return torch.from_numpy(rows).to(batch.device)
