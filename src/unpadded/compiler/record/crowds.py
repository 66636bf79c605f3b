"""Running a step on more rows than were recorded, which finds `len(x) > 4` and `h.roll(3, 0)`.

A *crowd* is a batch of copies of the recorded rows. The step is simply run on it, and each copy has
to get the results of its original.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn.attention import SDPBackend, sdpa_kernel

from unpadded._torch import DispatchMode, differentiate, without_function_modes
from unpadded.compiler import lower
from unpadded.compiler.ir import Node
from unpadded.compiler.record.capture import swapping, tensors_in
from unpadded.compiler.record.positions import Positions
from unpadded.compiler.record.run import PROBE_ROWS, FlatStep, Sample, probe_lengths, probe_rows
from unpadded.compiler.record.storages import refuse_gradients, stand_in_for, storage_of
from unpadded.compiler.record.trace import Arguments, Recording
from unpadded.compiler.refusal import Refusal

_LEAST_ROWS, _MOST_ROWS = 4, 1024
_MOST_BYTES = 2**24
_JITTER = 8  # units in the last place


def largest_crowd(single: Recording, batch: Recording) -> int:
    """As many rows as there is time and memory for."""
    rows, row_bytes = _MOST_ROWS, (batch.nbytes - single.nbytes) // (PROBE_ROWS - 1)
    while rows > _LEAST_ROWS and rows * row_bytes > _MOST_BYTES:
        rows //= 2
    return rows


def counts_its_rows() -> Refusal:
    action = "computes something else for a batch than for its rows, one call each"
    return Refusal(action, "Use neither the number of rows nor a count of calls")


class Crowd(DispatchMode):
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
        super().__init__()
        self._batch, self._draws, self._jitter = batch, iter(batch.trace.noise), jitter
        self._own: set[UntypedStorage] = set()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # with the original, for its id
        device, positions = sample.tensors.xs[0].device, {}
        # Where each row comes from, and for each ragged axis, where each of its positions does.
        self._picks = {0: torch.tensor(originals, device=device)}
        for axis in batch.owners:
            lengths = probe_lengths(axis)
            spans = torch.arange(sum(lengths), device=device).split_with_sizes(lengths)
            self._picks[axis] = torch.cat([spans[at] for at in originals])
            positions[axis] = Positions(None, axis, [lengths[at] for at in originals], device)
        self._positions = [positions.get(axis) for axis in sample.ragged_axes]

    def run(self, step: FlatStep) -> list[tuple[Tensor, Tensor]]:
        """Each result and each argument's gradient, beside what it should be."""
        batch, trace = self._batch, self._batch.trace
        leaves = {node: self._argument(node) for node in trace.arguments.leaves}
        cotangents = [self._copies(c, batch.inputs[c]) if c else None for c in trace.cotangents]
        sources = [node for node in leaves if node in batch.gradients]
        with sdpa_kernel(SDPBackend.MATH), swapping(self._stand_in, {}), self:
            given = Arguments(*([leaves[node].clone() for node in of] for of in trace.arguments))
            outputs = [t.clone() for part in step(given, self._positions) for t in part]
            pairs = [(t, c) for t, c in zip(outputs, cotangents, strict=True) if c is not None]
            gradients = differentiate(pairs, [leaves[node] for node in sources])

        refuse_gradients(leaves.values())
        results = [(t, old[self._picks[0]]) for t, old in zip(outputs, batch.outputs, strict=True)]
        for node, gradient in zip(sources, gradients, strict=True):
            expected = self._copies(node, batch.gradients[node])
            results.append((torch.zeros_like(expected) if gradient is None else gradient, expected))
        return results

    def _argument(self, node: Node) -> Tensor:
        recorded = self._batch.inputs[node]
        return self._jittered(self._copies(node, recorded)).requires_grad_(recorded.requires_grad)

    def _copies(self, node: Node, recorded: Tensor) -> Tensor:
        return recorded.detach()[self._picks[self._batch.ragged_axes[node.name]]]

    def _jittered(self, tensor: Tensor) -> Tensor:
        if self._jitter is None or not tensor.is_floating_point():
            return tensor
        noise = torch.from_numpy(self._jitter.standard_normal(tuple(tensor.shape))).to(tensor)
        return tensor + tensor * noise * (_JITTER * torch.finfo(tensor.dtype).eps)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A copy of any tensor that the step did not make, since it might write to it."""
        if storage_of(tensor) in self._own:
            return tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = tensor, self._jittered(stand_in_for(tensor))
        return self._stand_ins[id(tensor)][1]

    def _draw(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if node := next(self._draws, None):
            rows = probe_rows(self._batch.ragged_axes[node.name])
            numbers = self._copies(node, self._batch.inputs[node].reshape(rows, node.size // rows))
            if numbers.numel() == shape.numel():
                return numbers.reshape(shape)
        raise counts_its_rows()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            if lower.is_random(func):
                result = lower.run_random(func, self._draw, args, kwargs or {})
            else:
                result = func(*args, **(kwargs or {}))
            self._own.update(map(storage_of, tensors_in(result)))
        return result
