"""Checking that a step treats a row in a large batch as it does in the small one that was recorded.

This finds `if len(x) > 4` and `h.roll(3, 0)`. A *crowd* is a batch of copies of the recorded rows,
in random order, and the step is simply run on it: each copy has to get its original's results.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.attention import SDPBackend, sdpa_kernel

from unpadded._torch import DispatchMode, differentiate, without_function_modes
from unpadded.compiler import lower
from unpadded.compiler.ir import Node, Rate, ancestors
from unpadded.compiler.record.capture import swapping, tensors_in
from unpadded.compiler.record.memory import stand_in_for, storage_of
from unpadded.compiler.record.positions import Positions
from unpadded.compiler.record.run import PROBE_ROWS, FlatStep, Sample, probe_lengths
from unpadded.compiler.record.trace import Arguments, Recording, Trace
from unpadded.compiler.refusal import Refusal

_LEAST_ROWS, _MOST_ROWS = 16, 1024
_MOST_WORK = 2**22  # elements, which take some tens of milliseconds


def largest_crowd(trace: Trace) -> int:
    """As many rows as there is time for. `trace` is of one row."""
    work = sum(
        node.size * (1 + node.attr[2] // 32 if node.kind == "contract" else 1)
        for node in ancestors(trace.outputs)
        if node.rate > Rate.WEIGHT
    )
    rows = _MOST_ROWS
    while rows > _LEAST_ROWS and rows * work > _MOST_WORK:
        rows //= 2
    return rows


def counts_its_rows() -> Refusal:
    deed = "computes something else for a batch than for its rows, one call each"
    return Refusal(deed, "Use neither the number of rows nor a count of calls")


def in_a_crowd(
    step: FlatStep, sample: Sample, batch: Recording, rows: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each result and gradient that the step gives for so many rows, beside what it should."""
    crowd, trace = _Crowd(batch, rows, sample.tensors.xs[0].device), batch.trace
    leaves = {node: crowd.copies(node) for node in trace.arguments.leaves}
    given = Arguments(*([leaves[node] for node in part] for part in trace.arguments))
    positions = [crowd.positions.get(memory) for memory in sample.memories]
    with sdpa_kernel(SDPBackend.MATH), swapping(crowd.stand_in, {}), crowd:
        ys, next_states = step(Arguments(*([t.clone() for t in part] for part in given)), positions)
        outputs = [t.clone() for t in (*ys, *next_states)]
    for found, recorded in zip(outputs, batch.outputs, strict=True):
        yield found, recorded[crowd.picks[0]]

    pairs = [(t, crowd.copies(c)) for t, c in zip(outputs, trace.cotangents, strict=True) if c]
    sources = {node: leaf for node, leaf in leaves.items() if node in batch.gradients}
    gradients = differentiate(pairs, list(sources.values()))
    for (node, leaf), gradient in zip(sources.items(), gradients, strict=True):
        expected = batch.gradients[node][crowd.picks[batch.memories[node.attr]]]
        yield torch.zeros_like(leaf) if gradient is None else gradient, expected


class _Crowd(DispatchMode):
    """As a mode, it gives each copy the random numbers of its original."""

    def __init__(self, batch: Recording, rows: int, device: torch.device) -> None:
        super().__init__()
        self._batch, self._draws = batch, iter(batch.trace.noise)
        self._own: set[UntypedStorage] = set()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # with the original, for its id
        generator = torch.Generator().manual_seed(0)
        originals = torch.randint(PROBE_ROWS, [rows], generator=generator, device="cpu").tolist()
        # Where each row comes from, and for each memory, where each of its positions does.
        self.picks = {0: torch.tensor(originals, device=device)}
        self.positions: dict[int, Positions] = {}
        for memory in batch.owners:
            lengths = probe_lengths(memory)
            spans = torch.arange(sum(lengths), device=device).split(lengths)
            self.picks[memory] = torch.cat([spans[at] for at in originals])
            self.positions[memory] = Positions(
                None, memory, [lengths[at] for at in originals], device
            )

    def copies(self, node: Node) -> Tensor:
        recorded, picks = self._batch.inputs[node], self.picks[self._batch.memories[node.attr]]
        return recorded.detach()[picks].requires_grad_(recorded.requires_grad)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A copy of any tensor that the step did not make, since it might write to it."""
        if storage_of(tensor) in self._own:
            return tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = tensor, stand_in_for(tensor)
        return self._stand_ins[id(tensor)][1]

    def _draw(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if node := next(self._draws, None):
            memory = self._batch.memories[node.attr]
            rows = sum(probe_lengths(memory)) if memory else PROBE_ROWS
            numbers = self._batch.inputs[node].reshape(rows, node.size // rows)[self.picks[memory]]
            if numbers.numel() == shape.numel():
                return numbers.reshape(shape)
        raise counts_its_rows()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if lower.is_random(func):
            result = lower.run_random(func, self._draw, args, kwargs or {})
        else:
            result = func(*args, **(kwargs or {}))
        with without_function_modes():
            self._own.update(map(storage_of, tensors_in(result)))
        return result
