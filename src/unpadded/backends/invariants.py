"""The work that is done once for a call, on weights and on whole sequences. It uses torch ops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from unpadded._torch import is_autocasting
from unpadded.backends.batch import Batch, rows_of
from unpadded.compiler.ir import Node, ancestors
from unpadded.compiler.ir.evaluate import Values, compute, flat
from unpadded.compiler.stage import Loop


class Invariants:
    """Computes `roots` from a loop's inputs, and from its totals once it has run."""

    def __init__(self, loop: Loop, roots: Iterable[Node]) -> None:
        self._roots = list(roots)
        nodes = ancestors(self._roots, loop.totals)
        used = {node for node in nodes if node.kind == "input"}
        self._inputs = [(at, node) for at, node in enumerate(loop.inputs) if node in used]
        self._steps = [node for node in nodes if node.kind != "input"]
        read = {arg for node in self._steps for arg in node.args}
        self._totals = [node for node in loop.totals if node in read]
        self._are_results = self._roots == loop.sums

    def __call__(self, batch: Batch, inputs: Sequence[Tensor], totals: Values) -> list[Tensor]:
        """Each root as `[rows, size]`. One that is a total comes back in the shape that it has."""
        values = {node: totals[node].view(rows_of(node, batch), node.size) for node in self._totals}
        for at, node in self._inputs:
            values[node] = inputs[at].to(batch.device).reshape(rows_of(node, batch), node.size)
        if self._steps:
            with without_autocast(batch.device):
                compute(self._steps, values, batch.rows())
        found = [
            totals[root] if root in totals else flat(values[root], rows_of(root, batch))
            for root in self._roots
        ]
        return _apart(found) if self._are_results else found


def _apart(gradients: list[Tensor]) -> list[Tensor]:
    """Autograd keeps a gradient as `.grad` and later adds to it in place, so two that are equal,
    like those of two biases that are added, must not share their memory."""
    taken = set()
    for at, gradient in enumerate(gradients):
        if (storage := gradient.untyped_storage()) in taken:
            gradients[at] = gradient.clone()
        taken.add(storage)
    return gradients


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """A backward pass may be run under autocast too, but its dtypes are settled."""
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()
