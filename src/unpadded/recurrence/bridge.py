"""A compiled scan as one node of torch's autograd graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded import _torch
from unpadded.backends.batch import Batch, Runner, owners_of
from unpadded.compiler.guards import Fingerprint
from unpadded.compiler.noise import draw_seeds
from unpadded.compiler.record import Arguments, Derived
from unpadded.compiler.refusal import Refusal
from unpadded.recurrence.eager import Results, for_its_errors
from unpadded.recurrence.fallback import warn_once
from unpadded.recurrence.plans import Plan
from unpadded.recurrence.replay import replay
from unpadded.recurrence.work import Work

_NO_TENSORS: Arguments[Tensor] = Arguments((), (), ())
_requires_grad = attrgetter("requires_grad")


@dataclass(eq=False, slots=True)
class Compiled:
    """One call of a step, with its present weights, on one backend."""

    work: Work
    plan: Plan
    found: Fingerprint
    backend: str
    runner: Runner  # of the forward loop
    may_fall_back: bool
    recomputes: bool = False

    def run(self, recomputes: bool) -> Results:
        """With `recomputes`, nothing is saved, and the backward pass first runs forward again."""
        work, plan = self.work, self.plan
        work.step.y_tree = plan.y_tree
        inputs = work.tensors.leaves + plan.weights_in(self.found)
        for what in plan.trace.derived.values():
            inputs.append(_derive(what, work.batch))
        if torch.is_grad_enabled() and any(map(_requires_grad, inputs)):
            results = _Scan.apply(self._for_autograd(recomputes), *inputs)
        else:
            results = self.forward(inputs)[0]
        if plan.trace.hides_errors and any(map(_has_nan, results)):
            for_its_errors(work.step, work.batch, work.leaves())
        states = len(work.tensors.states)
        return results[states:], results[:states]

    def _for_autograd(self, recomputes: bool) -> Compiled:
        """A copy without the tensors, which autograd is to keep or free as it sees fit."""
        work = Work(self.work.step, self.work.batch, _NO_TENSORS, self.work.ragged_axes)
        found = Fingerprint(self.found.key, self.found.floats, [])
        return Compiled(
            work, self.plan, found, self.backend, self.runner, self.may_fall_back, recomputes
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        batch, states = self.work.batch, len(self.plan.program.states)
        shapes = [
            (batch.sequences if at < states else batch.tokens, *features)
            for at, features in enumerate(self.plan.features)
        ]
        return self._run(self.runner, inputs, shapes, ())

    def backward(
        self, inputs: Sequence[Tensor], saved: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        if (
            torch.is_grad_enabled()
            or any(map(_torch.is_special, grads))
            or _torch.is_transforming()
        ):
            return replay(self.work, self.plan, self.found, inputs, grads)
        backward = self.plan.backward(tuple([grad is not None for grad in grads]))
        runner = self.plan.runner(self.backend, backward.loop)
        if isinstance(runner, Refusal):
            return self._in_torch_ops(runner).backward(inputs, (), grads)
        if self.recomputes:
            saved = self.forward(inputs)[1]
        given = [inputs[at] for at in backward.reads]
        first_state = len(self.plan.trace.arguments.xs)
        for at in backward.cotangents:
            grad = grads[at]
            given.append(torch.zeros_like(inputs[first_state + at]) if grad is None else grad)
        shapes = [inputs[at].shape for at in backward.targets]
        results, _ = self._run(runner, given, shapes, saved)
        found: list[Tensor | None] = [None] * len(inputs)
        for at, result in zip(backward.targets, results, strict=True):
            found[at] = result
        return found

    def _in_torch_ops(self, refusal: Refusal) -> Compiled:
        """Backends do not share what they save, so it starts afresh."""
        if not self.may_fall_back:
            raise refusal.as_error(self.work.step.name, self.backend, "torch")
        warn_once(self.work.step, "torch", refusal)
        return replace(self, backend="torch", runner=self.plan.in_torch_ops(), recomputes=True)

    def _run(
        self,
        runner: Runner,
        inputs: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        saved: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        if not _torch.is_profiling():
            return runner(self.work.batch, inputs, shapes, saved)
        name = f"unpadded.scan{'_backward' * runner.loop.is_backward}({self.work.step.name})"
        with torch.profiler.record_function(name):
            return runner(self.work.batch, inputs, shapes, saved)


def _has_nan(result: Tensor) -> bool:
    return not result.is_meta and bool(result.isnan().any())


def _derive(what: Derived, batch: Batch) -> Tensor:
    if what.kind == "seeds":
        return draw_seeds(batch.tokens, batch.device)
    offsets = batch.ragged_axes[what.ragged_axis]
    if what.kind == "lengths":
        return torch.from_numpy(np.diff(offsets)).to(batch.device)
    return torch.from_numpy(np.arange(offsets[-1]) - offsets[owners_of(offsets)]).to(batch.device)


class _Scan(_torch.Function):
    @staticmethod
    def forward(ctx: Any, run: Compiled, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, saved = run.forward(inputs)
        ctx.run, ctx.inputs = run, len(inputs)
        ctx.save_for_backward(*inputs, *(() if run.recomputes else saved))
        ctx.set_materialize_grads(False)
        cotangents = run.plan.program.cotangents
        if None in cotangents:
            pairs = zip(results, cotangents, strict=True)
            ctx.mark_non_differentiable(*[result for result, cotangent in pairs if not cotangent])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        return None, *ctx.run.backward(tensors[: ctx.inputs], tensors[ctx.inputs :], grads)
