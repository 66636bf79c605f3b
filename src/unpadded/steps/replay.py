"""Gradients that can be differentiated again, from running the step itself once more."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unpadded import _torch
from unpadded.backends.batch import Batch
from unpadded.backends.invariants import without_autocast
from unpadded.compiler import lower
from unpadded.compiler.ir import Node
from unpadded.compiler.ir.evaluate import Rows, evaluate
from unpadded.compiler.noise import SEED
from unpadded.compiler.record import Arguments, Trace, call_unchanged, intercepting
from unpadded.ragged import Ragged
from unpadded.steps.boundary import Crossing
from unpadded.steps.cache import look_up
from unpadded.steps.eager import Leaves, Results, run_eagerly
from unpadded.steps.executable import Binding
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.signature import signature_of


def replay(
    step: FlatStep,
    then: Binding,
    batch: Batch,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    keeps_effects: bool,
) -> list[Tensor | None]:
    """`then` and `inputs` are those of the forward pass."""
    trace, axes = then.executable.trace, then.executable.ragged_axes
    boundary = then.executable.boundary
    with torch.enable_grad(), without_autocast(batch.device):
        aliases = {node: t.view_as(t) for node, t in zip(trace.inputs, inputs, strict=True)}
        crossings = zip(aliases.items(), boundary.inputs, strict=False)
        own = {node: crossing.outward(alias, batch) for (node, alias), crossing in crossings}
        leaves: Arguments[Any] = Arguments(*([own[n] for n in part] for part in trace.arguments))
        leaves.statics = [
            Ragged.from_offsets(static, batch.ragged_axes[axis]) if axis else static
            for static, axis in zip(leaves.statics, axes, strict=True)
        ]
        now = look_up(step, signature_of(step, batch, leaves), batch, leaves, keeps_effects)
    if not isinstance(now, Binding) or now.fingerprint != then.fingerprint:
        raise RuntimeError(
            f"A second derivative has to run {step.name} again, but a Python value that it reads "
            'has changed since the forward pass. Pass backend="eager" to scan.'
        )
    stand_ins = {id(t): own[node] for t, node in zip(now.tensors, trace.weights, strict=False)}

    def with_same_noise(xs: Leaves, states: Leaves, statics: Leaves) -> Results:
        ragged_axes = {m: static for m, static in zip(axes, statics, strict=True) if m}
        with _SameNoise(trace, xs[-1], ragged_axes):
            return step(xs[:-1], states, statics)

    if SEED in aliases:
        leaves.xs = [*leaves.xs, aliases[SEED]]
    swapped = intercepting(lambda tensor: stand_ins.get(id(tensor), tensor), call_unchanged)
    with torch.enable_grad(), without_autocast(batch.device), swapped:
        ys, final = run_eagerly(with_same_noise if SEED in aliases else step, batch, leaves)
        results = [*map(Crossing.inward, boundary.results, (*final, *ys))]
    given = [(t, grad) for t, grad in zip(results, grads, strict=False) if grad is not None]
    sources = [alias for alias in aliases.values() if alias.requires_grad]
    gradients = iter(_torch.differentiate(given, sources, create_graph=torch.is_grad_enabled()))
    return [next(gradients) if alias.requires_grad else None for alias in aliases.values()]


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
