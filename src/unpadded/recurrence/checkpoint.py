"""Running a scan on parts of its batch: a few steps at a time, or without its empty sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from unpadded._torch import version_of
from unpadded.backends.batch import Batch, inverse, owners_of
from unpadded.compiler.record import Arguments
from unpadded.ragged.offsets import IndexArray, offsets_from_lengths
from unpadded.steps.cache import guard_and_values
from unpadded.steps.eager import Leaves, Results, join, run_eagerly, split, take
from unpadded.steps.flat_step import FlatStep

Scan = Callable[[Batch, Arguments[Any]], Results]


def without_empty_sequences(scan: Scan, batch: Batch, leaves: Arguments[Any]) -> Results:
    """Work on a static input is hoisted, and must not meet a row that no step would have seen."""
    lengths = batch.lengths
    if lengths.all() or batch.tokens == 0:
        return scan(batch, leaves)
    kept, dropped = np.flatnonzero(lengths), np.flatnonzero(lengths == 0)
    states, statics = (_rows(part, kept, batch) for part in (leaves.states, leaves.statics))
    ys, final = scan(_with_lengths(batch, lengths[kept]), Arguments(leaves.xs, states, statics))
    order = _index(inverse(np.concatenate([kept, dropped])), batch)
    return ys, join([final, _rows(leaves.states, dropped, batch)], order)


def in_chunks(scan: Scan, steps: int, batch: Batch, leaves: Arguments[Any]) -> Results:
    """Runs `scan` on so many steps at a time, and carries the running sequences' states across."""
    # Longest first, so that those still running are a prefix.
    lengths = batch.lengths
    order = (-lengths).argsort(kind="stable")
    chunks, lengths, ranks = batch.times() // steps, lengths[order], inverse(order)
    tokens, sizes = np.lexsort([ranks[owners_of(batch.offsets)], chunks]), np.bincount(chunks)
    pieces = zip(*(split(x, sizes.tolist()) for x in _rows(leaves.xs, tokens, batch)), strict=True)
    states, statics = (_rows(part, order, batch) for part in (leaves.states, leaves.statics))
    outputs, finished = [], []
    for xs in pieces:
        if (running := np.count_nonzero(lengths)) < len(lengths):
            # Copies, since a view would keep all the rows alive.
            finished.append([state[running:].clone() for state in states])
            states = [state[:running].clone() for state in states]
            statics, lengths = [static[:running] for static in statics], lengths[:running]
        taken = lengths.clip(max=steps)
        ys, states = scan(_with_lengths(batch, taken), Arguments(xs, states, statics))
        outputs.append(ys)
        lengths = lengths - taken
    final = join([states, *reversed(finished)], _index(ranks, batch))
    return join(outputs, _index(inverse(tokens), batch)), final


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
