"""A compiled scan as one node of torch's autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from unpadded import _torch
from unpadded.backends.batch import Batch, Runner, owners_of
from unpadded.compiler.noise import draw_seeds
from unpadded.compiler.record import Derived
from unpadded.compiler.refusal import Refusal
from unpadded.steps.executable import Binding
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.replay import replay
from unpadded.steps.warning import warn_of_fallback

Tensors = Sequence[Tensor]
_requires_grad = attrgetter("requires_grad")


class Compiled(Protocol):
    step: FlatStep
    binding: Binding
    backend: str
    requested: str
    keeps_effects: bool


def run_differentiably(
    compiled: Compiled, batch: Batch, inputs: list[Tensor], recomputes: bool
) -> list[Tensor]:
    """The program's results, from all its inputs but those that follow from the batch."""
    for derived in compiled.binding.executable.trace.derived.values():
        inputs.append(derive(derived, batch))
    if torch.is_grad_enabled() and any(map(_requires_grad, inputs)):
        return list(_Scan.apply(compiled, batch, recomputes, *inputs))
    return _forward(compiled, compiled.backend, batch, inputs)[0]


def derive(what: Derived, batch: Batch) -> Tensor:
    if what.kind == "seeds":
        return draw_seeds(batch.tokens, batch.device)
    offsets = batch.ragged_axes[what.ragged_axis]
    if what.kind == "lengths":
        return torch.from_numpy(np.diff(offsets)).to(batch.device)
    return torch.from_numpy(np.arange(offsets[-1]) - offsets[owners_of(offsets)]).to(batch.device)


class _Scan(_torch.Function):
    @staticmethod
    def forward(
        ctx: Any, compiled: Compiled, batch: Batch, recomputes: bool, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        results, saved = _forward(compiled, compiled.backend, batch, inputs)
        ctx.call = compiled, batch, recomputes, len(inputs)
        ctx.save_for_backward(*inputs, *(() if recomputes else saved))
        ctx.set_materialize_grads(False)
        cotangents = compiled.binding.executable.program.cotangents
        if None in cotangents:
            pairs = zip(results, cotangents, strict=True)
            ctx.mark_non_differentiable(*[result for result, cotangent in pairs if not cotangent])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (compiled, batch, recomputes, count), tensors = ctx.call, ctx.saved_tensors
        inputs, saved = tensors[:count], None if recomputes else tensors[count:]
        if (
            torch.is_grad_enabled()
            or any(map(_torch.is_special, grads))
            or _torch.is_transforming()
        ):
            step, binding, keeps_effects = compiled.step, compiled.binding, compiled.keeps_effects
            return None, None, None, *replay(step, binding, batch, inputs, grads, keeps_effects)
        return None, None, None, *_backward(compiled, batch, inputs, saved, grads)


def _forward(
    compiled: Compiled, backend: str, batch: Batch, inputs: Tensors
) -> tuple[list[Tensor], list[Tensor]]:
    executable = compiled.binding.executable
    shapes = executable.result_shapes(batch)
    return _launch(compiled, executable.forward(backend), batch, inputs, shapes, ())


def _backward(
    compiled: Compiled,
    batch: Batch,
    inputs: Tensors,
    saved: Tensors | None,
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    executable, backend = compiled.binding.executable, compiled.backend
    backward = executable.backward(tuple([grad is not None for grad in grads]))
    while isinstance(runner := executable.runner(backend, backward.loop), Refusal):
        if compiled.requested != "auto":
            raise runner.as_error(compiled.step.name, backend, "torch")
        warn_of_fallback(compiled.step, "torch", runner)
        backend, saved = "torch", None  # since backends do not share what they save
    if saved is None:
        saved = _forward(compiled, backend, batch, inputs)[1]
    given, first_state = [inputs[at] for at in backward.reads], len(executable.trace.arguments.xs)
    for at in backward.cotangents:
        grad = grads[at]
        given.append(torch.zeros_like(inputs[first_state + at]) if grad is None else grad)
    shapes = [inputs[at].shape for at in backward.targets]
    results, _ = _launch(compiled, runner, batch, given, shapes, saved)
    gradients: list[Tensor | None] = [None] * len(inputs)
    for at, result in zip(backward.targets, results, strict=True):
        gradients[at] = result
    return gradients


def _launch(compiled: Compiled, runner: Runner, *args: Any) -> tuple[list[Tensor], list[Tensor]]:
    if not _torch.is_profiling():
        return runner(*args)
    name = f"unpadded.scan{'_backward' * runner.loop.is_backward}({compiled.step.name})"
    with torch.profiler.record_function(name):
        return runner(*args)
