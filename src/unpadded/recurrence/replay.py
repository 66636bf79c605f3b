"""Gradients that can be differentiated again, from running the step itself once more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unpadded import _torch
from unpadded.backends.invariants import without_autocast
from unpadded.compiler import lower
from unpadded.compiler.guards import Fingerprint, fingerprint
from unpadded.compiler.ir import Node
from unpadded.compiler.ir.evaluate import Rows, evaluate
from unpadded.compiler.noise import SEED
from unpadded.compiler.record import Arguments, Trace, swapping
from unpadded.ragged import Ragged
from unpadded.recurrence.eager import Leaves, Results, run_eagerly
from unpadded.recurrence.plans import Plan
from unpadded.recurrence.work import Work


def replay(
    work: Work,
    plan: Plan,
    then: Fingerprint,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """`then` is the step's fingerprint at the forward pass, and `inputs` are that pass's."""
    step, now, trace = work.step, fingerprint(work.step.function), plan.trace
    if now.python_values != then.python_values:
        raise RuntimeError(
            f"A second derivative has to run {step.name} again, but a Python value that it reads "
            'has changed since the forward pass. Pass backend="eager" to scan.'
        )
    with torch.enable_grad():
        aliases = {node: t.view_as(t) for node, t in zip(trace.inputs, inputs, strict=True)}
    tensors = Arguments(*([aliases[node] for node in part] for part in trace.arguments))
    leaves = replace(work, tensors=tensors).leaves()
    pairs = zip(plan.weights, trace.weights, strict=True)
    stand_ins = {id(now.tensors[at]): aliases[node] for at, node in pairs if at >= 0}

    def with_same_noise(xs: Leaves, states: Leaves, statics: Leaves) -> Results:
        ragged_axes = {m: static for m, static in zip(work.ragged_axes, statics, strict=True) if m}
        with _SameNoise(trace, xs[-1], ragged_axes):
            return step(xs[:-1], states, statics)

    if SEED in aliases:
        leaves.xs = [*leaves.xs, aliases[SEED]]
    swapped = swapping(lambda tensor: stand_ins.get(id(tensor), tensor), {})
    with torch.enable_grad(), without_autocast(work.batch.device), swapped:
        ys, final = run_eagerly(with_same_noise if SEED in aliases else step, work.batch, leaves)
    given = [(t, grad) for t, grad in zip((*final, *ys), grads, strict=True) if grad is not None]
    sources = [alias for alias in aliases.values() if alias.requires_grad]
    found = iter(_torch.differentiate(given, sources, create_graph=torch.is_grad_enabled()))
    return [next(found) if alias.requires_grad else None for alias in aliases.values()]


class _SameNoise(_torch.DispatchMode):
    """Gives the random ops of one step the numbers that the compiled step had."""

    def __init__(self, trace: Trace, seeds: Tensor, ragged_axes: dict[int, Ragged]) -> None:
        super().__init__()
        self._draws, self._values = iter(trace.noise.values()), {SEED: seeds}
        lengths = {axis: static.lengths.to(seeds.device) for axis, static in ragged_axes.items()}
        owners = {axis: torch.repeat_interleave(counts) for axis, counts in lengths.items()}
        self._rows = Rows(len(seeds), seeds.device, owners)
        for node, (kind, axis) in trace.derived.items():
            if kind == "positions":
                starts = ragged_axes[axis].offsets.to(seeds.device)[owners[axis]]
                self._values[node] = (torch.arange(len(starts), device=seeds.device) - starts)[
                    :, None
                ]

    def _draw(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        node: Node = next(self._draws)
        try:
            evaluate([node], self._values, self._rows)
        except AssertionError:  # numbers that nothing depends on, whose inputs were not kept
            return torch.full(shape, 0.5, dtype=dtype, device=self._rows.device)
        return self._values[node].reshape(shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if lower.is_random(func):
            return lower.run_random(func, self._draw, args, kwargs or {})
        return func(*args, **(kwargs or {}))
