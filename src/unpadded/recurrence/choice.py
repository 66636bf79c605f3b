"""Choosing the backend of a call."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from unpadded import _torch
from unpadded.backends.batch import Batch, Runner
from unpadded.backends.triton import TritonLoop
from unpadded.compiler.record import Arguments, is_swapping
from unpadded.compiler.refusal import Refusal
from unpadded.ragged import Ragged
from unpadded.recurrence.bridge import Compiled
from unpadded.recurrence.cache import find_plan
from unpadded.recurrence.plans import BACKENDS
from unpadded.recurrence.step import FlatStep
from unpadded.recurrence.work import Work

_NAMES = ("auto", *BACKENDS, "eager")
_IS_WATCHED = "runs under torch.func, forward-mode AD, tracing, or a function or dispatch mode"


@dataclass(slots=True)
class Choice:
    compiled: Compiled | None = None  # or the step runs eagerly
    refusal: Refusal | None = None  # why a faster backend was passed over
    is_avoidable: bool = False  # whether that is the step's doing, and so worth a warning

    @property
    def backend(self) -> str:
        return self.compiled.backend if self.compiled else "eager"


def requested(backend: str) -> str:
    """`backend`, or for "auto", what the environment says that it means."""
    name = "backend"
    if backend == "auto":
        name, backend = "UNPADDED_BACKEND", os.environ.get("UNPADDED_BACKEND") or "auto"
    if backend not in _NAMES:
        raise ValueError(f"{name} must be one of {', '.join(_NAMES)}, but is {backend!r}.")
    return backend


def choose(step: FlatStep, batch: Batch, leaves: Arguments[Any], backend: str) -> Choice:
    """The backend that was asked for, or under "auto" the fastest that can run the step."""
    backend = requested(backend)
    # A scan within a step that is being recorded becomes part of that step.
    if backend == "eager" or batch.tokens == 0 or is_swapping():
        return Choice()
    if _torch.is_transforming():
        return _eagerly(step, backend, Refusal(_IS_WATCHED), False)
    work = Work.of(step, batch, leaves)
    if isinstance(work, Refusal):
        return _eagerly(step, backend, work, not any(isinstance(x, Ragged) for x in leaves.xs))
    plan, found = find_plan(work)
    if plan is None:
        return Choice()
    if isinstance(plan, Refusal):
        return _eagerly(step, backend, plan, True)
    for axis in plan.nonempty:
        if not np.diff(work.batch.ragged_axes[axis]).all():
            return Choice()  # for the step itself to raise its error

    is_auto, is_cpu = backend == "auto", work.tensors.xs[0].is_cpu
    chosen = backend if not is_auto else "native" if is_cpu else "torch"
    runner: Runner | Refusal
    if chosen == "native" and not is_cpu:
        runner = Refusal(f"runs on {batch.device}, and the native loop only on the CPU")
    else:
        runner = plan.runner(chosen, plan.program.forward)
    if isinstance(runner, TritonLoop):
        runner = runner.refusal_on(batch.device) or runner
    if not isinstance(runner, Refusal):
        return Choice(Compiled(work, plan, found, chosen, runner, is_auto))
    if not is_auto:
        raise runner.as_error(step.name, backend, "torch")
    return Choice(Compiled(work, plan, found, "torch", plan.in_torch_ops(), True), runner, True)


def _eagerly(step: FlatStep, backend: str, refusal: Refusal, is_avoidable: bool) -> Choice:
    if backend != "auto":
        raise refusal.as_error(step.name, backend, "eager")
    return Choice(None, refusal, is_avoidable)
