"""Running a step on more rows than were recorded, which finds `len(x) > 4` and `h.roll(3, 0)`.

The step is simply run on a batch of copies of the recorded rows, and each copy has to get the
results of its original.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from unpadded.compiler.ir import Node, Rate, build
from unpadded.compiler.record.observer import Observer
from unpadded.compiler.record.positions import Positions
from unpadded.compiler.record.run import (
    PROBE_ROWS,
    Sample,
    TensorStep,
    call_backward,
    call_step,
    probe_lengths,
    probe_rows,
)
from unpadded.compiler.record.storages import is_inexact, stand_in_for
from unpadded.compiler.record.trace import Arguments, Recording
from unpadded.compiler.refusal import Refusal

_LEAST_ROWS, _MOST_ROWS = 4, 1024
_MOST_BYTES = 2**24
_JITTER = 8  # units in the last place


def largest_batch(single: Recording, batch: Recording) -> int:
    """As many rows as there is time and memory for."""
    rows, row_bytes = _MOST_ROWS, (batch.nbytes - single.nbytes) // (PROBE_ROWS - 1)
    while rows > _LEAST_ROWS and rows * row_bytes > _MOST_BYTES:
        rows //= 2
    return rows


def counts_its_rows() -> Refusal:
    action = "computes something else for a batch than for its rows, one call each"
    return Refusal(action, "Use neither the number of rows nor a count of calls")


def jittered(tensor: Tensor, generator: np.random.Generator, by: float | None = None) -> Tensor:
    """Each float is changed `by` about that share of itself, or else as much as rounding would."""
    if not is_inexact(tensor):
        return tensor
    noise = torch.from_numpy(generator.standard_normal(tuple(tensor.shape))).to(tensor)
    return tensor + tensor * noise * (by or _JITTER * torch.finfo(tensor.dtype).eps)


class BatchProbe:
    """Row `at` is a copy of the recorded row `originals[at]`, with the same random numbers.

    With `jitter`, all that the step reads is changed by about as much as rounding would.
    """

    def __init__(
        self,
        sample: Sample,
        batch: Recording,
        originals: list[int],
        jitter: np.random.Generator | None = None,
    ) -> None:
        self._batch, self._draws, self._jitter = batch, iter(batch.trace.noise), jitter
        self._observer = Observer(self._draw, lambda weight: self._jittered(stand_in_for(weight)))
        device, positions = sample.tensors.xs[0].device, {}
        # Where each row comes from, and for each ragged axis, where each of its positions does.
        self._picks = {0: torch.tensor(originals, device=device)}
        for axis in batch.owners:
            lengths = probe_lengths(axis)
            spans = torch.arange(sum(lengths), device=device).split_with_sizes(lengths)
            self._picks[axis] = torch.cat([spans[at] for at in originals])
            each = Positions(self._observer, axis, [lengths[at] for at in originals], device)
            self._declared(each.lengths)
            self._declared(each.numbers)
            positions[axis] = each
        self._positions = [positions.get(axis) for axis in sample.ragged_axes]

    def run(self, step: TensorStep) -> list[tuple[Tensor, Tensor]]:
        """Each result and each argument's gradient, beside what it should be."""
        batch, trace = self._batch, self._batch.trace
        leaves = {node: self._input(node) for node in trace.arguments.leaves}
        cotangents = [self._input(c) if c else None for c in trace.cotangents]
        sources = [node for node in leaves if node in batch.gradients]
        given = Arguments(*([leaves[node] for node in part] for part in trace.arguments))
        outputs = call_step(self._observer, step, given, self._positions)
        pairs = [(t, c) for t, c in zip(outputs, cotangents, strict=True) if c is not None]
        gradients = call_backward(self._observer, pairs, [leaves[node] for node in sources])

        results = [(t, old[self._picks[0]]) for t, old in zip(outputs, batch.outputs, strict=True)]
        for node, gradient in zip(sources, gradients, strict=True):
            expected = self._copies(node, batch.gradients[node])
            results.append((torch.zeros_like(expected) if gradient is None else gradient, expected))
        return results

    def _input(self, node: Node) -> Tensor:
        recorded = self._batch.inputs[node]
        copies = self._jittered(self._copies(node, recorded))
        return self._declared(copies.requires_grad_(recorded.requires_grad))

    def _declared(self, tensor: Tensor) -> Tensor:
        self._observer.declare(tensor, build.placeholder("rows", 0, tensor.dtype, Rate.TOKEN))
        return tensor

    def _copies(self, node: Node, recorded: Tensor) -> Tensor:
        return recorded.detach()[self._picks[self._batch.ragged_axes[node.name]]]

    def _jittered(self, tensor: Tensor) -> Tensor:
        return tensor if self._jitter is None else jittered(tensor, self._jitter)

    def _draw(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if node := next(self._draws, None):
            rows = probe_rows(self._batch.ragged_axes[node.name])
            numbers = self._copies(node, self._batch.inputs[node].reshape(rows, node.size // rows))
            if numbers.numel() == shape.numel():
                return numbers.reshape(shape)
        raise counts_its_rows()
